"""The steps that the peers' grouped products leave to their caller, each as one launch, as a server has them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workbench.core import Launch, Problem, cdiv
from workbench.ops import moe
from workbench.ops.moe import MoeArgs

from ..common.triton_parts import times_sigmoid
from ..experts.layer import sorting, summed

COLS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["slots", "room"])
def pad_groups(
    counts: tl.tensor, order: tl.tensor, padded: tl.tensor, owners: tl.tensor, places: tl.tensor, ends: tl.tensor,
    slots: tl.tensor, room: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, PER_OWNER: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert, and one for the room that is left."""
    expert, experts, every = tl.program_id(0), tl.num_programs(0) - 1, tl.arange(0, WIDTH)
    earlier = tl.load(counts + every, mask=every < expert, other=0)
    count = tl.load(counts + expert, mask=expert < experts, other=0)
    source, start = tl.sum(earlier), tl.sum(tl.cdiv(earlier, TILE)) * TILE
    end = tl.where(expert < experts, start + tl.cdiv(count, TILE) * TILE, room)
    tl.store(ends + expert, end)
    for first in range(start, end, COLS):
        rows = first + tl.arange(0, COLS)
        slot = tl.load(order + source + rows - start, mask=rows - start < count, other=slots)
        tl.store(padded + rows, slot, mask=rows < end)
        tl.store(places + slot, rows, mask=slot < slots)
        tl.store(owners + rows // PER_OWNER, tl.where(expert < experts, expert, -1), mask=rows < end)


@triton.jit(do_not_specialize=["slots", "scale_stride"])
def next_input(
    source: tl.tensor, padded: tl.tensor, out: tl.tensor, scales: tl.tensor, slots: tl.tensor, width: tl.tensor,
    scale_stride: tl.tensor, CHOSEN: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """A row of x, or SwiGLU of a row of the first product. With `scales`, it is quantized in groups of 128."""
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * (COLS // 128) + tl.arange(0, COLS // 128)[:, None]
    cols, slot = (
        groups * 128 + tl.arange(0, 128)[None, :],
        row if padded is None else tl.load(padded + row).to(tl.int64),
    )
    if slot >= slots:
        return
    if GATED:
        gate = tl.load(source + 2 * row * width + cols, mask=cols < width).to(tl.float32)
        values = times_sigmoid(gate, gate) * tl.load(source + (2 * row + 1) * width + cols, mask=cols < width)
    else:
        values = tl.load(source + slot // CHOSEN * width + cols, mask=cols < width).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) / 448
        tl.store(scales + groups * scale_stride + row, scale, mask=groups * 128 < width)
        values *= 1 / scale
    tl.store(out + row * width + cols, values, mask=cols < width)


def _run(launch: Launch) -> None:
    launch.function[launch.grid](*launch.args, **{**launch.constants, "OVERLAP": False})


class Padded(NamedTuple):
    """The slots by expert, each expert's in whole tiles. All are int32."""

    slots: torch.Tensor  # of each row; for padding, their count
    owners: torch.Tensor  # of each row, or of each tile
    places: torch.Tensor  # of each slot
    ends: torch.Tensor  # of each expert's rows

    @classmethod
    def of(cls, problem: Problem, args: MoeArgs, tile: int, by_row: bool = False) -> "Padded":
        slots, experts, per_owner = moe.slots(problem), problem.batch, 1 if by_row else tile
        room = cdiv(slots + min(slots, experts) * (tile - 1), tile) * tile
        sizes = experts, slots, room, room // per_owner, slots, experts + 1
        counts, order, *made = (args.ids.new_empty(size, dtype=torch.int32) for size in sizes)
        _run(sorting(problem, args, counts, order, made[2], 1))
        pad_groups[experts + 1,](counts, order, *made, slots, room, triton.next_power_of_2(experts), tile, per_owner)
        return cls._make([*made[:3], made[3][:-1]])


def input_rows(
    problem: Problem, source: torch.Tensor, padded: Padded | None, *, gated: bool, fp8: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """And their scales, which lie along the rows."""
    rows, width = len(source if padded is None else padded.slots), source.shape[1] // (1 + gated)
    out = source.new_empty(rows, width, dtype=torch.float8_e4m3fn if fp8 else source.dtype)
    scales = source.new_empty(cdiv(width, 128), rows, dtype=torch.float32).T if fp8 else None
    operands = source, padded and padded.slots, out, scales, moe.slots(problem), width, rows
    next_input[rows, cdiv(width, COLS.value)](*operands, problem.option("chosen"), gated, num_warps=2)
    return out, scales


def add_up(problem: Problem, args: MoeArgs, values: torch.Tensor, places: torch.Tensor | None) -> None:
    _run(summed(problem, args, values, places))
