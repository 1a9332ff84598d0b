"""Time and throughput against M, and the roofline."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from ..core import Trial
from ..ops import OPS
from .charts import BLUE, FAINT, LEGEND_ABOVE, ORANGE, Figure, axes_of, axis, figure, panel_layout

Time = Callable[[Trial], float | None]

PANELS = (("M", "time, µs"), ("M", "TFLOP/s"), ("FLOP per byte", "TFLOP/s"), ("M", "speed over peer"))
ROOFLINE_PANEL, RATIO_PANEL = 2, 3
PEER_SYMBOLS = ("diamond", "square-open", "triangle-up", "x")


def _trace(panel: int, name: str, trials: Sequence[Trial], read: Time, **look: Any) -> dict[str, Any]:
    xs, ys, notes = [], [], []
    for trial in trials:
        if time_us := read(trial):
            tflops, problem = trial.flops / time_us / 1e6, trial.problem
            xs.append(trial.flops / OPS[problem.op].traffic(problem) if panel == ROOFLINE_PANEL else problem.m)
            ys.append((time_us, tflops, tflops, trial.peer_us and trial.peer_us / time_us)[panel])
            who = f"{trial.kernel}, against {trial.peer}" if name == "ours" else name
            notes.append(escape(f"M = {problem.m}, {who}"))
    shared = {"name": escape(name), "legendgroup": name, "showlegend": panel == 0, "hoverinfo": "y+text"}
    return {"x": xs, "y": ys, "hovertext": notes} | shared | axes_of(panel) | look


def _traces(panel: int, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """The fastest peer can change along a curve, so each has its own marks on the one line."""
    ours, peers = [each for each in trials if each.ours], dict.fromkeys(each.peer for each in trials if each.peer)
    line = {"mode": "lines", "line": {"color": ORANGE}, "showlegend": False, "hoverinfo": "skip"}
    found = [
        _trace(panel, "ours", ours, lambda trial: trial.time_us, mode="lines+markers", line={"color": BLUE}),
        _trace(panel, "fastest peer", trials, lambda trial: trial.peer_us, **line),
    ]
    for place, peer in enumerate(peers):
        marker = {"color": ORANGE, "size": 8, "symbol": PEER_SYMBOLS[place % len(PEER_SYMBOLS)]}
        its = [each for each in trials if each.peer == peer]
        found.append(_trace(panel, peer, its, lambda trial: trial.peer_us, mode="markers", marker=marker))
    if panel != RATIO_PANEL:
        dotted = {"color": FAINT, "dash": "dot"}
        found.append(_trace(panel, "roofline", trials, lambda trial: trial.floor_us, mode="lines", line=dotted))
    return [each for each in found if each["x"]]


def curves(trials: Sequence[Trial], title: str) -> Figure:
    trials = sorted(trials, key=lambda trial: trial.problem.m)
    rows = [trial.problem.m for trial in trials]
    by_m = {"tickvals": [m for m in rows if len(rows) < 8 or m.bit_length() % 2]}
    scales: list[dict[str, Any]] = [
        {"type": "log", "dtick": "D2", "minorloglabels": "complete"},
        {},
        {"type": "log", "dtick": 1},
        {},
    ]
    layout = {"grid": {"rows": 2, "columns": 2, "pattern": "independent", "xgap": 0.2, "ygap": 0.28}}
    for panel, ((across, down), scale) in enumerate(zip(PANELS, scales, strict=True)):
        ticks: dict[str, Any] = by_m if across == "M" else {"dtick": 1}
        layout |= panel_layout(panel, axis(across, type="log", **ticks), axis(down, showgrid=True, **scale))
    data = [trace for panel in range(len(PANELS)) for trace in _traces(panel, trials)]
    return figure(data, title, 540, legend=LEGEND_ABOVE, margin={"l": 60, "r": 10, "t": 70, "b": 45}, **layout)
