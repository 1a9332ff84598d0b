"""The steps that the peers' grouped products leave to their caller, each as one launch, as a server has them."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl

from workbench.backends.plan import Plan
from workbench.core import Launch, Problem, cdiv
from workbench.core.machine import machine_of
from workbench.ops import moe
from workbench.ops.moe import MoeArgs

from ..common.triton_parts import times_sigmoid
from ..experts.layer import summed
from ..experts.sort import Sorted, cuda_sort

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


def _launcher(launch: Launch, *tensors: torch.Tensor | None) -> Callable[..., None]:
    """For any tensors that are laid out like these."""
    like = [each for each in tensors if each is not None]
    plan = Plan([launch], like, machine_of(str(like[0].device)), like[0].device)

    def run(*given: torch.Tensor | None) -> None:
        plan.run(found := [each for each in given if each is not None], [each.data_ptr() for each in found])

    return run


class Padded:
    """The slots by expert, each expert's in whole tiles, once it has been called. All are int32."""

    def __init__(self, problem: Problem, args: MoeArgs, tile: int, by_row: bool = False) -> None:
        slots, experts, per_owner = moe.slots(problem), problem.batch, 1 if by_row else tile
        room, made = cdiv(slots + min(slots, experts) * (tile - 1), tile) * tile, Sorted.empty(args.ids, experts)
        self.slots = made.counts.new_empty(room)  # of each row; for padding, their count
        self.owners = made.counts.new_empty(room // per_owner)  # of each row, or of each tile
        self.places, ends = made.places, made.counts.new_empty(experts + 1)
        self.ends = ends[:-1]  # of each expert's rows
        self._sort = partial(
            _launcher(cuda_sort(args.ids.view(-1, 1), made, args.machine), args.ids, *made), args.ids, *made
        )
        operands = made.counts, made.tokens, self.slots, self.owners, self.places, ends, slots, room
        self._pad = partial(pad_groups[experts + 1,], *operands, triton.next_power_of_2(experts), tile, per_owner)

    def __call__(self) -> None:
        self._sort()
        self._pad()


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


def adder(problem: Problem, args: MoeArgs, rows: Padded | None) -> Callable[[torch.Tensor], None]:
    """Adds up the slots' results, which lie in these rows, or else in their own order."""
    values, places = torch.empty(1, problem.k, dtype=args.x.dtype, device=args.x.device), rows.places if rows else None
    fixed = args.ids, places, args.weights, args.residual, args.out
    return partial(_launcher(summed(problem, args, values, places), *fixed, values), *fixed)
