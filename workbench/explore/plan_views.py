"""The model explorer's figures: a map of sensitivity, and the curve of quality against time."""

import math
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from ..models.outputs import KL
from ..models.plans import Plan, Unit
from .charts import BLUE, INK, RED, Figure, axis, figure

SHADES = ((0, "#ffffe5"), (0.6, "#fec46c"), (1, "#ee5037"))  # light enough for black text
STACKS = ("decoder", "encoder", "vision_model", "visual", "text_model")  # of blocks, where a model has several
BLOCK = re.compile(r"(?:^|\.)(\d+)\.")


def place_of(unit: Unit) -> tuple[int, str]:
    """Its block's number, and its name within the block."""
    found = BLOCK.search(unit.name)
    name = unit.name[found.end() :] if found else unit.name
    stack = next((each for each in STACKS if f"{each}." in unit.name[: found.end() if found else 0]), "")
    return int(found[1]) if found else 0, escape(f"{stack} {name}".strip().replace("_proj", ""))


def sensitivity_map(plan: Plan, label: str) -> Figure:
    chosen = [(unit, option) for unit, option in zip(plan._units, plan._chosen, strict=True) if not unit.obstacle]
    losses = [next(option.kl for option in unit.options if option.label == label) for unit, _ in chosen]
    blocks, names = zip(*(place_of(unit) for unit, _ in chosen), strict=True)
    ticks = {"tickvals": list(range(-9, 3)), "ticktext": [f"{10.0**power:g}" for power in range(-9, 3)]}
    cells = {
        "type": "heatmap",
        "z": [math.log10(max(kl, 1e-9)) for kl in losses],
        "text": [f"{escape(unit.name)}: {kl:.2g}" for (unit, _), kl in zip(chosen, losses, strict=True)],
        "colorscale": SHADES,
        "colorbar": {"title": {"text": KL if plan.loss == KL else "loss"}, "thickness": 14, "outlinewidth": 0, **ticks},
        "xgap": 1,
        "ygap": 1,
        "hoverinfo": "text",
    }
    bits = {"text": [str(option.formats.bits) if option.formats else "" for _, option in chosen], "mode": "text"}
    places: dict[str, Any] = {"x": blocks, "y": names}
    data = [places | cells, places | bits | {"hoverinfo": "skip", "textfont": {"color": "black"}}]
    title = f"{escape(plan.model)}: what {label} costs in each layer alone. "
    title += "Numbers are the plan's bits; a blank is left alone"
    across = axis("block", range=[min(blocks) - 0.5, max(blocks) + 0.5], fixedrange=True, tickformat="d", tick0=0)
    across |= {"dtick": 1} if len(set(blocks)) < 12 else {}
    down = {"range": [len(set(names)) - 0.5, -0.5], "type": "category", "fixedrange": True}
    return figure(data, title, 120 + 28 * len(set(names)), xaxis=across, yaxis=down, showlegend=False)


def frontier_curve(plans: Sequence[Plan], chosen: Plan, measured: Sequence[tuple[float, float]]) -> Figure:
    """`measured` are pairs of microseconds and KL."""

    def trace(name: str, points: Sequence[tuple[float, float]], **look: Any) -> dict[str, Any]:
        return {
            "name": name,
            "x": [us / 1e3 for us, _ in points],
            "y": [kl for _, kl in points],
            "mode": "markers",
        } | look

    predicted = [(each.time_us, each.predicted_kl) for each in plans]
    ring = {"color": INK, "size": 15, "symbol": "circle-open"}
    data = [
        trace("predicted", predicted, mode="lines+markers", marker={"color": BLUE}, customdata=list(range(len(plans)))),
        trace("chosen", [(chosen.time_us, chosen.predicted_kl)], marker=ring, hoverinfo="skip"),
        trace("measured", measured, marker={"color": RED, "size": 10, "symbol": "diamond"}),
    ]
    across, down = (
        axis(title, rangemode="tozero", showgrid=True)
        for title in (
            "time in linear layers, ms a pass",
            "KL from the original, nats" if chosen.loss == KL else chosen.loss,
        )
    )
    title = f"The fastest plan for each loss, at {chosen._rows}, {escape(chosen.timing)}"
    return figure(data, title, 320, xaxis=across, yaxis=down)
