"""The model explorer's figure: a map of sensitivity, and the curve of quality against time."""

import math
import re
from collections.abc import Sequence
from html import escape

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..models.plans import Plan, Unit

MAP, MARKS, CURVE, CHOSEN, MEASURED = range(5)
SHADES = ((0, "#ffffe5"), (0.6, "#fec46c"), (1, "#ee5037"))  # light enough for black text
BLOCK = re.compile(r"(?:^|\.)(\d+)\.")


def place_of(unit: Unit) -> tuple[int, str]:
    """Its block's number, and its name within the block."""
    found = BLOCK.search(unit.name)
    name = unit.name[found.end() :] if found else unit.name
    return int(found[1]) if found else 0, escape(name.replace("_proj", ""))


def empty_figure() -> go.Figure:
    figure = make_subplots(2, 1, row_heights=[0.4, 0.6], vertical_spacing=0.2, subplot_titles=["Press Run", " "])
    ticks = {"tickvals": list(range(-9, 3)), "ticktext": [f"{10.0**power:g}" for power in range(-9, 3)]}
    bar = {"title": "KL", "len": 0.38, "y": 1, "yanchor": "top", "thickness": 14, **ticks}
    figure.add_heatmap(colorscale=SHADES, colorbar=bar, xgap=1, ygap=1, hoverinfo="text", row=1, col=1)
    figure.add_scatter(mode="text", hoverinfo="skip", showlegend=False, textfont={"color": "black"}, row=1, col=1)
    looks = {
        "predicted": {"mode": "lines+markers", "marker": {"color": "#0072b2", "size": 6}},
        "chosen": {"mode": "markers", "marker": {"color": "#000", "size": 15, "symbol": "circle-open"}},
        "measured": {"mode": "markers", "marker": {"color": "#d55e00", "size": 10, "symbol": "diamond"}},
    }
    for name, look in looks.items():
        figure.add_scatter(name=name, **look, row=2, col=1)
    figure.update_annotations(font_size=13, x=0, xanchor="left")
    return figure.update_layout(
        template="simple_white",
        height=560,
        margin={"l": 60, "r": 10, "t": 30, "b": 45},
        legend={"y": 0.45, "yanchor": "top"},
        xaxis={"title": "block"},
        yaxis={"autorange": "reversed", "type": "category"},
        xaxis2={"title": "time in linear layers, ms a pass", "rangemode": "tozero", "showgrid": True},
        yaxis2={"title": "KL from the original, nats", "rangemode": "tozero", "showgrid": True},
    )


def draw_map(figure: go.FigureWidget, units: Sequence[Unit], label: str) -> None:
    losses = [next(option.kl for option in unit.options if option.label == label) for unit in units]
    blocks, names = zip(*map(place_of, units), strict=True)
    figure.data[MAP].update(
        x=blocks,
        y=names,
        z=[math.log10(max(kl, 1e-9)) for kl in losses],
        text=[f"{escape(unit.name)}: {kl:.2g}" for unit, kl in zip(units, losses, strict=True)],
    )
    figure.layout.annotations[
        0
    ].text = f"What {label} costs in each layer alone. Numbers are the plan's bits; a blank is left alone"


def draw_curve(figure: go.FigureWidget, plans: Sequence[Plan], measured: Sequence[tuple[float, float]]) -> None:
    """`measured` are pairs of microseconds and KL."""
    figure.data[CURVE].update(x=[each.time_us / 1e3 for each in plans], y=[each.predicted_kl for each in plans])
    figure.data[MEASURED].update(x=[us / 1e3 for us, _ in measured], y=[kl for _, kl in measured])
    figure.layout.annotations[1].text = f"The fastest plan for each loss, at M = {plans[0].m}, {plans[0].timing}"


def draw_choice(figure: go.FigureWidget, plan: Plan) -> None:
    pairs = [(unit, option) for unit, option in zip(plan._units, plan._chosen, strict=True) if not unit.obstacle]
    blocks, names = zip(*(place_of(unit) for unit, _ in pairs), strict=True)
    figure.data[MARKS].update(x=blocks, y=names, text=[str(o.formats.bits) if o.formats else "" for _, o in pairs])
    figure.data[CHOSEN].update(x=[plan.time_us / 1e3], y=[plan.predicted_kl])
