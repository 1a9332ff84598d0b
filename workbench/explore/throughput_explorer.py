"""The throughput explorer: one layer, from one token to a full batch."""

from collections.abc import Sequence
from dataclasses import replace

import ipywidgets as widgets

from ..core import Problem, Trial
from ..core.problem import PRODUCTS, check_one_of
from ..measure.recordings import shipped
from . import curves
from .job import Work
from .parts import (
    LIVE,
    RECORDED,
    Explorer,
    check_explorable,
    doubling_up_to,
    family_of,
    format_menu,
    formats_of,
    in_formats,
    is_square,
    keep_for_reload,
    menu,
    option_controls,
    provenance,
    row,
    size_controls,
    values_of,
    with_rows,
)
from .payoff_explorer import PayoffExplorer


def _layer(problem: Problem) -> Problem:
    """All that the points of one curve share."""
    return replace(with_rows(problem, 1), device="cpu")


def _name(problem: Problem) -> str:
    if problem.op in PRODUCTS:
        return f"N={problem.n}, K={problem.k}, {formats_of(problem)}"
    return with_rows(problem, 1).label.replace(*(("1×1", "M×M") if is_square(problem) else ("1×", "M×")), 1)


def _recorded_curves(op: str) -> dict[Problem, list[Trial]]:
    layers: dict[Problem, list[Trial]] = {}
    for trial in shipped("compare"):
        if trial.problem.op in family_of(op):
            layers.setdefault(_layer(trial.problem), []).append(trial)
    return {layer: trials for layer, trials in layers.items() if len(trials) > 2}


class ThroughputExplorer(Explorer):
    def __init__(self, largest: Problem) -> None:
        super().__init__(curves.empty_figure())
        self._curves, self._given = _recorded_curves(largest.op), largest
        self.source = menu(
            "Source", [("this machine", LIVE), *[("recorded H100 trials", RECORDED)] * bool(self._curves)]
        )
        self._sizes, self.options = size_controls(largest), option_controls(largest)
        self.m, self.n, self.k, self.batch = self._sizes.values()
        self.m.description += " up to"
        self.m.layout.width = "180px"
        if is_square(largest):
            self.n.layout.display = "none"
            widgets.dlink((self.m, "value"), (self.n, "value"))
        self.format = format_menu(largest)
        self.recording = menu("Layer", [(_name(layer), layer) for layer in self._curves])
        self._shape_controls = row(*self._sizes.values(), self.format, *self.options.values())
        self.children = [
            row(self.source, self.recording, self._shape_controls),
            self.job,
            self.figure,
            row(self.export_button, self.export_link),
        ]
        if (given := _layer(largest)) in self._curves:
            self.recording.value = given
            self.source.value = LIVE if largest.on_gpu else RECORDED
        self.on_change(self._switch, self.source, self.recording)
        self._switch()

    def _switch(self) -> None:
        recorded = self.source.value == RECORDED
        self.recording.layout.display = None if recorded else "none"
        self._shape_controls.layout.display = "none" if recorded else None
        if recorded and not self.job.running:
            self.shown_source = RECORDED
            self._take(self._curves[self.recording.value])

    def prepare(self) -> Work:
        if self.source.value == RECORDED:
            self.shown_source = RECORDED
            return lambda session: session.replay(self._curves[self.recording.value])
        largest = in_formats(self._given, self.format.value, **values_of(self._sizes), options=values_of(self.options))
        self.shown_source = LIVE
        return lambda session: session.compare(doubling_up_to(largest), None)

    def redraw(self) -> None:
        title = "Press Run"
        if self.trials:
            title = f"{_name(self.trials[0].problem)}, {provenance(self.trials, self.shown_source)}"
        curves.fill(self.figure, self.trials, title)
        keep_for_reload(self.figure)
        self.show_first_failure()


def throughput(largest: Problem | None = None, weights: Sequence[str] | None = None) -> Explorer:
    """Times ours and the peer at each power of two up to the given problem's M.

    With `weights`, a list of formats, it times each against the unquantized weight, and shows where it stops paying.
    """
    problem = Problem(4096, 4096, 4096) if largest is None else check_explorable(largest)
    if weights is None:
        return ThroughputExplorer(problem)
    check_one_of("problem.op", problem.op, PRODUCTS)
    return PayoffExplorer(problem, weights)
