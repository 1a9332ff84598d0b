"""How fast a model decodes, and a chart of where a token's time goes. For reports, plans and the model explorer."""

import time
from collections.abc import Mapping
from html import escape
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .decoder import Decoder, decoder

if TYPE_CHECKING:
    import pandas as pd

CONTEXT = 128  # tokens, before those that are timed
COLOURS = ("#999999", "#0072b2")
BAR_PIXELS = 320


class Pace(NamedTuple):
    tokens_s: float  # of all sequences together
    profile: "pd.DataFrame"


def usual_prompts(model: Any, batch: int) -> torch.Tensor:
    return torch.arange(batch * CONTEXT, device="cpu").view(batch, CONTEXT) % model.config.vocab_size


class _Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _tokens_s(made: Decoder, prompts: torch.Tensor, new_tokens: int) -> float:
    made.generate(prompts, new_tokens, eos_token_id=None, streamer=(clock := _Clock()))
    return len(prompts) * (new_tokens - 1) / (clock.times[-1] - clock.times[1])


def pace(model: Any, prompts: torch.Tensor, new_tokens: int, runs: int = 3) -> Pace:
    """The first token counts as prefill."""
    made = decoder(model, batch=len(prompts), length=prompts.shape[1] + new_tokens)
    return Pace(median(_tokens_s(made, prompts, new_tokens) for _ in range(runs)), made.profile())


def _bar(time_us: float, floor_us: float, scale: float, colour: str) -> str:
    bar = f"display: inline-block; height: 11px; width: {time_us * scale:.1f}px; background: {colour}"
    bar += f"; margin-right: {max(floor_us - time_us, 0) * scale:.1f}px"  # a shared CPU can outrun its measured floor
    mark = f"position: absolute; left: {floor_us * scale:.1f}px; top: 0; height: 15px; border-left: 2px solid"
    floor = f'<span style="{mark}"></span>' if floor_us else ""
    label = f"{time_us:,.0f} µs" + (f", floor {floor_us:,.0f}" if floor_us else "")
    line = "position: relative; line-height: 15px; font-size: 12px"
    return f'<div style="{line}"><span style="{bar}"></span>{floor} {label}</div>'


def chart(profiles: Mapping[str, "pd.DataFrame"]) -> str:
    """As HTML: for each part, a bar for each of two profiles, with a mark at its floor."""
    totals = [each.groupby("part", sort=False)[["time_us", "floor_us"]].sum() for each in profiles.values()]
    scale, cells = BAR_PIXELS / max(each.to_numpy().max() for each in totals), []
    for part in dict.fromkeys(part for each in reversed(totals) for part in each.index):
        rows = [each.reindex([part], fill_value=0).iloc[0] for each in totals]
        bars = [_bar(row.time_us, row.floor_us, scale, colour) for row, colour in zip(rows, COLOURS, strict=False)]
        cells.append(f"<span>{part}</span><div>{''.join(bars)}</div>")
    keys = [f'<span style="color: {c}">■</span> {escape(name)}' for name, c in zip(profiles, COLOURS, strict=False)]
    grid = "display: grid; grid-template-columns: repeat(2, max-content); gap: 4px 12px; align-items: center"
    title = f"<b>Where a token's time goes in wb.decoder.</b> {' '.join(keys)} ┃ floor"
    return f'<div>{title}<div style="{grid}">{"".join(cells)}</div></div>'
