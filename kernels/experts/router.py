"""A router's choice in Triton. A warp holds one token's logits, and takes out the largest, `chosen` times over."""

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.ops.route import RouteArgs

from ..common.operands import grid
from ..common.triton_parts import precede_next_grid

MOST_EXPERTS = 4096
TAKEN = tl.constexpr(-(2**31))


@triton.jit
def ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as it does, either way. A warp finds their largest at once."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def choose_experts(
    logits: tl.tensor, out: tl.tensor, ids: tl.tensor, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    precede_next_grid(OVERLAP)
    values = tl.load(logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf")) + 0.0  # not -0
    keys = tl.where(values == values, ordered(values.to(tl.int32, bitcast=True)), 0x7FFFFFFF)
    shares = tl.exp(values - ordered(tl.max(keys)).to(tl.float32, bitcast=True))
    ranks = tl.full((WIDTH,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = experts == tl.min(tl.where(keys == tl.max(keys), experts, WIDTH))
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, TAKEN, keys)
    total = tl.sum(tl.where(ranks < CHOSEN, shares, 0.0) if NORMALIZED else shares)
    tl.store(out + token * CHOSEN + ranks, shares / total, mask=ranks < CHOSEN)
    tl.store(ids + token * CHOSEN + ranks, experts, mask=ranks < CHOSEN)


def _declines(problem: Problem, machine: Machine) -> str:
    return f"triton_router takes up to {MOST_EXPERTS} experts" if problem.n > MOST_EXPERTS else ""


@kernel("route", archs=range(80, 1000), needs="a GPU of sm_80 or later", priority=10, declines=_declines)
def triton_router(problem: Problem, args: RouteArgs, config: Config) -> list[Launch]:
    overlap = args.machine.arch >= 90
    constants = {"EXPERTS": problem.n, "WIDTH": triton.next_power_of_2(problem.n), "CHOSEN": problem.option("chosen")}
    constants |= {"NORMALIZED": problem.option("normalized"), "OVERLAP": overlap, "num_warps": 1}
    return [Launch(choose_experts, grid(problem.m), (args.logits, args.out, args.ids), constants, overlap=overlap)]
