"""Time and throughput against M, and the roofline."""

from collections.abc import Callable
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..core import Trial
from ..ops import OPS

LINES: dict[str, dict[str, Any]] = {
    "ours": {"mode": "lines+markers", "line": {"color": "#0072b2"}},
    "peer": {"mode": "lines+markers", "line": {"color": "#e69f00"}, "marker": {"symbol": "diamond"}},
    "roofline": {"mode": "lines", "line": {"color": "#555", "dash": "dot"}},
}
TIMES: dict[str, Callable[[Trial], float | None]] = {
    "ours": lambda trial: trial.time_us if trial.ours else None,
    "peer": lambda trial: trial.peer_us,
    "roofline": lambda trial: trial.floor_us or None,
}
PANELS = (("M", "time, µs"), ("M", "TFLOP/s"), ("FLOP per byte", "TFLOP/s"), ("M", "speed over peer"))


def empty_figure() -> go.Figure:
    figure = make_subplots(2, 2, horizontal_spacing=0.1, vertical_spacing=0.16)
    for panel, (across, down) in enumerate(PANELS):
        place = {"row": panel // 2 + 1, "col": panel % 2 + 1}
        for name, style in LINES.items():
            figure.add_scatter(name=name, legendgroup=name, showlegend=panel == 0, **style, **place)
        figure.update_xaxes(title_text=across, type="log", dtick=None if across == "M" else 1, **place)
        figure.update_yaxes(title_text=down, type="log" if panel in (0, 2) else "linear", showgrid=True, **place)
    figure.update_yaxes(dtick=1, row=2, col=1)
    figure.update_yaxes(dtick="D2", minorloglabels="complete", row=1, col=1)
    return figure.update_layout(
        template="simple_white",
        height=540,
        margin={"l": 60, "r": 10, "t": 70, "b": 45},
        title={"text": "Press Run", "font": {"size": 14}, "x": 0.01, "y": 0.98},
        legend={"orientation": "h", "x": 0, "y": 1.09},
    )


def _point(panel: int, trial: Trial, time_us: float) -> tuple[float, float | None]:
    tflops = trial.flops / time_us / 1e6
    if panel == 2:
        return trial.flops / OPS[trial.problem.op].traffic(trial.problem), tflops
    return trial.problem.m, {0: time_us, 1: tflops}.get(panel, trial.peer_us and trial.peer_us / time_us)


def fill(figure: go.Figure, trials: list[Trial], title: str) -> None:
    trials = sorted((trial for trial in trials if trial.ok), key=lambda trial: trial.problem.m)
    traces = iter(figure.data)
    with figure.batch_update():
        for panel in range(len(PANELS)):
            for name, read in TIMES.items():
                shown = [] if (panel, name) == (3, "roofline") else [trial for trial in trials if read(trial)]
                points = [_point(panel, trial, read(trial) or 0) for trial in shown]
                next(traces).update(
                    x=[x for x, _ in points],
                    y=[y for _, y in points],
                    name=trials[0].peer if name == "peer" and trials else name,
                    hovertext=[f"M = {t.problem.m}" + f", {t.kernel}" * (name == "ours") for t in shown],
                )
        rows = [trial.problem.m for trial in trials]
        for axis in figure.select_xaxes(lambda axis: axis.title.text == "M"):
            axis.tickvals = [m for m in rows if len(rows) < 8 or m.bit_length() % 2]
        figure.layout.title.text = title
