"""Trials as a map over two knobs. A cell shows the best of the trials that fall in it."""

import textwrap
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, NamedTuple

from ..core import Trial
from ..core.space import knobs_text
from .charts import INK, Figure, axis, figure
from .standings import Standing

Place = tuple[str, str]
Cells = dict[Place, list[Standing]]


class Metric(NamedTuple):
    read: Callable[[Trial], float | None]
    text: str
    colorscale: str = ""  # none for a ratio to the peer
    lower_is_better: bool = False


def _resource(name: str, unit: int = 1) -> Callable[[Trial], float | None]:
    return lambda trial: getattr(trial.resources, name) / unit if trial.resources and trial.machine.arch else None


METRICS = {
    "speed over peer": Metric(lambda t: t.speedup, "{:.2f}"),
    "time, µs": Metric(lambda t: t.time_us, "{:.1f}", "Viridis", lower_is_better=True),
    "TFLOP/s": Metric(lambda t: t.tflops, "{:.3g}", "Viridis"),
    "share of roofline": Metric(lambda t: t.roofline_share, "{:.0%}", "Viridis"),
    "registers": Metric(_resource("registers"), "{:.0f}", "Blues", lower_is_better=True),
    "shared memory, KiB": Metric(_resource("shared_bytes", 1024), "{:.0f}", "Blues", lower_is_better=True),
    "spills, bytes": Metric(_resource("spill_bytes"), "{:.0f}", "YlOrRd", lower_is_better=True),
}


def metrics_of(ranked: Sequence[Standing]) -> list[str]:
    """Those that any of them has."""
    return [name for name, metric in METRICS.items() if any(metric.read(each.shown) is not None for each in ranked)]


def _colours(metric: Metric, values: Sequence[float]) -> dict[str, Any]:
    """A ratio goes from orange to blue, and is white where ours and the peer are level."""
    if metric.colorscale:
        return {"colorscale": metric.colorscale, "reversescale": metric.lower_is_better}
    low, high = 0.4, max(1.2, *values, 0)
    level = (1 - low) / (high - low)
    scale = [[0, "#e08214"], [0.6 * level, "#fdc988"], [level, "#f7f7f7"], [1, "#4b9bd8"]]
    return {"colorscale": scale, "zmin": low, "zmax": high, "textfont": {"size": 13, "color": "black"}}


def cells_of(ranked: Sequence[Standing], across: str, down: str) -> Cells:
    cells: Cells = {}
    for each in ranked:
        if across in (config := each.shown.config) and down in config:
            cells.setdefault((str(config[across]), str(config[down])), []).append(each)
    return cells


def _hover(trial: Trial) -> str:
    knobs = knobs_text(trial.config)
    lines = [trial.kernel, *textwrap.wrap(knobs, 56), *textwrap.wrap(trial.limit[:300], 56)]
    return "<br>".join(escape(line, quote=False) for line in lines)


def _label(trial: Trial, metric: Metric, value: float) -> str:
    text = metric.text.format(value) + ("?" if trial.noisy else "")
    return f"<b>{text}</b>" if trial.method == "final" else text


def heatmap(
    cells: Cells, knobs: Place, metric_name: str, title: str, outlines: dict[Place, str], to_come: Sequence[Place]
) -> Figure:
    """`outlines` gives some cells' dash. Room is kept for those `to_come`, so that the map holds still as it fills."""
    metric, leaders = METRICS[metric_name], {place: ranked[0].shown for place, ranked in cells.items()}
    xs, ys = (sorted({place[side] for place in (*cells, *to_come)}, key=int) for side in (0, 1))
    values = {place: metric.read(trial) for place, trial in leaders.items() if trial.ok}
    ran = {place: (z, _label(leaders[place], metric, z)) for place, z in values.items() if z is not None}
    failed = {place: (1.0, "✕") for place, trial in leaders.items() if not trial.ok}

    def trace(name: str, shown: dict[Place, tuple[float, str]], **look: Any) -> dict[str, Any]:
        grid = {
            "z": [[shown.get((x, y), (None,))[0] for x in xs] for y in ys],
            "text": [[shown.get((x, y), (None, ""))[1] for x in xs] for y in ys],
            "hovertext": [[_hover(cells[x, y][0].measured) if (x, y) in shown else "" for x in xs] for y in ys],
        }
        cell = {"xgap": 2, "ygap": 2, "hoverongaps": False, "hoverinfo": "text", "texttemplate": "%{text}"}
        return {"type": "heatmap", "name": name, "x": xs, "y": ys, "textfont": {"size": 13}, **grid, **cell, **look}

    bar = {"thickness": 12, "outlinewidth": 0, "title": {"side": "right", "text": metric_name}}
    data = [trace("ran", ran, colorbar=bar, **_colours(metric, [z for z, _ in ran.values()]))] * bool(ran)
    data += [trace("failed", failed, colorscale=[[0, "#bbb"], [1, "#bbb"]], showscale=False)] * bool(failed)
    centres = {(xs.index(x), ys.index(y)): dash for (x, y), dash in outlines.items()}
    shapes = [
        {"type": "rect", "x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
        | {"line": {"color": INK, "width": 3, "dash": dash}}
        for (x, y), dash in centres.items()
    ]
    across, down = (
        axis(escape(knob), type="category", categoryorder="array", categoryarray=ticks, fixedrange=True)
        | {"range": [-0.5, len(ticks) - 0.5]}
        for knob, ticks in zip(knobs, (xs, ys), strict=True)
    )
    return figure(data, title, 400, xaxis=across, yaxis=down, shapes=shapes)
