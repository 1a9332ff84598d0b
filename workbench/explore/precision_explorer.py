"""The precision explorer: what each format costs in error and buys in time, on generated data or the user's own."""

import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets
import torch

from ..analysis import Precision, sources
from ..analysis.schemes import USUAL, Entry, schemes_of
from ..analysis.sources import Source
from ..core import Problem
from ..core.problem import ACCUMULATIONS
from ..models.recipes import entries_of
from . import notebook
from .charts import Point, empty
from .controls import menu, number, row, show_if, text
from .error_views import Curve, error_views, format_curves, operand_curves
from .explorer import Explorer, State, Work
from .job import Job
from .trade_off import trade_off

if TYPE_CHECKING:
    import pandas as pd

FILE, GIVEN = "a file", "the given tensor"
GPU_SIZES, CPU_SIZES = (256, 4096, 4096), (64, 512, 1024)
FIRST_SHOWN = ("e4m3/row", "int8/row")
OUTPUTS = {"as x": None, "fp32": torch.float32}
TABLE_STYLE = (
    "<style>.wb-precision {overflow-x: auto; contain: inline-size} "
    ".wb-precision table {border-collapse: collapse; width: 100%; line-height: 1.5; text-align: right} "
    ".wb-precision tbody tr:nth-child(odd) {background: var(--jp-layout-color2, #eee)} "
    ".wb-precision td {white-space: nowrap} .wb-precision td, .wb-precision th {padding: 0 4px; font-size: 12px}"
    "</style>"
)


class Studied(NamedTuple):
    study: Precision
    table: "pd.DataFrame"  # as it stood, since the job goes on adding to the study
    html: str
    operands: Sequence[Curve]
    curves: Mapping[str, dict[int, Curve]]  # by format


