"""The accumulation explorer: the error of fast and accurate FP8 sums as K grows, and what split-K changes."""

from collections.abc import Sequence
from html import escape
from itertools import product
from typing import TYPE_CHECKING

import torch

from ..analysis import sources
from ..analysis.accumulation import FP8_CHIPS, SPLITS, Point, cases, has_fp8, points
from ..core.problem import ACCUMULATIONS, check_one_of
from ..tuning.session import USUAL_CHIP
from . import notebook
from .charts import BLUE, RED, Figure, axis, empty, figure
from .controls import menu, number, row
from .explorer import Explorer, State, Work
from .job import Job

if TYPE_CHECKING:
    import pandas as pd

COLOURS = {"accurate": BLUE, "fast": RED}
STYLES = dict(zip(SPLITS, [("solid", "circle"), ("dash", "square-open"), ("dot", "diamond-open")], strict=True))

CARDS = {"sm_89": "Ada", "sm_90": "Hopper", "sm_100": "Blackwell", "sm_120": "RTX Blackwell"}
HERE = "this machine"

Points = Sequence[Point]


def _figure(found: Points, source: str) -> Figure:
    data = []
    for mode, splits in product(ACCUMULATIONS, SPLITS):
        shown, (dash, symbol) = (
            [each for each in found if (each.accumulate, each.split_k) == (mode, splits)],
            STYLES[splits],
        )
        curve = {"x": [each.k for each in shown], "y": [100 * each.kernel_error for each in shown]}
        look = {
            "mode": "lines+markers",
            "line": {"color": COLOURS[mode], "dash": dash},
            "marker": {"symbol": symbol, "size": 8},
        }
        data.append({"name": mode + (f", split-K {splits}" if splits > 1 else ""), **curve, **look})
    machine = escape(found[0].machine)
    where = f"<b>simulated</b> for {machine}, not measured" if found[0].simulated else f"measured here on {machine}"
    across = axis("K, terms in a sum", tickvals=[4**i for i in range(4, 12)], tickformat=",", type="log", showgrid=True)
    down = axis("kernel error, %", dtick=1, exponentformat="none", type="log", showgrid=True)
    return figure(data, f"e4m3 sums of {source} data, {where}", 360, xaxis=across, yaxis=down, showlegend=True)


class AccumulationExplorer(Explorer[Points]):
    export_name = "accumulation"

    def __init__(self, source: str, k: int, device: str, chip: str | None) -> None:
        super().__init__()
        self._device = device
        self.source = self.asks("source", menu("Data", sources.GENERATORS, value=source))
        self.k = self.asks("k", number("K up to", k))
        chips = [*[(HERE, HERE)] * has_fp8(device), *((f"{each}, {CARDS[each]}", each) for each in FP8_CHIPS)]
        self.chip = self.asks("chip", menu("Chip", chips, value=chip or (HERE if has_fp8(device) else USUAL_CHIP)))
        self.children = [row(self.source, self.k, self.chip), self.bar, self.chart, row(self.export_button, self.note)]
        self.show(self.state)

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.state.answer or [], columns=list(Point._fields))

    def work(self, state: State[Points]) -> Work:
        source, longest = state.asked["source"], state.asked["k"]
        total, chip = len(cases(longest)), None if state.asked["chip"] == HERE else state.asked["chip"]

        def run(job: Job) -> None:
            found: Points = ()
            for point in points(source, longest, self._device, chip):
                found = *found, point
                job.report("", len(found), total, answer=found)

        return run

    def draw(self, state: State[Points]) -> None:
        waiting = empty("The first sums are under way." if state.progress.running else "Press Run")
        self.chart.figure = _figure(state.answer, state.asked["source"]) if state.answer else waiting
        self.export_button.disabled = not state.answer


def accumulation(
    source: str = "positive", k: int = 65536, *, device: str | torch.device | None = None, chip: str | None = None
) -> AccumulationExplorer:
    """The kernel error of FP8 sums of up to `k` terms: measured on a GPU that has FP8, or simulated for a `chip`.

    `source` names the generated data, as for `wb.precision`, and `device` where it is measured.
    """
    check_one_of("chip", chip, (None, *FP8_CHIPS))
    check_one_of("source", source, list(sources.GENERATORS))
    cases(k)
    explorer = notebook.owned_by_cell(AccumulationExplorer(source, k, sources.device_for(None, None, device), chip))
    explorer.run_now()
    return explorer
