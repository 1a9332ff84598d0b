"""Draws a timeline as plain SVG, which needs no widget."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from ..measure.tracing import FIRST_PHASE, Track

if TYPE_CHECKING:
    import pandas as pd

IDLE, BEFORE_WORK = "idle", (FIRST_PHASE, "waiting for the last kernel")
WIDTH, MARGIN, MOST_HEIGHT, ROLE_HEIGHT = 800, 90, 280, 18
# Work is cool, and waiting warm.
COLOURS = {"multiplying": "#1a85c8", "softmax": "#56b4e9", "epilogue": "#009e73", "loading": "#cc79a7"}
COLOURS |= {"waiting for loads": "#d55e00", "waiting for a free stage": "#f0e442", "waiting for other warps": "#e69f00"}
COLOURS |= {FIRST_PHASE: "#777777", "waiting for the last kernel": "#aaaaaa", IDLE: "#dddddd"}
SPARE_COLOURS = "#1a85c8", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#f0e442"


def lanes_of(tracks: Iterable[Track]) -> dict[tuple[tuple[str, int, str], int], list[Track]]:
    """By launch, SM and role, and then by lane: a lane's tracks follow each other."""
    lanes: dict[tuple[tuple[str, int, str], int], list[Track]] = {}
    for track in sorted(tracks, key=lambda each: each.edges_ns[0]):
        place, lane = (track.launch, track.sm, track.role), 0
        while (place, lane) in lanes and lanes[place, lane][-1].edges_ns[-1] > track.edges_ns[0]:
            lane += 1
        lanes.setdefault((place, lane), []).append(track)
    return lanes


def window_of(spans: "pd.DataFrame") -> tuple[float, float]:
    """The µs to draw. A few blocks start on SMs that the last kernel left free, and wait there for all of its time."""
    first_work = spans.start_us[~spans.phase.isin(BEFORE_WORK)].min()
    return float(min(first_work, spans.groupby("sm").start_us.min().quantile(0.1))), float(spans.end_us.max())


def _panel(
    title: str, rows: Sequence[tuple[str, "pd.DataFrame"]], window: tuple[float, float], colours: dict[str, str]
) -> str:
    """Each pixel shows the phase at its middle, so that phases too short to draw still get their share."""
    height = min(ROLE_HEIGHT, max(1, MOST_HEIGHT // len(rows)))
    first_us, length_us = window[0], window[1] - window[0]
    times, phases = first_us + (np.arange(WIDTH) + 0.5) * length_us / WIDTH, [*colours]
    paths, labels = {phase: list[str]() for phase in phases}, []
    for row, (label, spans) in enumerate(rows):
        y, spans = (row + 0.5) * height, spans.sort_values("start_us")
        latest = np.searchsorted(spans.start_us, times, side="right") - 1
        inside = (latest >= 0) & (times < spans.end_us.to_numpy()[latest])
        shown = np.where(inside, spans.phase.map(phases.index).to_numpy()[latest], -1)
        starts = np.flatnonzero(np.diff(shown, prepend=-2))
        for start, length in zip(starts, np.diff(starts, append=WIDTH), strict=True):
            if shown[start] >= 0:
                paths[phases[shown[start]]].append(f"M{start} {y:g}h{length}")
        if row % -(-ROLE_HEIGHT // height) == 0:
            labels.append(f'<text x="-6" y="{y + 4}" text-anchor="end">{escape(label)}</text>')
    bottom, rough = height * len(rows), length_us / 8
    step = next(each for each in np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(rough)) if each >= rough)
    for us in np.arange(0, length_us, step):
        labels.append(f'<text x="{us / length_us * WIDTH:.0f}" y="{bottom + 16}" text-anchor="middle">{us:g} µs</text>')
    stroke = f'stroke-width="{height - 2 * (height > 8)}" shape-rendering="crispEdges"'
    drawn = [f'<path stroke="{colours[phase]}" {stroke} d="{"".join(d)}"/>' for phase, d in paths.items() if d]
    box = f"{-MARGIN} -8 {WIDTH + MARGIN + 24} {bottom + 32}"
    look = f'fill="currentColor" font-size="12" style="width: 100%; max-width: {WIDTH + MARGIN + 24}px"'
    return f'<div>{escape(title)}</div><svg viewBox="{box}" {look}>{"".join(drawn + labels)}</svg>'


def _legend(shares: "pd.DataFrame", colours: dict[str, str]) -> str:
    cell = '<td style="text-align: right; padding: 0 10px">{}</td>'.format
    lines = [cell("") + "".join(cell(f"<b>{escape(role)}</b>") for role in shares.index)]
    for phase in (each for each in colours if shares.get(each) is not None and shares[each].any()):
        named = f'<span style="color: {colours[phase]}">■</span> {escape(phase)}'
        values = "".join(cell(f"{share:.0%}" if share else "") for share in shares[phase])
        lines.append(f'<td style="text-align: left">{named}</td>{values}')
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def picture(heading: str, spans: "pd.DataFrame", shares: "pd.DataFrame") -> str:
    """For each launch: its first role on every SM, every role of the SM that ends last, and the shares."""
    present, window = [*spans.phase.unique()], window_of(spans)
    colours = {phase: colour for phase, colour in COLOURS.items() if phase in present}
    spare = cycle([each for each in SPARE_COLOURS if each not in colours.values()] or SPARE_COLOURS)
    colours |= {phase: next(spare) for phase in present if phase not in colours}
    parts = [f"<b>{escape(heading)}</b>"]
    for launch, own in spans.groupby("launch", sort=False):
        role, busy = min(own.role), own[own.phase != IDLE]
        last = int(busy.sm.iloc[busy.end_us.argmax()])
        by_sm = [(f"SM {each.sm.iloc[0]}", each) for _, each in own[own.role == role].groupby(["sm", "lane"])]
        by_role = [(each.role.iloc[0], each) for _, each in own[own.sm == last].groupby(["lane", "role"])]
        parts.append(_panel(f"{launch}: {role}, on every SM", by_sm, window, colours))
        parts.append(_panel(f"Every role on SM {last}, which ends last", by_role, window, colours))
        parts.append(_legend(shares.loc[[launch]].droplevel("launch").sort_index(), colours))
    return f'<div class="wb-timeline" style="line-height: 1.5">{"".join(parts)}</div>'