class PrecisionExplorer(Explorer[Studied]):
    export_name = "precision"

    def __init__(
        self, x: Source, weight: Source, labels: list[str], sizes: tuple[int, ...], device: str, subject: str = ""
    ) -> None:
        super().__init__()
        self._given, self._device, self._subject = {"x": x, "weight": weight}, device, subject
        self.kinds, self.paths = {}, {}
        for name, given in self._given.items():
            is_path = isinstance(given, (str, os.PathLike)) and not sources.is_generated(given)
            first = given if sources.is_generated(given) else FILE if is_path else GIVEN
            kinds = [*sources.GENERATORS, FILE, *[GIVEN] * (first == GIVEN)]
            self.kinds[name] = self.asks(name, menu(name if name == "x" else "Weight", kinds, value=first))
            path = text("", str(given) if is_path else "", placeholder="FILE.npy or FILE.safetensors:NAME")
            self.paths[name] = self.asks(f"{name}_path", path)
        self.sizes = {name: self.asks(name, number(name.upper(), n)) for name, n in zip("mnk", sizes, strict=True)}
        self.accumulate = self.asks("accumulate", menu("FP8 sums", ACCUMULATIONS))
        self.out_dtype = self.asks("out_dtype", menu("Output", list(OUTPUTS)))
        self.formats = self.asks("formats", text("Formats", ", ".join(labels), layout={"width": "99%"}))
        self.first, self.second = self.views("first", menu("Look at", [])), self.views("second", menu("beside", []))
        self.table, self.errors = widgets.HTML(), self.new_chart()
        self.children = [
            row(*(each[name] for name in self._given for each in (self.kinds, self.paths))),
            row(*self.sizes.values(), self.accumulate, self.out_dtype),
            self.formats,
            self.bar,
            self.chart,
            self.table,
            row(self.first, self.second, self.export_button, self.note),
            self.errors,
        ]
        self.show(self.state)

    @property
    def results(self) -> Precision | None:
        return answer.study if (answer := self.state.answer) else None

    def frame(self) -> "pd.DataFrame":
        if not (answer := self.state.answer):
            raise ValueError("there are no results for these settings; press Run")
        return answer.table.copy()

    def _source(self, state: State[Studied], name: str) -> Source:
        kind: str = state.asked[name]
        return {FILE: state.asked[f"{name}_path"].strip(), GIVEN: self._given[name]}.get(kind, kind)

    def work(self, state: State[Studied]) -> Work:
        asked, entries = state.asked, entries_of(state.asked["formats"])
        given, sizes = [self._source(state, name) for name in self._given], (asked["m"], asked["n"], asked["k"])
        schemes_of(entries, torch.bfloat16)

        def run(job: Job) -> None:
            x, weight = sources.operands(given[0], given[1], sizes, 0, self._device)
            schemes, study = (
                schemes_of(entries, x.dtype),
                Precision(x, weight, asked["accumulate"], OUTPUTS[asked["out_dtype"]]),
            )
            operands, curves = operand_curves(study), dict[str, dict[int, Curve]]()

            def report(stage: str, done: int) -> None:
                answer = Studied(study, study.frame(), study.html_table(), operands, dict(curves))
                job.report(stage, done, len(schemes), answer=answer)

            for done, scheme in enumerate(schemes, 1):
                study.add(scheme)
                curves[scheme.label] = format_curves(study, scheme.label)
                report("Measuring errors" if done < len(schemes) else "Timing", done)
            study.time()
            report("Timing", len(schemes))

        return run

    def on_click(self, point: Point) -> None:
        self.change("view", first=point["customdata"])

    def draw(self, state: State[Studied]) -> None:
        has_sizes = {name: state.asked[name] in (FILE, GIVEN) for name in self._given}  # a tensor has its own
        for name, needed in zip(
            "mnk", (not has_sizes["x"], not has_sizes["weight"], not any(has_sizes.values())), strict=True
        ):
            show_if(needed, self.sizes[name])
        for name, path in self.paths.items():
            show_if(state.asked[name] == FILE, path)
        answer, running = state.answer, state.progress.running
        show_if(answer, self.first, self.second, self.errors)
        self.export_button.disabled = not answer
        self.table.value = f'{TABLE_STYLE}<div class="wb-precision">{answer.html}</div>' if answer else ""
        if not (answer and answer.table.timing.all()):
            self.chart.figure = empty("The formats are timed once their errors are known." if running else "Press Run")
        else:
            is_of_subject = self._subject and GIVEN in (state.asked["x"], state.asked["weight"])
            title = escape((f"{self._subject}: " if is_of_subject else "") + answer.study.heading, quote=False)
            rows: Any = answer.table.to_dict("records")
            self.chart.figure = trade_off(rows, title, bool(answer.study.machine.arch))
        if not answer:
            self.errors.figure = empty("")
            return
        labels, shown = list(answer.curves), []
        for name, usual, last_resort in zip(("first", "second"), FIRST_SHOWN, (labels[0], labels[-1]), strict=True):
            label = next(each for each in (state.view[name], usual, last_resort) if each in labels)
            self.offer(name, label, labels)
            shown.append((label, answer.curves[label]))
        self.errors.figure = error_views(answer.operands, shown)


def precision(
    x: Source = "outlier_channels",
    weight: Source = "gaussian",
    formats: str | Iterable[Entry] = USUAL,
    *,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    device: str | torch.device | None = None,
) -> PrecisionExplorer:
    """`wb.precision`, drawn. Generated data of the default size are studied at once; all else waits for Run.

    `x`, `weight`, `formats`, `m`, `n`, `k` and `device` are as there, and each has a control.
    """
    for name, given in (("x", x), ("weight", weight)):
        if not isinstance(given, (str, os.PathLike)):
            sources.read(name, given)
    device = sources.device_for(x, weight, device)
    usual = CPU_SIZES if device == "cpu" else GPU_SIZES
    m, n, k = (default if size is None else size for size, default in zip((m, n, k), usual, strict=True))
    labels = [scheme.label for scheme in schemes_of(formats, torch.bfloat16)]
    explorer = notebook.owned_by_cell(PrecisionExplorer(x, weight, labels, Problem(m, n, k).mnk, device))
    if sources.is_generated(x) and sources.is_generated(weight) and (m, n, k) == usual:
        explorer.run_now()
    return explorer
