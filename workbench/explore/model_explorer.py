"""The model explorer: which layers can bear which format, what that buys in time, and a checkpoint of the choice."""

import math
import os
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets
import torch
from torch import nn

from ..core import Problem
from ..models import load, save
from ..models.calibration import evaluating, inputs_of
from ..models.generation import generate, speed
from ..models.planner import USUAL_FORMATS, options_of
from ..models.plans import Plan
from ..models.quantized_linear import weight_of
from ..models.recipes import Spec, check_model
from ..models.study import Study
from ..models.texts import USUAL_MODEL, tokenizer_of, windows_of
from . import plan_views
from .job import StepJob, Steps
from .parts import STYLE, Panel, keep_for_reload, menu, number, row
from .precision_explorer import PrecisionExplorer, entries_of, precision

if TYPE_CHECKING:
    import pandas as pd

USUAL_PROMPT = "The fastest way to multiply two large matrices is"
POINTS, NEW_TOKENS = 20, 32
WIDE = {"width": "460px"}


class Outcome(NamedTuple):
    kl: float
    time_us: float
    tokens_s: float
    sample: str


def frontier(study: Study) -> list[Plan]:
    """From the original to the fastest. Budgets are closer together at first, where most of the gain is."""
    most = study.within_kl(sum(max(option.kl for option in unit.options) for unit in study.units))
    plans = [study.untouched()]
    for point in range(1, POINTS + 1):
        plan = most if point == POINTS else study.within_kl(most.predicted_kl * (point / POINTS) ** 3)
        plans += [plan] * (plan.time_us < plans[-1].time_us)
    return plans


def _table(original: Plan, plan: Plan, measured: Sequence[Outcome | None]) -> str:
    def shown(field: str, pattern: str, unit: float = 1) -> list[str]:
        return [pattern.format(getattr(each, field) / unit) if each else "" for each in measured]

    lines = {
        "KL": [*shown("kl", "{:.4f}"), f"{plan.predicted_kl:.4f}"],
        "Linear layers, ms": [*shown("time_us", "{:.2f}", 1e3), f"{plan.time_us / 1e3:.2f}"],
        "Decode, tokens/s": [*shown("tokens_s", "{:.1f}"), ""],
    }
    heads = ("", "Original, measured here", "Plan, measured here", "Plan, predicted")
    cells = [f"<b>{head}</b>" for head in heads]
    cells += [f"<span>{cell}</span>" for name, line in lines.items() for cell in (name, *line)]
    grid = "display: grid; grid-template-columns: repeat(4, max-content); gap: 0 24px; line-height: 1.6"
    bits = "No layer is converted" if math.isnan(plan.bits) else f"{plan.bits:.2f} bits a converted weight"
    gain = f"{original.time_us / plan.time_us:.2f}× as fast in linear layers, {escape(plan.timing)}"
    samples = [
        f"<b>{name}:</b> {escape(o.sample)}" for name, o in zip(("Original", "Plan"), measured, strict=True) if o
    ]
    words = f'<div style="width: 930px; line-height: 1.5; margin-top: 6px">{"<br>".join(samples)}</div>'
    return f'{bits}; {gain}.<div style="{grid}">{"".join(cells)}</div>{words}'


