"""Each format's error against its time."""

import math
from collections.abc import Sequence
from typing import Any

from .charts import BLUE, FAINT, GREEN, LEGEND_ABOVE, RED, Figure, axis, empty, figure

Row = dict[str, Any]
Box = tuple[float, float, float, float]  # left, right, bottom and top, in pixels

WIDTH, HEIGHT = 760, 280  # of the area within the axes, in a window of 1280 pixels
LETTER, LINE, DOT = 6.5, 14, 6
SMALLEST_ERROR = 1e-9  # a logarithmic axis has no place for 0
FRONT = {
    "mode": "lines+markers",
    "marker": {"symbol": "circle-open", "size": 19, "color": GREEN, "line": {"width": 2}},
    "line": {"shape": "hv", "dash": "dot", "width": 1.5, "color": GREEN},
    "hoverinfo": "skip",
}


def _span(logs: Sequence[float], margin: float) -> tuple[float, float]:
    low, high = min(logs, default=0), max(logs, default=1)
    room = margin * max(high - low, 1)
    return low - room, high + room


def _log_axis(title: str, low: float, high: float, ticks: str | int) -> dict[str, Any]:
    """Within two decades, those ticks would be too few, and one at each digit too many. Within one, plotly chooses."""
    step = ticks if high - low > 2 else "D2" if high - low >= 1 else None
    shown = {"minorloglabels": "complete", "tickformat": ",~r", "dtick": step}
    return axis(title, type="log", range=[low, high], showgrid=True, **shown)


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


def _trace(name: str, rows: Sequence[Row], **look: Any) -> dict[str, Any]:
    return {
        "name": name,
        "x": [_point(row)[0] for row in rows],
        "y": [_point(row)[1] for row in rows],
        "customdata": [row["format"] for row in rows],
        "hovertext": [_hover(row) for row in rows],
        "mode": "markers",
        "hoverinfo": "text",
    } | look


def trade_off(rows: Sequence[Row], title: str, on_gpu: bool) -> Figure:
    """A format whose output overflowed has no place here; the table shows it."""
    if not (rows := sorted((row for row in rows if math.isfinite(row["total_error"])), key=_point)):
        return empty("In every format, the output overflowed. Choose fp32 as Output, or wider Formats.")
    logs = [(math.log10(x), math.log10(y)) for x, y in map(_point, rows)]
    (left, right), (low, high) = _span([x for x, _ in logs], 0.15), _span([y for _, y in logs], 0.12)
    dots = [(WIDTH * (x - left) / (right - left), HEIGHT * (y - low) / (high - low)) for x, y in logs]
    texts = [row["format"] + " (emulated)" * row["emulated"] + " (simulated)" * row["simulated"] for row in rows]
    labels = [
        {"x": x, "y": y, "ax": dx, "ay": -dy, "text": text, "font": {"size": 12}, "borderpad": 0}
        | {"arrowhead": 0, "arrowwidth": 1, "arrowcolor": FAINT, "standoff": DOT}
        for (x, y), (dx, dy), text in zip(logs, label_offsets(dots, texts), texts, strict=True)
    ]
    native = "native" if on_gpu else "on this CPU: no guide to a GPU's"
    hollow = {"color": RED, "size": 9, "symbol": "diamond-open", "line": {"width": 2}}
    data = [
        _trace(native, [row for row in rows if not row["emulated"]], marker={"color": BLUE, "size": 10}),
        _trace("emulated in fp32, and timed so", [row for row in rows if row["emulated"]], marker=hollow),
        _trace("best trade-offs", [row for row in rows if row["pareto"]], **FRONT),
    ]
    time = f"{'time' if on_gpu else 'CPU time'} of one call, with x's quantization, µs"
    across, down = _log_axis(time, left, right, "D2"), _log_axis("relative error, format and kernel, %", low, high, 1)
    layout = {"legend": LEGEND_ABOVE, "margin": {"l": 70, "r": 10, "t": 65, "b": 50}, "annotations": labels}
    return figure(data, title, HEIGHT + 115, xaxis=across, yaxis=down, **layout)
