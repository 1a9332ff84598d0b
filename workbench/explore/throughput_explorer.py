"""The throughput explorer: one layer, from one token to a full batch."""

from collections.abc import Sequence
from dataclasses import replace

from ..core import Problem, Trial
from ..core.problem import PRODUCTS
from ..measure.recordings import shipped
from . import curves
from .job import Work
from .parts import (
    LIVE,
    RECORDED,
    Explorer,
    check_product,
    doubling_up_to,
    format_menu,
    formats_of,
    in_formats,
    keep_for_reload,
    menu,
    number,
    provenance,
    row,
)
from .payoff_explorer import PayoffExplorer


def _layer(problem: Problem) -> Problem:
    """All that the points of one curve share."""
    return replace(problem, m=1, device="cpu")


def _name(problem: Problem) -> str:
    return f"N={problem.n}, K={problem.k}, {formats_of(problem)}"


def _recorded_curves() -> dict[Problem, list[Trial]]:
    layers: dict[Problem, list[Trial]] = {}
    for trial in shipped("compare"):
        if trial.problem.op in PRODUCTS:
            layers.setdefault(_layer(trial.problem), []).append(trial)
    return {layer: trials for layer, trials in layers.items() if len(trials) > 2}


class ThroughputExplorer(Explorer):
    def __init__(self, largest: Problem) -> None:
        super().__init__(curves.empty_figure())
        self._curves, self._given = _recorded_curves(), largest
        self.source = menu(
            "Source", [("this machine", LIVE), *[("recorded H100 trials", RECORDED)] * bool(self._curves)]
        )
        self.m, self.n, self.k = number("M up to", largest.m), number("N", largest.n), number("K", largest.k)
        self.format = format_menu(largest)
        self.recording = menu("Layer", [(_name(layer), layer) for layer in self._curves])
        self._shape_controls = row(self.m, self.n, self.k, self.format)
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
        largest = in_formats(self._given, self.format.value, m=self.m.value, n=self.n.value, k=self.k.value)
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
    problem = Problem(4096, 4096, 4096) if largest is None else check_product(largest)
    return ThroughputExplorer(problem) if weights is None else PayoffExplorer(problem, weights)
