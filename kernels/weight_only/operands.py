"""What the weight-only kernels share on the host."""

import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Launch, Machine, Problem, Refusal, TensorMap, cdiv, kernel, scratch
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.names import BYTES, INTEGERS
from workbench.formats.packing import UNIT
from workbench.ops.linear import LinearArgs

from ..common.operands import check_chip, grid, matrices, type_name, without_broadcast
from ..common.repack import Repacker
from ..common.tma import addressable, storable
from ..common.triton_parts import follow_previous_grid, pointers

WEIGHTS = tuple(dict.fromkeys((*INTEGERS, *BYTES)))
GATHERED = 1024  # terms, by one program

weight_only_kernel = partial(
    kernel,
    PRODUCTS,
    formats=("fp16", "bf16", *WEIGHTS),
    any_integers=True,
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
)


def declines(problem: Problem, machine: Machine) -> str:
    if not problem.weight_only:
        return f"it multiplies unquantized x by a quantized weight, not {problem.x} by {problem.weight}"
    return check_chip(problem, machine)


def declines_narrow_groups(problem: Problem, machine: Machine) -> str:
    """The CUDA kernels decode a unit of codes with one scale."""
    narrow = parse(problem.weight).block_cols % UNIT
    reason = f"the scales of {problem.weight} change within {UNIT} terms" if narrow else ""
    return declines(problem, machine) or reason


def is_grouped(problem: Problem) -> bool:
    return 0 < parse(problem.weight).block_cols < problem.k


def decoding_steps(problem: Problem, permutes: float, scaled: bool) -> float:
    """The instructions that codes.cuh spends on a pair of codes. Pairs that a thread takes together share permutes."""
    form = parse(problem.weight)
    if not form.quantized:
        return 0
    if not form.is_integer:
        return 2 + 3 * (scaled or problem.x == "bf16") + 2 * scaled
    return 2 + {2: permutes / 2, 3: permutes + 0.75 * permutes**0.5, 4: permutes, 8: permutes**0.5}[form.bits] + scaled


def format_macros(problem: Problem, args: LinearArgs) -> dict[str, Any]:
    """For codes.cuh and blocks.cuh. A block that spans its axis is the same code whatever its length."""
    form = parse(problem.weight)
    return {
        "ELEMENT": problem.x,
        "CODE": "int8" if form.is_integer else form.element.name,
        "BITS": form.bits,
        "ZEROS": form.asym,
        "SCALE": type_name(args.weight_scales),
        "BLOCK_ROWS": form.block_rows if form.block_rows < 2**31 else 0,
        "GROUP": form.block_cols * is_grouped(problem),
        "GATED": args.up is not None,
        "ACTIVATION": args.activation or "none",
    }


@triton.jit(do_not_specialize=["m", "inner_batch"])
def gather_terms(
    x: tl.tuple, order: tl.tensor, target: tl.tuple, m: tl.tensor, inner_batch: tl.tensor, k: tl.tensor,
    padded_k: tl.tensor, TERMS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    line, piece = tl.program_id(0) // tl.cdiv(k, TERMS), tl.program_id(0) % tl.cdiv(k, TERMS)
    row, inner, outer = line % m, line // m % inner_batch, line // m // inner_batch
    terms = piece.to(tl.int64) * TERMS + tl.arange(0, TERMS)
    follow_previous_grid(OVERLAP)
    places = tl.load(order + terms, mask=terms < k, other=0)
    values = tl.load(pointers(x, outer, inner, row, places), mask=terms < k, other=0.0)
    tl.store(pointers(target, outer, inner, row, terms), values, mask=terms < padded_k)


def in_weight_order(args: LinearArgs) -> tuple[LinearArgs, list[Launch]]:
    """With act-order, the weight is stored group by group, and a copy of x is sorted to match."""
    if args.order is None:
        return args, []
    x, overlap = without_broadcast(args.x), args.machine.arch >= 90
    outer, inner, m, k = x.shape
    target = scratch((outer, inner, m, k + -k % 64), x.dtype)
    values = matrices(x), args.order.flatten(), matrices(target), m, inner, k, target.shape[-1]
    blocks = grid(outer * inner * m * cdiv(k, GATHERED))
    gather = Launch(gather_terms, blocks, values, {"TERMS": GATHERED, "OVERLAP": overlap}, overlap=overlap)
    return args._replace(x=target[..., :k].expand(args.x.shape), order=None), [gather]


def realigned(args: LinearArgs, *names: str) -> tuple[LinearArgs, list[Launch]]:
    repacker = Repacker(args.machine)
    given: dict[str, torch.Tensor] = {name: each for name in names if (each := getattr(args, name)) is not None}
    copies: dict[str, Any] = {
        name: repacker.copy(each).expand(each.shape) for name, each in given.items() if storable(each) is None
    }
    return args._replace(**copies), repacker.launches()


def aligned(args: LinearArgs) -> tuple[LinearArgs, list[Launch]]:
    """x and the codes with rows that can be read in whole pieces of 16 bytes, and the launches that come first."""
    args, for_x = realigned(args, "x", "norm_weight") if args.order is None else in_weight_order(args)
    args, for_codes = realigned(args, "weight", "up")
    return args, [*for_x, *for_codes]


def with_whole_words(problem: Problem, args: LinearArgs) -> tuple[LinearArgs, list[Launch]]:
    """Packed codes as a QTensor holds them need no copy."""
    codes = [each for each in (args.weight, args.up) if each is not None and parse(problem.weight).bits < 8]
    whole = all(each.stride(-1) == 1 and math.gcd(each.data_ptr(), *each.stride()[:-1]) % 4 == 0 for each in codes)
    return (args, []) if whole else realigned(args, "weight", "up")


def blocks_of(args: LinearArgs) -> dict[str, dict[str, Any]]:
    """Two `Blocks`: the weight's, and the up projection's."""
    found = {
        "blocks": {"scales": matrices(args.weight_scales), "zeros": matrices(args.weight_zeros)},
        "up_blocks": {"scales": matrices(args.up_scales), "zeros": matrices(args.up_zeros)},
    }
    if any(max(each[-2:]) >= 2**32 for blocks in found.values() for each in blocks.values() if each):
        raise Refusal("neighbouring scales or zero points lie 2³² elements or more apart")
    return found


def code_maps(
    args: LinearArgs, rows: int, line_bytes: int, fetched_bytes: int = 128
) -> tuple[TensorMap, TensorMap | None]:
    """Of the weight and the up projection, once they are `aligned`."""
    views = [addressed(each).view(torch.uint8) for each in (args.weight, args.up) if each is not None]
    if views[0].shape != views[-1].shape:
        raise Refusal("gate and up are broadcast along different batch axes")
    swizzle = line_bytes * (line_bytes in (32, 64, 128))
    maps = [TensorMap(view, (1, 1, rows, line_bytes), swizzle, fetched_bytes) for view in views]
    return maps[0], None if args.up is None else maps[1]


def addressed(tensor: torch.Tensor) -> torch.Tensor:
    view = addressable(tensor)
    assert view is not None
    return view
