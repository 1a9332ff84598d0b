"""Where a quantized weight stops paying: each format against the unquantized weight, as M grows."""

from collections.abc import Sequence
from dataclasses import replace
from html import escape

import ipywidgets as widgets
import plotly.graph_objects as go

from ..core import Problem, Trial
from ..formats import format_name, parse
from ..measure.recordings import shipped
from ..tuning.benchmark import UNQUANTIZED
from .job import Work
from .parts import LIVE, RECORDED, Explorer, doubling_up_to, keep_for_reload, menu, number, provenance, row

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross", "x")
WORTHWHILE = 1.1  # well clear of the spread between runs


def verdict(curve: Sequence[Trial]) -> str:
    """Of one format's trials, by rising M."""
    if not curve:
        return "not known: it has no kernel of ours here"
    paying = [trial.problem.m for trial in curve if (trial.speedup or 0) >= WORTHWHILE]
    if not paying:
        return "at no M that was timed"
    later = [trial.problem.m for trial in curve if trial.problem.m > paying[-1]]
    return f"up to M = {paying[-1]}" + (f", and not from {later[0]}" if later else ", the largest that was timed")


def _empty_figure(weights: Sequence[str]) -> go.Figure:
    figure = go.Figure()
    for place, weight in enumerate(weights):
        style = {"color": COLOURS[place % len(COLOURS)], "symbol": SYMBOLS[place % len(SYMBOLS)], "size": 8}
        figure.add_scatter(name=weight, mode="lines+markers", marker=style, line={"color": style["color"]})
    figure.add_hline(1, line={"color": "#555", "dash": "dot", "width": 2}, opacity=1)
    return figure.update_layout(
        template="simple_white",
        height=400,
        showlegend=True,
        margin={"l": 60, "r": 10, "t": 40, "b": 45},
        title={"font": {"size": 14}, "x": 0.01},
        xaxis={"title": "M, rows of x", "type": "log", "tickvals": [4**power for power in range(11)]},
        yaxis={
            "title": "speed over the unquantized weight",
            "rangemode": "tozero",
            "showgrid": True,
            "ticksuffix": "×",
        },
    )


def _checked(largest: Problem, weights: Sequence[str]) -> list[str]:
    if isinstance(weights, str) or not isinstance(weights, Sequence) or not weights:
        raise TypeError(f"weights is {weights!r}; it must be a list of formats, such as ['int4/g128', 'int8/row']")
    names = list(dict.fromkeys(format_name(weight, "weights") for weight in weights))
    if parse(largest.x).quantized or not all(parse(name).quantized for name in names):
        raise ValueError(f"weights is {weights!r} and x is {largest.x}; the weights must be quantized, and x not")
    return names


class PayoffExplorer(Explorer):
    def __init__(self, largest: Problem, weights: Sequence[str]) -> None:
        self._given, self._weights = largest, _checked(largest, weights)
        super().__init__(_empty_figure(self._weights))
        wanted = {replace(largest, m=1, weight=weight).key for weight in self._weights}
        self._recorded = [
            trial
            for trial in shipped("compare")
            if trial.peer == UNQUANTIZED and trial.problem.m <= largest.m and replace(trial.problem, m=1).key in wanted
        ]
        self.source = menu(
            "Source", [("this machine", LIVE), *[("recorded H100 trials", RECORDED)] * bool(self._recorded)]
        )
        self.m, self.n, self.k = number("M up to", largest.m), number("N", largest.n), number("K", largest.k)
        self._shape_controls = row(self.m, self.n, self.k)
        self.verdicts = widgets.HTML()
        exports = row(self.export_button, self.export_link)
        self.children = [row(self.source, self._shape_controls), self.job, self.figure, self.verdicts, exports]
        self.redraw()
        self.on_change(self._switch, self.source)
        if self._recorded and not largest.on_gpu:
            self.source.value = RECORDED

    def _switch(self) -> None:
        recorded = self.source.value == RECORDED
        self._shape_controls.layout.display = "none" if recorded else None
        if recorded and not self.job.running:
            self.shown_source = RECORDED
            self._take(self._recorded)

    def prepare(self) -> Work:
        self.shown_source = self.source.value
        if self.source.value == RECORDED:
            return lambda session: session.replay(self._recorded)
        largest = replace(self._given, m=self.m.value, n=self.n.value, k=self.k.value)
        problems = [replace(each, weight=weight) for weight in self._weights for each in doubling_up_to(largest)]
        return lambda session: session.compare(problems, None, UNQUANTIZED if largest.on_gpu else "torch_fp32")

    def redraw(self) -> None:
        timed = sorted((trial for trial in self.trials if trial.ours and trial.speedup), key=lambda t: t.problem.m)
        curves = {weight: [trial for trial in timed if trial.problem.weight == weight] for weight in self._weights}
        title = "Press Run"
        if timed:
            first = timed[0].problem
            title = f"N={first.n}, K={first.k}, x in {first.x}, against {timed[0].peer}; "
            title += provenance(timed, self.shown_source)
        with self.figure.batch_update():
            for trace, curve in zip(self.figure.data, curves.values(), strict=True):
                trace.update(
                    x=[trial.problem.m for trial in curve],
                    y=[trial.speedup for trial in curve],
                    hovertext=[f"{trial.time_us:.1f} µs, {trial.kernel}" for trial in curve],
                )
            self.figure.layout.title.text = title
        keep_for_reload(self.figure)
        tried = {trial.problem.weight for trial in self.trials if trial.ok}
        lines = [
            f"<b>{escape(weight)}</b><span>{verdict(curve)}</span>"
            for weight, curve in curves.items()
            if weight in tried
        ]
        grid = "display: grid; grid-template-columns: max-content auto; gap: 0 14px; line-height: 1.5"
        heading = f"A format gains {WORTHWHILE - 1:.0%} or more:"
        self.verdicts.value = f'{heading}<div style="{grid}">{"".join(lines)}</div>' if lines else ""
        self.show_first_failure()
