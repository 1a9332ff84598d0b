"""Where the format error lies, for two formats side by side."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis import Precision
from .charts import BLUE, FAINT, LEGEND_ABOVE, ORANGE, Figure, axes_of, axis, figure, panel_layout

if TYPE_CHECKING:
    import pandas as pd

Curve = dict[str, list[float]]

MOST_POINTS = 1024
FAINTEST_BIN = 1e-3  # of the tallest; fainter bins at the small end would only stretch the axis
ERROR = "format error, %"
PANELS = (
    ("error / RMS of the output", "share of outputs, %"),
    ("output row (token)", ERROR),
    ("output column", ERROR),
    ("value / RMS; weight dotted", "share of values, %"),
    ("K", ERROR),
    ("values in a group", ERROR),
)
OPERANDS_PANEL = 3
FORMAT_STYLES: list[dict[str, Any]] = [
    {"line": {"color": BLUE, "width": 1.5}},
    {"line": {"color": ORANGE, "width": 1.5}, "marker": {"symbol": "diamond"}},
]
OPERAND_STYLES: list[dict[str, Any]] = [{"line": {"color": FAINT, "dash": dash}} for dash in ("solid", "dot")]
NOTHING: Curve = {"x": [], "y": []}


def _bins(table: "pd.DataFrame") -> Curve:
    table = table.iloc[1:]  # the first bin holds the exact zeros
    shares = table.share.to_numpy()
    if not shares.any():
        return NOTHING
    shown = table.iloc[np.flatnonzero(shares >= FAINTEST_BIN * shares.max())[0] : np.flatnonzero(shares)[-1] + 2]
    return {"x": ((shown.low * shown.high) ** 0.5).tolist(), "y": (100 * shown.share).tolist()}


def _errors(table: "pd.DataFrame", across: str) -> Curve:
    """A long table is thinned to the worst of each stretch."""
    if len(table) > MOST_POINTS:
        table = table.loc[table.groupby(table.index * MOST_POINTS // len(table)).format_error.idxmax()]
    return {"x": table[across].tolist(), "y": (100 * table.format_error).tolist()}


def operand_curves(study: Precision) -> list[Curve]:
    table = study.magnitudes()
    return [_bins(table[table.operand == name]) for name in ("x", "weight")]


def format_curves(study: Precision, label: str) -> dict[int, Curve]:
    """By panel. This is the slow part, so it belongs in the job's thread."""
    return {
        0: _bins(study.histogram(label)),
        1: _errors(study.by_row(label), "row"),
        2: _errors(study.by_column(label), "column"),
        4: _errors(study.by_k(label), "k"),
        5: _errors(study.by_group(label), "group"),
    }


def error_views(operands: Sequence[Curve], formats: Sequence[tuple[str, dict[int, Curve]]]) -> Figure:
    data: list[dict[str, Any]] = []
    layout = {"grid": {"rows": 2, "columns": 3, "pattern": "independent", "xgap": 0.28, "ygap": 0.32}}
    for panel, (across, down) in enumerate(PANELS):
        is_histogram, styles = panel % 3 == 0, FORMAT_STYLES
        curves = [(label, each[panel]) for label, each in formats] if panel != OPERANDS_PANEL else []
        if panel == OPERANDS_PANEL:
            curves, styles = list(zip(("x", "weight"), operands, strict=True)), OPERAND_STYLES
        for index, ((name, curve), style) in enumerate(zip(curves, styles, strict=True)):
            look = style | {"line": style["line"] | {"shape": "hvh" if is_histogram else "linear"}}
            look |= {"mode": "lines+markers" if panel > OPERANDS_PANEL else "lines", "showlegend": panel == 4}
            data.append({"name": name, "legendgroup": str(index), **curve, **look, **axes_of(panel)})
        scale: dict[str, Any] = {"type": "log", "dtick": 1, "exponentformat": "power"} if is_histogram else {}
        if panel > OPERANDS_PANEL:
            scale = {"type": "log", "tickvals": [4**power for power in range(2, 10)]}
        layout |= panel_layout(panel, axis(across, **scale), axis(down, rangemode="tozero"))
    margin = {"l": 55, "r": 15, "t": 35, "b": 45}
    return figure(data, "", 440, legend=LEGEND_ABOVE, margin=margin, font={"size": 11}, **layout)
