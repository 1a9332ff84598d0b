"""What lies around a layer's two products: sorting the slots by expert, and adding up each token's.

Nothing is padded and x is not copied: the first product gathers its rows. Each slot's result is written once, and they
are added in their order, so results repeat bit for bit.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl

from workbench.core import Kernel, Launch, Machine, Problem, cdiv, scratch
from workbench.formats import parse, reference
from workbench.ops import moe
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs
from workbench.ops.quantize import ScalingArgs

from ..common.operands import grid
from ..common.triton_parts import precede_next_grid
from ..quantize.groups import cuda_groups
from .sort import Sorted

MOST_SLOTS = 2**31 - 2**16  # they are counted in 32 bits

Product = Callable[[Problem, LinearArgs, Sorted], list[Launch]]
Sort = Callable[[torch.Tensor, Sorted, Machine], Launch]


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
    precede_next_grid(OVERLAP)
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


def layer(problem: Problem, args: MoeArgs, sort: Sort, quantizer: Kernel, product: Product) -> list[Launch]:
    """`product` is called for the gated one, and then for the down one."""
    inner, values = (scratch((moe.slots(problem), width), args.x.dtype) for width in (problem.n, problem.k))
    launches = [sort(args.ids, slots := Sorted.empty(args.ids, problem.batch), args.machine)]
    operands = (
        moe.gated_args(problem, args, args.x, inner, slots.counts),
        moe.grouped_args(args, "down", inner, values, slots.counts),
    )
    for step, given in zip(moe.products(problem), operands, strict=True):
        taken, before = with_quantized_x(problem, given, quantizer)
        if quantizer is cuda_groups and given.up is None:
            before = [replace(each, constants={**each.constants, "EARLY": True}) for each in before]
        launches += *before, *product(step, taken, slots)
    return [*launches, summed(problem, args, values, slots.places)]


def stacked_axes(args: LinearArgs) -> LinearArgs:
    """[outer, groups, rows, columns], where x and the output have one group, and a bias one row."""
    tensors = {
        name: each for name, each in args._asdict().items() if isinstance(each, torch.Tensor) and name != "counts"
    }
    tensors |= {name: tensors[name][:, None] for name in ("bias", "up_bias") if name in tensors}
    return args._replace(**{name: each[(None,) * (4 - each.dim())] for name, each in tensors.items()})  # type: ignore[arg-type]
