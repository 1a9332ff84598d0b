"""The accumulation explorer: the error of fast and accurate FP8 sums as K grows, and what split-K changes."""

from itertools import product
from typing import TYPE_CHECKING

import plotly.graph_objects as go
import torch

from ..analysis import sources
from ..analysis.accumulation import SPLITS, Point, cases, points
from ..core.problem import ACCUMULATIONS, check_one_of
from .job import StepJob, Steps
from .parts import Panel, keep_for_reload, menu, number, row

if TYPE_CHECKING:
    import pandas as pd

SERIES = list(product(ACCUMULATIONS, SPLITS))
COLORS = {"accurate": "#0072b2", "fast": "#d55e00"}
STYLES = dict(zip(SPLITS, [("solid", "circle"), ("dash", "square-open"), ("dot", "diamond-open")], strict=True))


def _empty_figure() -> go.Figure:
    grid = {"type": "log", "showgrid": True, "gridcolor": "#eee"}
    return go.Figure(
        [
            go.Scatter(
                name=mode + f", split-K {splits}" * (splits > 1),
                mode="lines+markers",
                line={"color": COLORS[mode], "dash": STYLES[splits][0]},
                marker={"symbol": STYLES[splits][1], "size": 8},
            )
            for mode, splits in SERIES
        ],
        {
            "template": "simple_white",
            "height": 360,
            "margin": {"l": 70, "r": 10, "t": 44, "b": 50},
            "title": {"text": "Press Run", "font": {"size": 14}, "x": 0.01},
            "xaxis": {
                "title": "K, terms in a sum",
                "tickvals": [4**i for i in range(4, 12)],
                "tickformat": ",",
                **grid,
            },
            "yaxis": {"title": "kernel error, %", "dtick": 1, **grid},
        },
    )


class AccumulationExplorer(Panel):
    export_name = "accumulation"

    def __init__(self, source: str, k: int, device: str) -> None:
        super().__init__(_empty_figure(), StepJob(self.prepare, self.redraw))
        self._points: list[Point] = []
        self._device, self._shown_source = device, source
        self.source, self.k = menu("Data", sources.GENERATORS, value=source), number("K up to", k)
        self.k.layout.width = "150px"
        self.children = [row(self.source, self.k), self.job, self.figure, row(self.export_button, self.export_link)]

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._points, columns=list(Point._fields))

    def prepare(self) -> Steps:
        source, longest, total = self.source.value, self.k.value, len(cases(self.k.value))

        def steps() -> Steps:
            self._points, self._shown_source = [], source
            for point in points(source, longest, self._device):
                self._points.append(point)
                yield total

        return steps()

    def redraw(self) -> None:
        title = "Press Run"
        if self._points:
            first = self._points[0]
            where = (
                f"<b>simulated</b> by {first.machine}, not measured"
                if first.simulated
                else f"measured here on {first.machine}"
            )
            title = f"e4m3 sums of {self._shown_source} data, {where}"
        with self.figure.batch_update():
            for trace, series in zip(self.figure.data, SERIES, strict=True):
                shown = [point for point in self._points if (point.accumulate, point.split_k) == series]
                trace.update(x=[point.k for point in shown], y=[100 * point.kernel_error for point in shown])
            self.figure.layout.title.text = title
        keep_for_reload(self.figure)
        self.export_button.disabled = not self._points


def accumulation(
    source: str = "positive", k: int = 65536, *, device: str | torch.device | None = None
) -> AccumulationExplorer:
    """The kernel error of FP8 sums of up to `k` terms. Measured on a GPU with FP8 tensor cores, or else simulated."""
    check_one_of("source", source, list(sources.GENERATORS))
    cases(k)
    explorer = AccumulationExplorer(source, k, sources.device_for(None, None, device))
    explorer.run_now()
    return explorer
