"""What the weight-only kernels share on the host."""

import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Launch, Machine, Problem, Refusal, TensorMap, cdiv, kernel, scratch
from workbench.core.kernel import ANY_SCALES, TABLES
from workbench.core.problem import PRODUCTS
from workbench.formats import Format, parse
from workbench.formats.names import BYTES, INTEGERS
from workbench.formats.packing import UNIT
from workbench.ops.linear import LinearArgs

from ..common.operands import check_chip, grid, matrices, without_broadcast
from ..common.repack import Repacker
from ..common.tma import ALIGNMENT, MAX_EXTENT, addressable, storable
from ..common.triton_parts import follow_previous_grid, pointers
from .levels import levels, scale_type

WEIGHTS = tuple(dict.fromkeys((*INTEGERS, *BYTES, TABLES, ANY_SCALES)))
WHOLE_ROW = 2**30  # as a GROUP
GATHERED = 1024  # terms, by one program

weight_only_kernel = partial(
    kernel,
    PRODUCTS,
    formats=("fp16", "bf16", *WEIGHTS),
    any_integers=True,
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
)


def _other_kind(problem: Problem, takes_w4a8: bool) -> str:
    if problem.weight_only or (takes_w4a8 and problem.w4a8):
        return ""
    return f"it multiplies unquantized x by a quantized weight, not {problem.x} by {problem.weight}"


def declines(problem: Problem, machine: Machine, takes_w4a8: bool = False) -> str:
    return _other_kind(problem, takes_w4a8) or check_chip(problem, machine)


def declines_narrow(problem: Problem, machine: Machine, takes_w4a8: bool = False) -> str:
    """The CUDA kernels decode a unit of codes with one scale, or with NVFP4's two. They decode FP8 on any chip."""
    form = parse(problem.weight)
    reason = "it decodes 2 bits or more" if form.bits < 2 else ""
    if form.block_cols % UNIT and not (form.name == "nvfp4" and _has_whole_units(problem)):
        reason = (
            f"the scales of {form.label} change within {UNIT} terms, as only nvfp4's may, for K in multiples of {UNIT}"
        )
    return _other_kind(problem, takes_w4a8) or check_chip(problem, machine, weight_too=False) or reason


def _has_whole_units(problem: Problem) -> bool:
    return problem.k % UNIT == 0 and (problem.op != "moe" or problem.n % UNIT == 0)


def is_looked_up(form: Format) -> bool:
    return form.by_table and not form.is_integer and form.element.name != "e2m1"


def is_grouped(problem: Problem) -> bool:
    """Whether scales are applied within the main loop. Beside 8-bit x, the sums move to fp32 there in any case."""
    return 0 < parse(problem.weight).block_cols < problem.k or problem.w4a8


def decoding_steps(problem: Problem, permutes: float, scaled: bool) -> float:
    """The instructions that codes.cuh spends on a pair of codes. Pairs that a thread takes together share permutes."""
    form = parse(problem.weight)
    if not form.quantized:
        return 0
    if problem.w4a8:
        return 1.5 if parse(problem.x).is_integer else 3.5
    if form.is_fp8:
        return 2 + 3 * (scaled or problem.x == "bf16") + 2 * scaled
    if not form.is_integer:
        return (7 if is_looked_up(form) else 4) + permutes + scaled
    return 2 + {2: permutes / 2, 3: permutes + 0.75 * permutes**0.5, 4: permutes, 8: permutes**0.5}[form.bits] + scaled


def format_macros(problem: Problem, args: LinearArgs, fed: bool = False) -> dict[str, Any]:
    """For groups.cuh and blocks.cuh. A block that spans its axis is the same code whatever its length.

    `fed` says that group_feed.cuh brings the scales, and that they meet the weights and not their sums.
    """
    form, x = parse(problem.weight), parse(problem.x)
    has_pairs = form.name == "mxfp4" and problem.k % 64 == 0 and _is_in_pairs(args, form)
    own = levels(form, is_looked_up(form))
    table = torch.tensor(own.table, dtype=x.dtype, device="cpu").view(torch.uint16).tolist() if own.table else [0]
    return {
        "ELEMENT": x.element.name,
        "SUM": "int" if x.is_integer else "float",
        "CODE": "int8" if form.is_integer else "Table" if own.table else form.element.name,
        "BITS": form.bits,
        "MAGNITUDE": own.magnitude,
        "TABLE": ",".join(map(str, table)),
        "SHRINK": own.shrink,
        "ZEROS": form.asym,
        "SCALE": scale_type(args),
        "TWINS": form.name == "nvfp4" or (fed and has_pairs and problem.x == "bf16"),
        "BLOCK_ROWS": form.block_rows if form.block_rows < 2**31 else 0,
        "GROUP": form.block_cols if 0 < form.block_cols < problem.k else WHOLE_ROW * problem.w4a8,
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
    values = tl.load(pointers(x, outer, inner, row, places), mask=terms < k, other=0)
    tl.store(pointers(target, outer, inner, row, terms), values, mask=terms < padded_k)


def in_weight_order(args: LinearArgs) -> tuple[LinearArgs, list[Launch]]:
    """With act-order, the weight is stored group by group, and a copy of x is sorted to match."""
    if args.order is None:
        return args, []
    x, overlap = without_broadcast(args.x), args.machine.arch >= 90
    outer, inner, m, k = x.shape
    target = scratch((outer, inner, m, k + -k % 64), x.dtype)
    bits = torch.int8 if x.element_size() == 1 else x.dtype
    values = matrices(x.view(bits)), args.order.flatten(), matrices(target.view(bits)), m, inner, k, target.shape[-1]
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


def _is_in_pairs(args: LinearArgs, form: Format) -> bool:
    """Whether the scales have the format's own type, and lie along K in aligned pairs."""
    given = [found for each in (args.weight_scales, args.up_scales) if (found := matrices(each))]
    return all(
        scales.dtype == form.rule.dtype and step == 1 and math.gcd(scales.data_ptr(), *strides) % 2 == 0
        for scales, *strides, step in given
    )


def blocks_of(problem: Problem, args: LinearArgs) -> dict[str, dict[str, Any]]:
    """Two `Blocks`: the weight's, and the up projection's."""
    found = {
        blocks: {part: matrices(getattr(args, f"{name}_{part}")) for part in ("scales", "zeros", "factors")}
        for blocks, name in (("blocks", "weight"), ("up_blocks", "up"))
    }
    if (form := parse(problem.weight)).name == "nvfp4" and not _is_in_pairs(args, form):
        raise Refusal("nvfp4's scales must be e4m3, and lie along K in aligned pairs")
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


def lines(tensor: torch.Tensor | None) -> dict[str, Any]:
    """A `Lines`, of a tensor that is `aligned`."""
    if tensor is None:
        return {"bytes": None, "length": 0}
    view = addressed(tensor).view(torch.uint8)
    if max(view.stride(-2), length := view.shape[-1]) > MAX_EXTENT:
        raise Refusal("its rows are 2 GiB long, or lie that far apart")
    return {"bytes": matrices(view), "length": length + -length % ALIGNMENT}


def addressed(tensor: torch.Tensor) -> torch.Tensor:
    view = addressable(tensor)
    assert view is not None
    return view
