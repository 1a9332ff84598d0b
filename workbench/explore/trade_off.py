"""Each format's error against its time."""

import math
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

Row = dict[str, Any]
Box = tuple[float, float, float, float]  # left, right, bottom and top, in pixels

WIDTH, HEIGHT = 860, 280  # of the area within the axes
LETTER, LINE, DOT = 6.5, 14, 6
SMALLEST_ERROR = 1e-9  # a logarithmic axis has no place for 0
LOG_AXIS = {"type": "log", "showgrid": True, "gridcolor": "#eee"}


def empty_figure() -> go.Figure:
    hover = {"mode": "markers", "hoverinfo": "text"}
    front = {"symbol": "circle-open", "size": 19, "color": "#009e73", "line": {"width": 2}}
    return go.Figure(
        [
            go.Scatter(name="native", marker={"color": "#0072b2", "size": 10}, **hover),
            go.Scatter(
                name="emulated in fp32: the time is the emulation's",
                marker={"color": "#d55e00", "size": 9, "symbol": "diamond-open", "line": {"width": 2}},
                **hover,
            ),
            go.Scatter(
                name="best trade-offs",
                mode="lines+markers",
                marker=front,
                line={"shape": "hv", "dash": "dot", "width": 1.5, "color": "#009e73"},
                hoverinfo="skip",
            ),
        ],
        {
            "template": "simple_white",
            "height": HEIGHT + 115,
            "margin": {"l": 70, "r": 10, "t": 65, "b": 50},
            "title": {"text": "Press Run", "font": {"size": 14}, "x": 0.01, "y": 0.97},
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "xaxis": {"dtick": "D2", "minorloglabels": "complete", "tickformat": ",~r", **LOG_AXIS},
            "yaxis": {"title": "relative error, format and kernel, %", "dtick": 1, **LOG_AXIS},
        },
    )


def _span(logs: Sequence[float], margin: float) -> tuple[float, float]:
    low, high = min(logs, default=0), max(logs, default=1)
    room = margin * max(high - low, 1)
    return low - room, high + room


def _clashes(box: Box, taken: list[Box]) -> int:
    outside = box[0] < 0 or box[1] > WIDTH or box[2] < 0 or box[3] > HEIGHT
    return 2 * outside + sum(box[0] < b[1] and b[0] < box[1] and box[2] < b[3] and b[2] < box[3] for b in taken)


def label_offsets(dots: list[tuple[float, float]], texts: list[str]) -> list[tuple[float, float]]:
    """From each dot to its label's centre: the nearest place that covers no dot and no earlier label."""
    taken: list[Box] = [(x - DOT, x + DOT, y - DOT, y + DOT) for x, y in dots]
    offsets: list[tuple[float, float]] = []
    for (x, y), text in zip(dots, texts, strict=True):
        half = LETTER * len(text) / 2
        beside = half + 2 * DOT
        places = [(across, lines * (LINE + 2)) for lines in (0, 1, -1, 2, -2, 3, -3) for across in (beside, -beside, 0)]
        boxes = {(dx, dy): (x + dx - half, x + dx + half, y + dy - LINE / 2, y + dy + LINE / 2) for dx, dy in places}
        offset, box = min(boxes.items(), key=lambda entry: _clashes(entry[1], taken))
        taken.append(box)
        offsets.append(offset)
    return offsets


def _point(row: Row) -> tuple[float, float]:
    return row["time_us"], 100 * max(row["total_error"], SMALLEST_ERROR)


def _hover(row: Row) -> str:
    return (
        f"{row['x_format']} × {row['weight_format']}<br>{row['time_us']:,.1f} µs by {row['kernel']} ({row['timing']})"
        f"<br>format error {row['format_error']:.2g}, kernel error {row['kernel_error']:.2g}"
    )


def fill(figure: go.Figure, rows: list[Row], title: str, on_gpu: bool) -> None:
    """A format whose output overflowed has no place here; the table shows it."""
    rows = sorted((row for row in rows if row["timing"] and math.isfinite(row["total_error"])), key=_point)
    logs = [(math.log10(x), math.log10(y)) for x, y in map(_point, rows)]
    (left, right), (low, high) = _span([x for x, _ in logs], 0.15), _span([y for _, y in logs], 0.12)
    dots = [(WIDTH * (x - left) / (right - left), HEIGHT * (y - low) / (high - low)) for x, y in logs]
    texts = [row["format"] + " (emulated)" * row["emulated"] for row in rows]
    groups = [
        [r for r in rows if r[key] == on] for key, on in (("emulated", False), ("emulated", True), ("pareto", True))
    ]
    with figure.batch_update():
        for trace, shown in zip(figure.data, groups, strict=True):
            trace.update(
                x=[_point(row)[0] for row in shown],
                y=[_point(row)[1] for row in shown],
                customdata=[row["format"] for row in shown],
                hovertext=[_hover(row) for row in shown],
            )
        figure.data[0].name = "native" if on_gpu else "on this CPU: no guide to a GPU's time"
        figure.layout.title.text = title
        where = "time" if on_gpu else "CPU time"
        figure.layout.xaxis.update(range=[left, right], title_text=f"{where} of one call, with x's quantization, µs")
        figure.layout.yaxis.range = [low, high]
    figure.layout.annotations = [
        {"x": x, "y": y, "ax": dx, "ay": -dy, "text": text, "font": {"size": 12}, "borderpad": 0}
        | {"arrowhead": 0, "arrowwidth": 1, "arrowcolor": "#999", "standoff": DOT}
        for (x, y), (dx, dy), text in zip(logs, label_offsets(dots, texts), texts, strict=True)
    ]
