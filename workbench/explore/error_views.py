"""Where the format error lies, for two formats side by side."""

from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..analysis import Precision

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
    ("value / RMS: x solid, weight dotted", "share of values, %"),
    ("K", ERROR),
    ("values in a group", ERROR),
)
OPERANDS_PANEL = 3
FORMAT_STYLES: list[dict[str, Any]] = [
    {"line": {"color": "#0072b2", "width": 1.5}},
    {"line": {"color": "#e69f00", "width": 1.5}, "marker": {"symbol": "diamond"}},
]
OPERAND_STYLES: list[dict[str, Any]] = [{"line": {"color": "#555", "dash": dash}} for dash in ("solid", "dot")]
NOTHING: Curve = {"x": [], "y": []}


def empty_figure() -> go.Figure:
    figure = make_subplots(2, 3, horizontal_spacing=0.08, vertical_spacing=0.18)
    for panel, (across, down) in enumerate(PANELS):
        place = {"row": panel // 3 + 1, "col": panel % 3 + 1}
        mode = "lines+markers" if panel > OPERANDS_PANEL else "lines"
        for index, style in enumerate(OPERAND_STYLES if panel == OPERANDS_PANEL else FORMAT_STYLES):
            figure.add_scatter(mode=mode, legendgroup=str(index), showlegend=panel == 4, **style, **place)
        if panel % 3 == 0:
            figure.update_traces(line_shape="hvh", **place)
            figure.update_xaxes(type="log", dtick=1, exponentformat="power", **place)
        elif panel > OPERANDS_PANEL:
            figure.update_xaxes(type="log", tickvals=[4**power for power in range(2, 10)], **place)
        figure.update_xaxes(title={"text": across, "font": {"size": 12}, "standoff": 6}, **place)
        figure.update_yaxes(title={"text": down, "font": {"size": 12}, "standoff": 4}, rangemode="tozero", **place)
    return figure.update_layout(
        template="simple_white",
        height=440,
        margin={"l": 55, "r": 15, "t": 35, "b": 45},
        legend={"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
    )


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


def fill(figure: go.Figure, operands: list[Curve], formats: list[tuple[str, dict[int, Curve]]]) -> None:
    with figure.batch_update():
        for place, trace in enumerate(figure.data):
            panel, index = divmod(place, 2)
            if panel == OPERANDS_PANEL:
                trace.update(name=("x", "weight")[index], **(operands[index] if operands else NOTHING))
            else:
                label, curves = formats[index]
                trace.update(name=label, **curves.get(panel, NOTHING))
