"""The precision explorer: what each format costs in error and buys in time, on generated data or the user's own."""

import math
import os
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import torch

from ..analysis import Precision, sources
from ..analysis.schemes import USUAL, Entry, schemes_of
from ..analysis.sources import Source
from ..core import Problem
from ..core.problem import ACCUMULATIONS
from . import error_views, trade_off
from .job import StepJob, Steps
from .parts import STYLE, Panel, figure_widget, keep_for_reload, menu, number, row

if TYPE_CHECKING:
    import pandas as pd

FILE, GIVEN = "a file", "the given tensor"
GPU_SIZES, CPU_SIZES = (256, 4096, 4096), (64, 512, 1024)
FIRST_SHOWN = ("e4m3/row", "int8/row")
OUTPUTS = {"as x": None, "fp32": torch.float32}
TABLE_STYLE = (
    "<style>.wb-precision table {border-collapse: collapse; width: 930px; line-height: 1.5; text-align: right} "
    ".wb-precision tbody tr:nth-child(odd) {background: var(--jp-layout-color2, #eee)} "
    ".wb-precision td, .wb-precision th {padding: 0 5px; white-space: nowrap; font-size: 12px}</style>"
)


class Operand:
    """The controls that say where one operand comes from."""

    def __init__(self, name: str, given: Source) -> None:
        self._given, generated = given, sources.is_generated(given)
        is_path = isinstance(given, (str, os.PathLike)) and not generated
        first = given if generated else FILE if is_path else GIVEN
        self.kind = menu(name, [*sources.GENERATORS, FILE, *[GIVEN] * (first == GIVEN)], value=first)
        self.path = widgets.Text(str(given) if is_path else "", placeholder="FILE.npy or FILE.safetensors:NAME")
        self.kind.observe(lambda _: self._show_path(), "value")
        self._show_path()

    def _show_path(self) -> None:
        self.path.layout.display = None if self.kind.value == FILE else "none"

    @property
    def value(self) -> Source:
        return {FILE: self.path.value.strip(), GIVEN: self._given}.get(self.kind.value, self.kind.value)


def entries_of(text: str) -> list[Any]:
    """Formats with commas between them. A pair is written `x's * the weight's`."""
    pairs = [tuple(re.split("[*×]", entry)) for entry in text.split(",") if entry.strip()]
    return [pair if len(pair) > 1 else pair[0].strip() for pair in pairs]


class PrecisionExplorer(Panel):
    export_name = "precision"

    def __init__(self, x: Source, weight: Source, labels: list[str], sizes: tuple[int, ...], device: str) -> None:
        super().__init__(trade_off.empty_figure(), StepJob(self.prepare, self.redraw))
        self.results: Precision | None = None
        self._device = device
        self._operand_curves: list[error_views.Curve] = []
        self._curves: dict[str, dict[int, error_views.Curve]] = {}
        self._drawing = threading.RLock()  # the job's thread and the controls both redraw

        self.x, self.weight = Operand("x", x), Operand("Weight", weight)
        self.m, self.n, self.k = (number(name, size) for name, size in zip("MNK", sizes, strict=True))
        self.accumulate = menu("FP8 sums", ACCUMULATIONS)
        self.out_dtype = menu("Output", OUTPUTS)
        self.formats = widgets.Text(", ".join(labels), description="Formats", style=STYLE, layout={"width": "930px"})
        self.first, self.second = menu("Look at", []), menu("beside", [])
        self.table, self.views = widgets.HTML(), figure_widget(error_views.empty_figure())

        self.on_change(self._draw_views, self.first, self.second)
        self.on_change(self._enable_sizes, self.x.kind, self.weight.kind)
        for trace in self.figure.data[:2]:
            trace.on_click(self.job.guarded(self._on_click))
        self.children = [
            row(self.x.kind, self.x.path, self.weight.kind, self.weight.path),
            row(self.m, self.n, self.k, self.accumulate, self.out_dtype),
            self.formats,
            self.job,
            self.figure,
            self.table,
            row(self.first, self.second, self.export_button, self.export_link),
            self.views,
        ]
        self._enable_sizes()

    def _enable_sizes(self) -> None:
        self.m.disabled, self.n.disabled = (each.kind.value in (FILE, GIVEN) for each in (self.x, self.weight))
        self.k.disabled = self.m.disabled or self.n.disabled
        for control in (self.m, self.n, self.k):  # a tensor has sizes of its own
            control.layout.display = "none" if control.disabled else None

    def frame(self) -> "pd.DataFrame":
        if self.results is None:
            raise ValueError("there are no results yet; press Run")
        return self.results.frame()

    def prepare(self) -> Steps:
        given, sizes = (self.x.value, self.weight.value), (self.m.value, self.n.value, self.k.value)
        entries, options = entries_of(self.formats.value), (self.accumulate.value, OUTPUTS[self.out_dtype.value])

        def steps() -> Steps:
            x, weight = sources.operands(*given, sizes, 0, self._device)
            schemes = schemes_of(entries, x.dtype)
            study, total = Precision(x, weight, *options), 2 * len(schemes) + 1
            operand_curves = error_views.operand_curves(study)
            with self._drawing:
                self.results, self._operand_curves, self._curves = study, operand_curves, {}
            self._offer([scheme.label for scheme in schemes])
            for scheme in schemes:
                study.add(scheme)
                yield total
            study.time()
            yield total
            for scheme in schemes:
                self._curves[scheme.label] = error_views.format_curves(study, scheme.label)
                yield total

        return steps()

    def _offer(self, labels: list[str]) -> None:
        for control, usual, fallback in zip(
            (self.first, self.second), FIRST_SHOWN, (labels[0], labels[-1]), strict=True
        ):
            chosen = next(each for each in (control.value, usual, fallback) if each in labels)
            control.options = labels
            control.value = chosen

    def _on_click(self, trace: Any, points: Any, state: Any) -> None:
        if points.point_inds:
            self.first.value = trace.customdata[points.point_inds[0]]

    def _draw_views(self) -> None:
        with self._drawing:
            shown = [(each.value or "", self._curves.get(each.value, {})) for each in (self.first, self.second)]
            error_views.fill(self.views, self._operand_curves, shown)
            keep_for_reload(self.views)

    def redraw(self) -> None:
        if self.results is None:
            return
        rows: list[Any] = self.frame().to_dict("records")
        timed = any(math.isfinite(each["time_us"]) for each in rows)
        title = self.results.heading if timed else "Not timed yet"
        trade_off.fill(self.figure, rows, title, bool(self.results.machine.arch))
        keep_for_reload(self.figure)
        self.table.value = f'{TABLE_STYLE}<div class="wb-precision">{self.results.html_table()}</div>'
        self.export_button.disabled = not rows
        self._draw_views()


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
    """`wb.precision`, drawn. Generated data of the default size are studied at once; all else waits for Run."""
    for name, given in (("x", x), ("weight", weight)):
        if not isinstance(given, (str, os.PathLike)):
            sources.read(name, given)
    device = sources.device_for(x, weight, device)
    usual = CPU_SIZES if device == "cpu" else GPU_SIZES
    m, n, k = (default if size is None else size for size, default in zip((m, n, k), usual, strict=True))
    labels = [scheme.label for scheme in schemes_of(formats, torch.bfloat16)]
    explorer = PrecisionExplorer(x, weight, labels, Problem(m, n, k).mnk, device)
    if sources.is_generated(x) and sources.is_generated(weight) and (m, n, k) == usual:
        explorer.run_now()
    return explorer
