"""What the explorers share: controls, the figure widget, and the frame around them."""

import copy
import itertools
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import plotly.graph_objects as go

from ..core import Problem, Trial
from ..core.problem import PRODUCTS, check_one_of
from ..core.signature import signatures
from ..formats import DTYPES
from ..tuning.benchmark import WIDTHS
from ..tuning.results import Results
from ..tuning.search import check_problem
from .job import Job, TrialJob, Work

if TYPE_CHECKING:
    import pandas as pd

LIVE, RECORDED = "live", "recorded"
STYLE = {"description_width": "initial"}
BESIDE_OTHERS = {"width": "max-content", "margin": "2px 10px 2px 2px"}
NO = "no"
QUANTIZED = (
    ("e4m3/tensor", "e4m3/tensor"),
    ("e4m3/row", "e4m3/row"),
    ("e4m3/g128", "e4m3/128x128"),
    ("e5m2/row", "e5m2/row"),
    ("int8/row", "int8/row"),
)
WEIGHT_ONLY = tuple(("bf16", weight) for weight in (*WIDTHS, "int4/g128/asym", "int4/g32/asym"))
FOR_THE_CPU = tuple((x, f"int{bits}/g128/asym") for x in ("fp32", "int8/g128") for bits in (4, 3, 2, 8))


def number(description: str, value: int) -> widgets.IntText:
    layout = BESIDE_OTHERS | {"width": f"{max(120, 90 + 7 * len(description))}px"}
    return widgets.IntText(value, description=description, style=STYLE, layout=layout)


def menu(description: str, options: Iterable[Any], **more: Any) -> widgets.Dropdown:
    """No option's value may be None, which ipywidgets takes for no choice, and shows blank."""
    return widgets.Dropdown(options=list(options), description=description, style=STYLE, layout=BESIDE_OTHERS, **more)


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})


def figure_widget(figure: go.Figure) -> go.FigureWidget:
    return go.FigureWidget(figure.update_layout(width=940))


def keep_for_reload(figure: go.FigureWidget) -> None:
    """A FigureWidget sends only changes, so a reloaded page would show its first data."""
    figure._widget_data = copy.deepcopy(figure._data)
    figure._widget_layout = copy.deepcopy(figure._layout)


def provenance(trials: list[Trial], source: str) -> str:
    """Says where figures come from, so that a recorded one never passes for this machine's."""
    card = escape(trials[0].machine.name)
    if source == RECORDED:
        return f"recorded on {card}, not measured here"
    if source == LIVE:
        return f"measured here on {card}"
    interpreted = any(trial.method == "interpret" for trial in trials)
    return f"compiled for {card}, {'checked in the interpreter' if interpreted else 'not run'}"


def formats_of(problem: Problem) -> str:
    weight = f" × {problem.weight}" * (problem.weight != problem.x)
    return problem.x + weight + " gated" * problem.gated + " fast" * (problem.accumulate == "fast")


def format_menu(problem: Problem) -> widgets.Dropdown:
    """Its value is x's format and the weight's."""
    given, alike = (problem.x, problem.weight), problem.signature.formats
    mixed = () if alike else (*QUANTIZED, *WEIGHT_ONLY, *FOR_THE_CPU * (not problem.on_gpu))
    pairs = dict.fromkeys([*((name, name) for name in alike or DTYPES), *mixed, given])
    return menu("Format", [(" × ".join(dict.fromkeys(pair)), pair) for pair in pairs], value=given)


def size_controls(problem: Problem) -> dict[str, widgets.IntText]:
    """One for each of m, n, k and batch. Those that the op lacks are hidden."""
    titles, controls = problem.signature.sizes, {}
    for name in ("m", "n", "k", "batch"):
        controls[name] = number(titles.get(name, name), getattr(problem, name))
        controls[name].layout.display = None if name in titles else "none"
    return controls


def option_controls(problem: Problem) -> dict[str, widgets.ValueWidget]:
    def control(name: str) -> widgets.ValueWidget:
        title, value = name.capitalize(), problem.option(name)
        if name in problem.signature.choices:
            return menu(title, [each or NO for each in problem.signature.choices[name]], value=value or NO)
        if isinstance(value, bool):
            return widgets.Checkbox(value, description=title, indent=False, layout=BESIDE_OTHERS)
        return number(title, value)

    return {name: control(name) for name in problem.signature.options}


