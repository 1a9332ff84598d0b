"""What lies around a layer's two products: sorting the slots by expert, and adding up each token's.

Nothing is padded and x is not copied: the first product gathers its rows. Each slot's result is written once, and they
are added in their order, so results repeat bit for bit.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from workbench.core import Kernel, Launch, Problem, cdiv, scratch
from workbench.formats import parse, reference
from workbench.ops import moe
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs
from workbench.ops.quantize import ScalingArgs

from ..common.operands import grid
from ..common.triton_parts import follow_previous_grid
from ..quantize.blocks import triton_blocks

MOST_SLOTS = 2**31 - 2**16  # they are counted in 32 bits

# From a grouped product's problem and arguments, and for the gated one, the row of x for each of its rows.
Product = Callable[[Problem, LinearArgs, torch.Tensor | None], list[Launch]]


@triton.jit(do_not_specialize=["slots"])
def sort_slots(
    ids: tl.tensor, counts: tl.tensor, tokens: tl.tensor, places: tl.tensor, slots: tl.tensor,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert. All read every id, so none waits for another.

    The order within an expert changes no result. So each lane counts the slots that it meets, and gets a run for them.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    follow_previous_grid(OVERLAP)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        owners = tl.load(ids + first + lanes, mask=first + lanes < slots, other=-1)
        earlier, own = earlier + (owners.to(tl.uint64) < expert.to(tl.uint64)), own + (owners == expert)
    tl.store(counts + expert, tl.sum(own))
    sorted_at = tl.sum(earlier) + tl.cumsum(own) - own
    for first in range(0, slots, BLOCK):
        is_own = tl.load(ids + first + lanes, mask=first + lanes < slots, other=-1) == expert
        tl.store(places + first + lanes, sorted_at, mask=is_own)
        tl.store(tokens + sorted_at, (first + lanes) // CHOSEN, mask=is_own)
        sorted_at += is_own


@triton.jit
def sum_slots(
    values: tl.tensor, ids: tl.tensor, places: tl.tensor, weights: tl.tuple, residual: tl.tuple, out: tl.tensor,
    hidden: tl.tensor, experts: tl.tensor, CHOSEN: tl.constexpr, COLS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token, piece = (tl.program_id(0) // tl.cdiv(hidden, COLS)).to(tl.int64), tl.program_id(0) % tl.cdiv(hidden, COLS)
    cols = piece * COLS + tl.arange(0, COLS)
    # The routing is older than the previous grid, which has waited for it.
    slots: tl.tuple = ()
    for choice in tl.static_range(CHOSEN):
        slot = token * CHOSEN + choice
        owner = tl.load(ids + slot)
        share = tl.load(weights[0] + token * weights[1] + choice * weights[2]).to(tl.float32)
        place = slot if places is None else tl.load(places + slot).to(tl.int64)
        slots += (((owner >= 0) & (owner < experts), place, share),)
    follow_previous_grid(OVERLAP)
    total = tl.zeros((COLS,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        taken, place, share = slots[choice]
        row = tl.load(values + place * hidden + cols, taken & (cols < hidden), 0.0, eviction_policy="evict_first")
        total += tl.where(taken, share, 0.0) * row.to(tl.float32)
    if residual is not None:
        total += tl.load(residual[0] + token * residual[1] + cols * residual[2], mask=cols < hidden).to(tl.float32)
    tl.store(out + token * hidden + cols, total, mask=cols < hidden)


def summed(problem: Problem, args: MoeArgs, values: torch.Tensor, places: torch.Tensor | None) -> Launch:
    """With no `places`, the slots' results are not sorted."""
    cols, overlap = 256 if problem.m < args.machine.sms else 1024, args.machine.arch >= 90
    weights, residual = (None if each is None else (each, *each.stride()) for each in (args.weights, args.residual))
    operands = values, args.ids, places, weights, residual, args.out, problem.k, problem.batch
    constants = {"CHOSEN": problem.option("chosen"), "COLS": cols, "OVERLAP": overlap, "num_warps": 4}
    return Launch(sum_slots, grid(problem.m * cdiv(problem.k, cols)), operands, constants, overlap=overlap)


def with_quantized_x(problem: Problem, args: LinearArgs, quantizer: Kernel) -> tuple[LinearArgs, list[Launch]]:
    if not (form := parse(problem.x)).quantized:
        return args, []
    (m, k), codes = args.x.shape, scratch(args.x.shape, form.dtype)
    scales = scratch(form.scale_shape((m, k)), torch.float32)
    step = Problem(m, 0, k, problem.out, op="quantize", out=problem.x, device=problem.device)
    given = ScalingArgs(args.x, codes, scales, None, reference.PLAIN, args.machine)
    launches = quantizer.launches(step, given, next(iter(quantizer.space(step, args.machine))))
    return args._replace(x=codes, x_scales=scales), launches


def too_many(problem: Problem) -> str:
    rows = moe.slots(problem) if problem.op == "moe" else problem.m
    return f"it has {rows:,} rows, and {MOST_SLOTS:,} is the most" if rows > MOST_SLOTS else ""


def sorting(
    problem: Problem, args: MoeArgs, counts: torch.Tensor, tokens: torch.Tensor, places: torch.Tensor, chosen: int
) -> Launch:
    slots, overlap = moe.slots(problem), args.machine.arch >= 90
    block, warps = (128, 1) if slots <= 128 else (1024, 8) if slots <= 2048 else (4096, 32)
    constants = {"CHOSEN": chosen, "BLOCK": block, "OVERLAP": overlap, "num_warps": warps}
    return Launch(sort_slots, (problem.batch,), (args.ids, counts, tokens, places, slots), constants, overlap=overlap)


def layer(problem: Problem, args: MoeArgs, product: Product, quantizer: Kernel = triton_blocks) -> list[Launch]:
    slots = moe.slots(problem)
    counts, tokens, places = (scratch((size,), torch.int32) for size in (problem.batch, slots, slots))
    inner, values = (scratch((slots, width), args.x.dtype) for width in (problem.n, problem.k))
    launches = [sorting(problem, args, counts, tokens, places, problem.option("chosen"))]
    operands = (
        moe.gated_args(problem, args, args.x, inner, counts),
        moe.grouped_args(args, "down", inner, values, counts),
    )
    for step, given, rows in zip(moe.products(problem), operands, (tokens, None), strict=True):
        taken, before = with_quantized_x(problem, given, quantizer)
        launches += *before, *product(step, taken, rows)
    return [*launches, summed(problem, args, values, places)]


def stacked_axes(args: LinearArgs) -> LinearArgs:
    """[outer, groups, rows, columns], where x and the output have one group, and a bias one row."""
    tensors = {
        name: each for name, each in args._asdict().items() if isinstance(each, torch.Tensor) and name != "counts"
    }
    tensors |= {name: tensors[name][:, None] for name in ("bias", "up_bias") if name in tensors}
    return args._replace(**{name: each[(None,) * (4 - each.dim())] for name, each in tensors.items()})  # type: ignore[arg-type]
