"""Trials as a map over two knobs. A cell shows the best of the trials that fall in it."""

import textwrap
from collections.abc import Callable
from html import escape
from typing import Any, NamedTuple

import plotly.graph_objects as go

from ..core import Trial

Cells = dict[tuple[str, str], list[Trial]]


class Metric(NamedTuple):
    read: Callable[[Trial], float | None]
    text: str
    colors: dict[str, Any]


def _resource(name: str, unit: int = 1) -> Callable[[Trial], float | None]:
    return lambda trial: getattr(trial.resources, name) / unit if trial.resources else None


def _against_peer(best: float) -> dict[str, Any]:
    """Orange to blue, and white where ours and the peer are level."""
    low, high = 0.4, max(1.2, best)
    level = (1 - low) / (high - low)
    scale = [[0, "#b35806"], [0.6 * level, "#fdb863"], [level, "#f7f7f7"], [1, "#2166ac"]]
    return {"colorscale": scale, "zmin": low, "zmax": high, "zauto": False}


FREE_RANGE = {"zmin": None, "zmax": None, "zauto": True}
TIMED = {
    "speed over peer": Metric(lambda t: t.speedup, "{:.2f}", {}),
    "time, µs": Metric(lambda t: t.time_us, "{:.1f}", {"colorscale": "Viridis_r", **FREE_RANGE}),
    "TFLOP/s": Metric(lambda t: t.tflops, "{:.3g}", {"colorscale": "Viridis", **FREE_RANGE}),
    "share of roofline": Metric(lambda t: t.roofline_share, "{:.0%}", {"colorscale": "Viridis", **FREE_RANGE}),
}
METRICS = TIMED | {
    "registers": Metric(_resource("registers"), "{:.0f}", {"colorscale": "Blues", **FREE_RANGE}),
    "shared memory, KiB": Metric(_resource("shared_bytes", 1024), "{:.0f}", {"colorscale": "Blues", **FREE_RANGE}),
    "spills, bytes": Metric(_resource("spill_bytes"), "{:.0f}", {"colorscale": "Oranges", **FREE_RANGE}),
}


def empty_figure() -> go.Figure:
    cell = {"xgap": 2, "ygap": 2, "hoverongaps": False, "hoverinfo": "text", "texttemplate": "%{text}"}
    axis = {"type": "category", "categoryorder": "array", "showgrid": False, "fixedrange": True}
    return go.Figure(
        [
            go.Heatmap(name="ran", colorbar={"thickness": 12, "title": {"side": "right"}}, **cell),
            go.Heatmap(name="failed", colorscale=[[0, "#bbb"], [1, "#bbb"]], showscale=False, **cell),
        ],
        {
            "template": "simple_white",
            "height": 400,
            "margin": {"l": 60, "r": 10, "t": 44, "b": 45},
            "title": {"text": "Press Run", "font": {"size": 14}, "x": 0.01},
            "xaxis": axis,
            "yaxis": axis,
        },
    )


def cells_of(ranked: list[Trial], across: str, down: str) -> Cells:
    cells: Cells = {}
    for trial in ranked:
        if across in trial.config and down in trial.config:
            cells.setdefault((str(trial.config[across]), str(trial.config[down])), []).append(trial)
    return cells


def _hover(trial: Trial) -> str:
    knobs = " ".join(f"{knob}={value}" for knob, value in trial.config.items())
    lines = [trial.kernel, *textwrap.wrap(knobs, 56), *textwrap.wrap(trial.limit[:300], 56)]
    return "<br>".join(escape(line, quote=False) for line in lines)


def fill(figure: go.Figure, cells: Cells, across: str, down: str, metric_name: str, title: str) -> None:
    """The first cell, which holds the best trial, is outlined."""
    metric = METRICS[metric_name]
    xs, ys = (sorted({place[axis] for place in cells}, key=int) for axis in (0, 1))
    values = {place: metric.read(trials[0]) for place, trials in cells.items() if trials[0].ok}
    ran = {place: (value, metric.text.format(value)) for place, value in values.items() if value is not None}
    failed = {place: (1.0, "✕") for place, trials in cells.items() if not trials[0].ok}
    with figure.batch_update():
        for trace, shown in zip(figure.data, (ran, failed), strict=True):
            trace.update(
                x=xs,
                y=ys,
                z=[[shown.get((x, y), (None,))[0] for x in xs] for y in ys],
                text=[[shown.get((x, y), (None, ""))[1] for x in xs] for y in ys],
                hovertext=[[_hover(cells[x, y][0]) if (x, y) in shown else "" for x in xs] for y in ys],
                visible=bool(shown),
            )
        colors = metric.colors or _against_peer(max((value for value, _ in ran.values()), default=0))
        figure.data[0].update(colorbar_title_text=metric_name, **colors)
        figure.layout.title.text = title
        figure.layout.xaxis.update(title_text=across, categoryarray=xs)
        figure.layout.yaxis.update(title_text=down, categoryarray=ys)
    best = [(xs.index(x), ys.index(y)) for (x, y), trials in list(cells.items())[:1] if trials[0].time_us]
    outline = {"type": "rect", "line": {"color": "black", "width": 2}, "fillcolor": "rgba(0,0,0,0)", "opacity": 1}
    figure.layout.shapes = [{"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5, **outline} for x, y in best]
