"""Where a quantized weight stops paying: each format against the unquantized weight, as M grows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import ipywidgets as widgets

from ..benchmarks.kernels import UNQUANTIZED
from ..core import Problem, Trial
from ..formats import format_name, parse
from ..store.recordings import shipped
from .charts import COLOURS, FAINT, Figure, axis, empty, figure
from .controls import number, pairs, row, show_if
from .explorer import State, Work
from .trial_explorer import LIVE, RECORDED, TrialExplorer, Trials, doubling_up_to, left_out, measuring, provenance

SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross")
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


def _figure(curves: Mapping[str, Trials], title: str) -> Figure:
    data = [
        {
            "name": weight,
            "x": [trial.problem.m for trial in curve],
            "y": [trial.speedup for trial in curve],
            "hovertext": [f"{trial.time_us:.1f} µs, {trial.kernel}" for trial in curve],
            "mode": "lines+markers",
            "marker": {"symbol": SYMBOLS[place % len(SYMBOLS)], "size": 8},
            "line": {"color": COLOURS[place % len(COLOURS)]},
        }
        for place, (weight, curve) in enumerate(curves.items())
    ]
    level = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": 1,
        "y1": 1,
        "line": {"color": FAINT, "dash": "dot"},
    }
    across = axis("M, rows of x", type="log", tickvals=[4**power for power in range(11)])
    down = axis("speed over the unquantized weight", rangemode="tozero", showgrid=True, ticksuffix="×")
    return figure(data, title, 400, showlegend=True, shapes=[level], xaxis=across, yaxis=down)


def _checked(largest: Problem, weights: Sequence[str]) -> list[str]:
    if isinstance(weights, str) or not isinstance(weights, Sequence) or not weights:
        raise TypeError(f"weights is {weights!r}; it must be a list of formats, such as ['int4/g128', 'int8/row']")
    names = list(dict.fromkeys(format_name(weight, "weights") for weight in weights))
    if parse(largest.x).quantized or not all(parse(name).quantized for name in names):
        raise ValueError(f"weights is {weights!r} and x is {largest.x}; the weights must be quantized, and x not")
    return names


class PayoffExplorer(TrialExplorer):
    def __init__(self, largest: Problem, weights: Sequence[str]) -> None:
        self._given, self._weights = largest, _checked(largest, weights)
        wanted = {replace(largest, m=1, weight=weight).key for weight in self._weights}
        self._recorded = [
            trial
            for trial in shipped("compare")
            if trial.peer == UNQUANTIZED and trial.problem.m <= largest.m and replace(trial.problem, m=1).key in wanted
        ]
        super().__init__(bool(self._recorded))
        sizes = zip("mnk", ("M up to", "N", "K"), largest.mnk, strict=True)
        self.shape = {name: self.asks(name, number(title, size)) for name, title, size in sizes}
        self._shape_row, self.verdicts = row(*self.shape.values()), widgets.HTML()
        exports = row(self.export_button, self.note)
        self.children = [row(self.source, self._shape_row), self.bar, self.chart, self.caption, self.verdicts, exports]
        self.change("asked", source=RECORDED if self._recorded and not largest.on_gpu else LIVE)

    def recorded(self, state: State[Trials]) -> Trials:
        return self._recorded

    def measure(self, state: State[Trials]) -> Work:
        largest = replace(self._given, **{name: state.asked[name] for name in self.shape})
        problems = [replace(each, weight=weight) for weight in self._weights for each in doubling_up_to(largest)]
        peer = UNQUANTIZED if largest.on_gpu else "torch_fp32"
        return measuring(lambda session: session.compare(problems, None, peer))

    def draw(self, state: State[Trials]) -> None:
        source, trials = state.asked["source"], self.trials(state)
        self.offer("source", source)
        show_if(source != RECORDED, self._shape_row)
        timed = sorted((trial for trial in trials if trial.ours and trial.speedup), key=lambda trial: trial.problem.m)
        curves = {weight: [trial for trial in timed if trial.problem.weight == weight] for weight in self._weights}
        if timed:
            first, where = timed[0].problem, provenance(timed, source)
            self.chart.figure = _figure(
                curves, f"N={first.n}, K={first.k}, x in {first.x}, against {timed[0].peer}; {where}"
            )
        else:
            none_of_ours = empty("No kernel of ours has run these weights here. On a CPU, they must be integers.")
            self.chart.figure = none_of_ours if trials and not state.progress.running else self.nothing_yet(state)
        tried = {trial.problem.weight for trial in trials if trial.ok}
        verdicts = pairs({weight: verdict(curve) for weight, curve in curves.items() if weight in tried})
        self.verdicts.value = verdicts and f"A format gains {WORTHWHILE - 1:.0%} or more:{verdicts}"
        self.draw_caption(state, left_out(trials))