def values_of(controls: Mapping[str, widgets.ValueWidget]) -> dict[str, Any]:
    return {name: None if control.value == NO else control.value for name, control in controls.items()}


def in_formats(problem: Problem, pair: tuple[str, str], **changes: Any) -> Problem:
    """The output's format follows x's, once that changes."""
    return replace(problem, x=pair[0], weight=pair[1], out=problem.out if pair[0] == problem.x else "", **changes)


def is_square(problem: Problem) -> bool:
    """Whether n follows m along a curve, as self-attention's keys follow its queries. A layer's N never does."""
    return problem.op not in PRODUCTS and problem.m == problem.n


def with_rows(problem: Problem, m: int) -> Problem:
    return replace(problem, m=m, n=m if is_square(problem) else problem.n)


def doubling_up_to(largest: Problem) -> list[Problem]:
    return [with_rows(largest, m) for m in sorted({largest.m, *(2**power for power in range(largest.m.bit_length()))})]


def family_of(op: str) -> tuple[str, ...]:
    """The ops whose kernels and recordings one explorer offers."""
    return PRODUCTS if op in PRODUCTS else (op,)


def check_explorable(given: object) -> Problem:
    """A quantizer's format is its output's, for which there is no control."""
    problem = check_problem(given)
    check_one_of("problem.op", problem.op, [op for op, each in signatures().items() if op in PRODUCTS or each.formats])
    return problem


def as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a name or a message as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


class Panel(widgets.VBox):
    """A job, its figure, and the export of its table. Subclasses add controls."""

    export_name = "trials"

    def __init__(self, figure: go.Figure, job: Job[Any]) -> None:
        super().__init__()
        self.figure, self.job = figure_widget(figure), job
        self.export_button = widgets.Button(description="Export CSV", icon="download", disabled=True)
        self.export_link = widgets.HTML()
        self.export_button.on_click(self.job.guarded(lambda _: self.export()))

    def frame(self) -> "pd.DataFrame":
        raise NotImplementedError

    def on_change(self, callback: Callable[[], None], *controls: widgets.ValueWidget) -> None:
        for control in controls:
            control.observe(self.job.guarded(lambda _: callback()), "value")

    def run_now(self, button: widgets.Button | None = None) -> None:
        """Within the cell, so that the next cell cannot disturb the times."""
        if not (button := button or self.job.run_button).disabled:
            button.click()
        try:
            self.job.wait()
        except KeyboardInterrupt:
            self.job.cancel()
            raise

    def export(self) -> Path:
        """Writes a new file beside the notebook, and offers it as a download too."""
        table = self.frame()
        words = table.select_dtypes(exclude=["number", "bool"])
        text = table.assign(**{str(name): words[name].map(as_text) for name in words}).to_csv(index=False)
        path = next(path for i in itertools.count(1) if not (path := Path(f"{self.export_name}-{i}.csv")).exists())
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        link = f'<a download="{path}" href="data:text/csv;base64,{b64encode(text.encode()).decode()}">download</a>'
        self.export_link.value = f"Saved {escape(str(path))} (<u>{link}</u>)"
        return path


class Explorer(Panel):
    """A panel of trials."""

    def __init__(self, figure: go.Figure) -> None:
        super().__init__(figure, TrialJob(self.prepare, self._take))
        self.trials: list[Trial] = []
        self.shown_source = LIVE

    @property
    def results(self) -> Results:
        return Results(self.trials, recorded=self.shown_source == RECORDED)

    def frame(self) -> "pd.DataFrame":
        return self.results.frame()

    def prepare(self) -> Work:
        raise NotImplementedError

    def redraw(self) -> None:
        raise NotImplementedError

    def show_first_failure(self) -> None:
        if failed := next((trial for trial in self.trials if not trial.ok), None):
            self.job.show_error(f"{failed.problem.label} is left out. {failed.status}: {failed.reason}")

    def _take(self, trials: list[Trial]) -> None:
        self.trials = trials
        self.export_button.disabled = not trials
        self.redraw()
