"""The model explorer: which layers can bear which format, what that buys in time, and a checkpoint of the choice."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets
import torch
from torch import nn

from ..analysis.schemes import USUAL, schemes_of
from ..core import Problem
from ..core.problem import check_size
from ..measure.profiler import set_up_profiler
from ..models import load, save
from ..models.calibration import device_of, evaluating, inputs_of
from ..models.checkpoints.companions import companions_of
from ..models.decoding.pace import Pace, chart, pace, usual_prompts
from ..models.generation import generate, speed
from ..models.planner import USUAL_FORMATS, options_of
from ..models.plans import Plan
from ..models.quality import Metric, check_metric, scores
from ..models.quantized_linear import weight_of
from ..models.recipes import Spec, check_model, entries_of
from ..models.study import Study
from ..models.texts import USUAL_MODEL, check_takes_text, inputs_in, is_causal, is_text, tokenizer_of, usual_text
from . import notebook
from .charts import Point, empty
from .controls import STYLE, WIDE, menu, number, row, show_if, text
from .explorer import Explorer, State, Work
from .job import Job
from .plan_views import frontier_curve, place_of, sensitivity_map
from .precision_explorer import PrecisionExplorer

if TYPE_CHECKING:
    import pandas as pd

USUAL_PROMPT = "The fastest way to multiply two large matrices is"
POINTS, NEW_TOKENS = 20, 32


class Outcome(NamedTuple):
    kl: float
    time_us: float
    scores: Mapping[str, float]  # by the user's metric
    tokens_s: float | None = None
    sample: str | None = None
    decoded: Pace | None = None  # by wb.decoder


class Planned(NamedTuple):
    study: Study | None  # a closed explorer lets go of its model
    tokenizer: Any
    plans: Sequence[Plan]  # from the original to the fastest
    formats: Sequence[str]  # the narrowest first
    outcomes: Mapping[Plan, Outcome] = {}
    opened: PrecisionExplorer | None = None
    generates: bool = True

    @property
    def layers(self) -> list[str]:
        return [name for unit in self.plans[0]._units if not unit.obstacle for name in unit.layers]


def frontier(study: Study, on_step: Callable[[int], None]) -> list[Plan]:
    """From the original to the fastest. Budgets are closer together at first, where most of the gain is."""
    most = study.within_kl(sum(max(option.kl for option in unit.options) for unit in study.units))
    plans = [study.untouched()]
    for point in range(1, POINTS + 1):
        plan = most if point == POINTS else study.within_kl(most.predicted_kl * (point / POINTS) ** 3)
        plans += [plan] * (plan.time_us < plans[-1].time_us)
        on_step(point)
    return plans


def _table(original: Plan, plan: Plan, measured: Sequence[Outcome | None]) -> str:
    def shown(field: str, pattern: str, unit: float = 1) -> list[str]:
        return [pattern.format(getattr(each, field) / unit) if each else "" for each in measured]

    lines = {
        plan.loss: [*shown("kl", "{:.4f}"), f"{plan.predicted_kl:.4f}"],
        "Linear layers, ms": [*shown("time_us", "{:.2f}", 1e3), f"{plan.time_us / 1e3:.2f}"],
    }
    if any(each and each.tokens_s for each in measured):
        lines["transformers, tokens/s"] = [*shown("tokens_s", "{:.1f}"), ""]
    for name in dict.fromkeys(name for each in measured if each for name in each.scores):
        lines[escape(name)] = [f"{each.scores.get(name, math.nan):.4g}" if each else "" for each in (*measured, None)]
    paces = [each and each.decoded for each in measured]
    if plan.token_us:
        rates = [each and each.tokens_s for each in paces] + [1e6 * plan.m / plan.token_us]
        lines["wb.decoder, tokens/s"] = [f"{rate:.1f}" if rate else "" for rate in rates]
    profiles = {name: each.profile for name, each in zip(("Original", "Plan"), paces, strict=True) if each}
    heads = ("", "Original, measured here", "Plan, measured here", "Plan, predicted")
    cells = [f"<b>{head}</b>" for head in heads]
    cells += [f"<span>{cell}</span>" for name, line in lines.items() for cell in (name, *line)]
    grid = "display: grid; grid-template-columns: repeat(4, max-content); gap: 0 24px; line-height: 1.6"
    bits = "No layer is converted" if math.isnan(plan.bits) else f"{plan.bits:.2f} bits a converted weight"
    gain = f"{original.time_us / plan.time_us:.2f}× as fast in linear layers, {escape(plan.timing)}"
    samples = [
        f"<b>{name}:</b> {escape(each.sample)}"
        for name, each in zip(("Original", "Plan"), measured, strict=True)
        if each and each.sample
    ]
    words = f'<div style="line-height: 1.5; margin-top: 6px">{"<br>".join(samples)}</div>'
    words += chart(profiles) if profiles else ""
    return f'<b>{escape(plan.model)}.</b> {bits}; {gain}.<div style="{grid}">{"".join(cells)}</div>{words}'


def _answer(state: State[Planned]) -> Planned:
    if state.answer is None:
        raise ValueError(f"there is no plan for {state.asked['model']} with these settings; press Run, and let it end")
    return state.answer


def _plan(state: State[Planned]) -> Plan:
    plans = _answer(state).plans
    return plans[round(state.view["place"] * (len(plans) - 1) / POINTS)]


def _layer(state: State[Planned]) -> str:
    return str(state.view["layer"] or _answer(state).layers[0])


class ModelExplorer(Explorer[Planned]):
    export_name = "plan"
    passing = ("layer", "shown_format")

    def __init__(
        self, given: Any, tokenizer: Any, corpus: Any, labels: list[str], m: int, sizes: tuple[int, int], metric: Any
    ) -> None:
        super().__init__()
        if torch.cuda.is_available():  # only there is a token profiled
            set_up_profiler()
        self._metric = metric
        self._given, self._given_tokenizer, self._corpus, self._sizes = given, tokenizer, corpus, sizes
        is_loaded = isinstance(given, nn.Module)
        name = getattr(given, "name_or_path", "") or type(given).__name__ if is_loaded else os.fspath(given)
        self.name = self.asks("model", text("Model", name, disabled=is_loaded))
        self.formats = self.asks("formats", text("Formats", ", ".join(labels)))
        self.m = self.asks("m", number("M", m))
        self.card = self.asks("card", menu("Times", [("this machine", ""), ("recorded H100 trials", "H100")]))
        self.shown_format, self.layer = (
            self.views("shown_format", menu("Map of", [])),
            self.views("layer", menu("Layer", [])),
        )
        slider = widgets.IntSlider(
            POINTS // 2, max=POINTS, description="Faithful", readout=False, style=STYLE, layout=WIDE
        )
        self.slider = self.views("place", slider)
        self.prompt = self.views("prompt", text("Prompt", USUAL_PROMPT))
        self.folder = self.views("folder", text("Folder", "quantized-model"))
        self.measure_button = self.button("Measure", "tachometer", lambda: self.start(self._measure(self.state)))
        self.save_button = self.button("Save", "save", lambda: self.start(self._save(self.state)))
        self.open_button = self.button(
            "Open in the precision explorer", "search", lambda: self.start(self._open(self.state))
        )
        self.curve, self.table, self._opened = self.new_chart(self._on_curve), widgets.HTML(), widgets.VBox()
        self._latest_opened: PrecisionExplorer | None = None
        self._of_a_plan = widgets.VBox(
            [
                self.curve,
                row(self.slider, widgets.Label("Fast")),
                row(self.prompt, self.measure_button),
                self.table,
                row(self.folder, self.save_button, self.export_button, self.note),
                row(self.layer, self.open_button),
                self._opened,
            ]
        )
        self.children = [
            row(self.name, self.m, self.card),
            row(self.formats, self.shown_format),
            self.bar,
            self.chart,
            self._of_a_plan,
        ]
        self.show(self.state)

    @property
    def plan(self) -> Plan:
        """The one that the slider is at, for `wb.convert`. Its `model` names the model that it is for."""
        return _plan(self.state)

    def frame(self) -> "pd.DataFrame":
        return self.plan.frame().assign(model=self.plan.model)

    def work(self, state: State[Planned]) -> Work:
        options, name = options_of(entries_of(state.asked["formats"])), state.asked["model"].strip()
        m, device = check_size("m", state.asked["m"]), Problem(1, 1, 1).device
        if not name:
            raise ValueError("model is empty; give a folder, or a name on Hugging Face")

        def run(job: Job) -> None:
            job.report(f"Loading {name}")
            model = self._given
            if not isinstance(model, nn.Module):
                model = load(name, device=device, dtype=torch.float32 if device == "cpu" else None)
            job.report("Reading the text")
            tokenizer, corpus = self._given_tokenizer, usual_text() if self._corpus is None else self._corpus
            if is_text(corpus):
                check_takes_text(model)
                tokenizer = tokenizer or tokenizer_of(model)
            elif is_causal(model) and isinstance(corpus, torch.Tensor) and getattr(model, "name_or_path", None):
                tokenizer = tokenizer or tokenizer_of(model)
            inputs = inputs_in(model, corpus, tokenizer, *self._sizes)
            study = Study(model, inputs, options, m, state.asked["card"] or None)
            for done, total in study.measure():
                job.report("Measuring each layer", done, total)
            if all(unit.obstacle for unit in study.units):
                raise ValueError("none of the model's linear layers can be converted; wb.layers says why")
            plans = frontier(study, lambda done: job.report("Solving", done, POINTS))
            generates = bool(tokenizer) and is_causal(model) and isinstance(inputs, torch.Tensor)
            labels = [each.label for each in sorted(options, key=lambda each: each.bits)]
            job.report("", POINTS, POINTS, answer=Planned(study, tokenizer, plans, labels, generates=generates))

        return run

    def _measure(self, state: State[Planned]) -> Work:
        answer, words = _answer(state), state.view["prompt"]
        study, tokenizer, plans = answer.study, answer.tokenizer, dict.fromkeys((answer.plans[0], _plan(state)))
        if answer.generates and not (ids := tokenizer(words, return_tensors="pt")["input_ids"]).numel():
            raise ValueError("prompt is empty; give a few words to go on from")

        def generated(study: Study, job: Job) -> tuple[float, str, Pace | None]:
            prompt = ids.to(device_of(study.model))
            sample = words + tokenizer.decode(generate(study.model, prompt, NEW_TOKENS)[0])
            job.check()
            tokens_s = speed(study.model, prompt, NEW_TOKENS, compiled=False, runs=1).decode
            decoded = pace(study.model, usual_prompts(study.model, study.m), NEW_TOKENS) if study.decodes else None
            return tokens_s, sample, decoded

        def run(job: Job) -> None:
            assert study
            outcomes, total = dict(answer.outcomes), 3 * len(plans)
            for done, plan in zip(range(0, total, 3), plans, strict=True):
                job.report("Measuring", done, total)
                with study.applied(plan):
                    scored, made = scores(study.model, self._metric), generated(study, job) if answer.generates else ()
                job.report("Measuring", done + 1, total)
                kl = study.checked(plan).measured_kl or 0.0
                job.report("Measuring", done + 2, total)
                outcomes[plan] = Outcome(kl, study.measured_us(plan), scored, *made)
                job.report("Measuring", done + 3, total, answer=answer._replace(outcomes=dict(outcomes)))

        return run

    def _save(self, state: State[Planned]) -> Work:
        answer, plan = _answer(state), _plan(state)
        if not state.view["folder"].strip():
            raise ValueError("folder is empty; give a name")
        folder = Path(state.view["folder"].strip()).expanduser()

        def run(job: Job) -> None:
            assert answer.study
            job.report("Saving")
            source = getattr(answer.study.model, "name_or_path", "")
            with answer.study.applied(plan):
                save(answer.study.model, folder, answer.tokenizer or (companions_of(source) if source else None))
            job.finish(note=escape(f"Saved in {folder}: {plan.model}"))

        return run

    def _open(self, state: State[Planned]) -> Work:
        answer, name = _answer(state), _layer(state)

        def run(job: Job) -> None:
            study = answer.study
            assert study
            job.report(f"Taking the inputs of {name}")
            layer, labels = study.sites[name].layer, [each.label for each in schemes_of(USUAL, torch.bfloat16)]
            with evaluating(study.model), torch.no_grad():
                x, weight = inputs_of(layer, study.model, study.batches[0], 1), weight_of(layer)
            sizes, subject = (len(x), *weight.shape), f"{name} of {study.name}"
            opened = PrecisionExplorer(x.to(weight.dtype), weight, labels, sizes, str(weight.device), subject)
            job.finish(answer=answer._replace(opened=opened))
            opened.run()

        return run

    def on_click(self, point: Point) -> None:
        units = (unit for unit in self.plan._units if not unit.obstacle and place_of(unit) == (point["x"], point["y"]))
        if unit := next(units, None):
            self.change("view", layer=unit.layers[0])

    def _on_curve(self, point: Point) -> None:
        if point.get("customdata") is not None:
            self.change("view", place=round(point["customdata"] * POINTS / max(1, len(_answer(self.state).plans) - 1)))

    def _draw_opened(self, state: State[Planned]) -> None:
        opened = state.found[1].opened if state.found else None
        if opened is not self._latest_opened:
            self._opened.children = [opened] if opened else []
            if self._latest_opened:
                self._latest_opened.close()
            self._latest_opened = opened

    def draw(self, state: State[Planned]) -> None:
        answer, running = state.answer, state.progress.running
        self._draw_opened(state)
        show_if(answer, self.shown_format, self._of_a_plan)
        for button in (self.measure_button, self.save_button, self.open_button, self.export_button):
            button.disabled = running or not answer
        if not answer:
            name = state.asked["model"]
            self.chart.figure = empty(
                f"The map comes once {name} is measured." if running else f"Press Run to plan {name}."
            )
            self.curve.figure, self.table.value = empty(""), ""
            return
        show_if(answer.generates, self.prompt)
        plan, outcomes, label = _plan(state), answer.outcomes, state.view["shown_format"] or answer.formats[0]
        self.offer("place", state.view["place"])
        self.offer("layer", _layer(state), answer.layers)
        self.offer("shown_format", label, answer.formats)
        # Times measured here have no place on a recorded card's axis.
        measured = [(each.time_us, each.kl) for each in outcomes.values() if not state.asked["card"]]
        self.chart.figure, self.curve.figure = (
            sensitivity_map(plan, label),
            frontier_curve(answer.plans, plan, measured),
        )
        self.table.value = _table(answer.plans[0], plan, [outcomes.get(answer.plans[0]), outcomes.get(plan)])

    def close(self) -> None:
        super().close()
        if found := self.state.found:
            self.state = replace(self.state, found=(found[0], found[1]._replace(study=None, opened=None)))


def model(
    model: str | os.PathLike[str] | nn.Module = USUAL_MODEL,
    text: Any = None,
    *,
    tokenizer: Any = None,
    metric: Metric | None = None,
    formats: Sequence[Spec] = USUAL_FORMATS,
    m: int = 1,
    windows: int = 4,
    length: int = 256,
    run: bool = False,
) -> ModelExplorer:
    """`wb.plan`, drawn, for a name, a folder or a loaded model, which is left as it was.

    `text` and `metric` are as for `wb.report`. With `run`, it starts at once and measures the middle plan. `formats`
    and `m` are as for `wb.plan`. It reads `windows` of `length` tokens, by `tokenizer` or the model's own.
    """
    given = model if isinstance(model, (str, os.PathLike)) else check_model(model)
    check_metric(metric)
    labels = [each.label for each in options_of(formats)]
    explorer = ModelExplorer(given, tokenizer, text, labels, Problem(m, 1, 1).m, (windows, length), metric)
    notebook.owned_by_cell(explorer)
    if run and explorer.run_now():
        explorer.run_now(explorer.measure_button)
    return explorer
