"""The throughput explorer: one layer, from one token to a full batch."""

from collections.abc import Sequence
from dataclasses import replace

from ..core import Problem, Trial
from ..core.machine import machine_of
from ..core.problem import PRODUCTS, check_one_of
from ..formats import parse
from ..store.recordings import shipped
from . import notebook
from .charts import empty
from .controls import asked_problem, menu, problem_controls, row, show_if
from .curves import curves
from .explorer import State, Work
from .payoff_explorer import PayoffExplorer
from .trial_explorer import (
    LIVE,
    RECORDED,
    RECORDED_LABEL,
    TrialExplorer,
    Trials,
    check_explorable,
    doubling_up_to,
    family_of,
    is_square,
    left_out,
    measuring,
    obstacle,
    provenance,
    with_rows,
)


def _layer(problem: Problem) -> Problem:
    """All that the points of one curve share."""
    return replace(with_rows(problem, 1), device="cpu")


def _name(problem: Problem) -> str:
    if problem.op not in PRODUCTS:
        return with_rows(problem, 1).label.replace(*(("1×1", "M×M") if is_square(problem) else ("1×", "M×")), 1)
    formats = " × ".join(parse(each).label for each in dict.fromkeys((problem.x, problem.weight)))
    return (
        f"N={problem.n}, K={problem.k}, {formats}"
        + (" gated" if problem.gated else "")
        + (" fast" if problem.accumulate == "fast" else "")
    )


def _recorded_curves(op: str) -> dict[Problem, list[Trial]]:
    layers: dict[Problem, list[Trial]] = {}
    for trial in sorted(shipped("compare"), key=lambda each: (each.problem.n, each.problem.k, _name(each.problem))):
        if trial.problem.op in family_of(op):
            layers.setdefault(_layer(trial.problem), []).append(trial)
    return {layer: trials for layer, trials in layers.items() if len(trials) > 2}


class ThroughputExplorer(TrialExplorer):
    def __init__(self, largest: Problem) -> None:
        self._curves, self._given = _recorded_curves(largest.op), largest
        super().__init__(bool(self._curves))
        sizes = {
            name: title for name, title in largest.signature.titles.items() if name != "n" or not is_square(largest)
        }
        self.shape = problem_controls(self, largest, sizes | {"m": f"{sizes['m']} up to"})
        self.recording = self.asks("recording", menu("Layer", [(_name(layer), layer) for layer in self._curves]))
        self._shape_row = row(*self.shape.values())
        exports = row(self.export_button, self.note)
        self.children = [row(self.source, self.recording, self._shape_row), self.bar, self.chart, self.caption, exports]
        is_recorded = _layer(largest) in self._curves
        source = RECORDED if is_recorded and not largest.on_gpu else LIVE
        self.change("asked", source=source, recording=_layer(largest) if is_recorded else self.recording.value)

    def recorded(self, state: State[Trials]) -> Trials:
        return self._curves[state.asked["recording"]]

    def measure(self, state: State[Trials]) -> Work:
        square = {"n": state.asked["m"]} if is_square(self._given) else {}
        largest = asked_problem(self._given, state.asked, **square)
        if why := obstacle(largest, machine_of(largest.device)):
            instead = ["another Format" if largest.on_gpu else "a Format with integer weights"] * (
                largest.op in PRODUCTS
            )
            instead += [f"{RECORDED_LABEL} as Source"] * bool(self._curves)
            elsewhere = "wb.explore.tiles shows the recorded sweeps, and compiles for any chip."
            raise ValueError(f"{why}. " + (f"Choose {', or '.join(instead)}." if instead else elsewhere))
        return measuring(lambda session: session.compare(doubling_up_to(largest), None))

    def draw(self, state: State[Trials]) -> None:
        source, trials = state.asked["source"], self.trials(state)
        self.offer("source", source)
        self.offer("recording", state.asked["recording"])
        show_if(source == RECORDED, self.recording)
        show_if(source != RECORDED, self._shape_row)
        if timed := [each for each in trials if each.ok]:
            self.chart.figure = curves(timed, f"{_name(timed[0].problem)}, {provenance(timed, source)}")
        else:
            self.chart.figure = empty("No trial has run rightly.") if trials else self.nothing_yet(state)
        self.draw_caption(state, left_out(trials))


def throughput(largest: Problem | None = None, weights: Sequence[str] | None = None) -> TrialExplorer:
    """Times ours and the peer at each power of two up to the M of `largest`, a problem.

    With `weights`, a list of formats, it times each against the unquantized weight, and shows where it stops paying.
    """
    problem = Problem(4096, 4096, 4096) if largest is None else check_explorable(largest)
    if weights is None:
        return notebook.owned_by_cell(ThroughputExplorer(problem))
    check_one_of("problem.op", problem.op, PRODUCTS)
    return notebook.owned_by_cell(PayoffExplorer(problem, weights))