class ModelExplorer(Panel):
    export_name = "plan"

    def __init__(
        self, given: Any, tokenizer: Any, text: Any, labels: list[str], m: int, sizes: tuple[int, int]
    ) -> None:
        super().__init__(plan_views.empty_figure(), StepJob(lambda: self._task(), self.redraw))
        self._given, self._given_tokenizer, self._text, self._sizes = given, tokenizer, text, sizes
        self._task: Callable[[], Steps] = self._study
        self._studied: Study | None = None
        self._tokenizer: Any = None
        self._plans: list[Plan] = []
        self._outcomes: dict[Plan, Outcome] = {}
        self.layer_explorer: PrecisionExplorer | None = None

        is_loaded = isinstance(given, nn.Module)
        name = getattr(given, "name_or_path", "") or type(given).__name__ if is_loaded else os.fspath(given)
        self.name = widgets.Text(name, description="Model", style=STYLE, layout=WIDE, disabled=is_loaded)
        self.formats = widgets.Text(", ".join(labels), description="Formats", style=STYLE, layout=WIDE)
        self.m, self.card = number("M", m), menu("Times", [("this machine", ""), ("recorded H100 trials", "H100")])
        self.shown_format, self.layer = menu("Map of", []), menu("Layer", [])
        self.slider = widgets.IntSlider(max=0, description="Faithful", readout=False, style=STYLE, layout=WIDE)
        self.prompt = widgets.Text(USUAL_PROMPT, description="Prompt", style=STYLE, layout=WIDE)
        self.folder = widgets.Text("quantized-model", description="Folder", style=STYLE, layout=WIDE)
        self.measure_button = self._button("Measure", "tachometer", self._measure)
        self.save_button = self._button("Save", "save", self._save)
        self.open_button = self._button("Open in the precision explorer", "search", self._open)
        self.table, self.saved, self._opened = widgets.HTML(), widgets.HTML(), widgets.VBox()

        self.on_change(self.redraw, self.slider, self.shown_format)
        self.figure.data[plan_views.MAP].on_click(self.job.guarded(self._on_map))
        self.figure.data[plan_views.CURVE].on_click(self.job.guarded(self._on_curve))
        self.children = [
            row(self.name, self.m, self.card),
            row(self.formats, self.shown_format),
            self.job,
            self.figure,
            row(self.slider, widgets.Label("Fast")),
            row(self.prompt, self.measure_button),
            self.table,
            row(self.folder, self.save_button, self.export_button, self.saved, self.export_link),
            row(self.layer, self.open_button),
            self._opened,
        ]

    def _button(self, description: str, icon: str, task: Callable[[], Steps]) -> widgets.Button:
        def start(_: object) -> None:
            self._task = task
            try:
                self.job.start()
            finally:
                self._task = self._study

        button = widgets.Button(description=description, icon=icon, disabled=True, layout={"width": "max-content"})
        button.on_click(self.job.guarded(start))
        return button

    def _current(self) -> Study:
        if self._studied is None:
            raise ValueError("there is no plan yet; press Run")
        return self._studied

    @property
    def plan(self) -> Plan:
        """The one that the slider is at, for `wb.convert`."""
        self._current()
        return self._plans[min(self.slider.value, len(self._plans) - 1)]

    def frame(self) -> "pd.DataFrame":
        return self.plan.frame()

    def _study(self) -> Steps:
        options, name = options_of(entries_of(self.formats.value)), self.name.value.strip()
        m, card, device = self.m.value, self.card.value or None, Problem(1, 1, 1).device

        def steps() -> Steps:
            model = self._given
            if not isinstance(model, nn.Module):
                model = load(name, device=device, dtype=torch.float32 if device == "cpu" else None)
            tokenizer = self._given_tokenizer or tokenizer_of(model)
            study = Study(model, windows_of(model, self._text, tokenizer, *self._sizes), options, m, card)
            yield from study.measure()
            if not (names := [name for unit in study.units if not unit.obstacle for name in unit.layers]):
                raise ValueError("none of the model's linear layers can be converted; wb.layers says why")
            plans, self._studied = frontier(study), None
            self._plans, self._tokenizer, self._outcomes = plans, tokenizer, {}
            self.slider.max, self.slider.value = len(plans) - 1, len(plans) // 2
            self.shown_format.options, self.layer.options = [each.label for each in options], names
            self.shown_format.value, self.layer.value = min(options, key=lambda each: each.bits).label, names[0]
            self._studied = study

        return steps()

    def _measure(self) -> Steps:
        study, plans, words = self._current(), dict.fromkeys((self._plans[0], self.plan)), self.prompt.value
        if not (ids := self._tokenizer(words, return_tensors="pt")["input_ids"]).numel():
            raise ValueError("the prompt is empty; give a few words to go on from")
        prompt = ids.to(study.batches[0].args[0].device)

        def steps() -> Steps:
            for plan in plans:
                with study.applied(plan):
                    sample = words + self._tokenizer.decode(generate(study.model, prompt, NEW_TOKENS)[0])
                    tokens_s = speed(study.model, prompt, NEW_TOKENS, compiled=False, runs=1).decode
                yield 2 * len(plans)
                kl = study.checked(plan).measured_kl or 0.0
                self._outcomes[plan] = Outcome(kl, study.measured_us(plan), tokens_s, sample)
                yield 2 * len(plans)

        return steps()

    def _save(self) -> Steps:
        study, plan, self.saved.value = self._current(), self.plan, ""
        if not self.folder.value.strip():
            raise ValueError("the folder has no name")
        folder = Path(self.folder.value.strip()).expanduser()

        def steps() -> Steps:
            with study.applied(plan):
                save(study.model, folder)
            self._tokenizer.save_pretrained(folder)
            self.saved.value = f"Saved in {escape(str(folder))}"
            yield 1

        return steps()

    def _open(self) -> Steps:
        study = self._current()
        layer = study.sites[self.layer.value].layer

        def steps() -> Steps:
            with evaluating(study.model), torch.no_grad():
                x = inputs_of(layer, study.model, study.batches[0], 1)
            opened = precision(x.to(layer.weight.dtype), weight_of(layer))
            self.layer_explorer, self._opened.children = opened, [opened]
            for total in opened.prepare():
                opened.redraw()
                yield total

        return steps()

    def _on_map(self, trace: Any, points: Any, state: Any) -> None:
        clicked = list(zip(points.xs, points.ys, strict=True))
        for unit in self._current().units:
            if not unit.obstacle and plan_views.place_of(unit) in clicked:
                self.layer.value = unit.layers[0]

    def _on_curve(self, trace: Any, points: Any, state: Any) -> None:
        if points.point_inds:
            self.slider.value = points.point_inds[0]

    def redraw(self) -> None:
        study = self._studied
        for button in (self.measure_button, self.save_button, self.open_button, self.export_button):
            button.disabled = study is None
        if study is None:
            return
        plan, outcomes = self.plan, dict(self._outcomes)
        # Times measured here have no place on a recorded card's axis.
        measured = [(each.time_us, each.kl) for each in outcomes.values() if not study.card]
        with self.figure.batch_update():
            plan_views.draw_map(self.figure, [u for u in study.units if not u.obstacle], self.shown_format.value)
            plan_views.draw_curve(self.figure, self._plans, measured)
            plan_views.draw_choice(self.figure, plan)
        keep_for_reload(self.figure)
        self.table.value = _table(self._plans[0], plan, [outcomes.get(self._plans[0]), outcomes.get(plan)])


def model(
    model: str | os.PathLike[str] | nn.Module = USUAL_MODEL,
    text: str | torch.Tensor | None = None,
    *,
    tokenizer: Any = None,
    formats: Sequence[Spec] = USUAL_FORMATS,
    m: int = 1,
    windows: int = 4,
    length: int = 256,
    run: bool = False,
) -> ModelExplorer:
    """`wb.plan`, drawn, for a causal language model: a name, a folder or a loaded one, which is left as it was.

    `text` is the calibration, as for `wb.report`. With `run`, it starts at once and measures the middle plan.
    """
    given = model if isinstance(model, (str, os.PathLike)) else check_model(model)
    labels = [each.label for each in options_of(formats)]
    explorer = ModelExplorer(given, tokenizer, text, labels, Problem(m, 1, 1).m, (windows, length))
    if run:
        explorer.run_now()
        explorer.run_now(explorer.measure_button)
    return explorer
