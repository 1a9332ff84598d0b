"""RMSNorm in Triton, with the residual before it and the quantizer after it. A block holds one row in registers."""

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, kernel
from workbench.formats import parse, reference
from workbench.formats.names import BYTES
from workbench.ops.rms_norm import NormArgs

from ..common.operands import check_chip, grid, require
from ..common.triton_parts import precede_next_grid
from ..quantize.blocks import encode, signed_largest

WIDEST = 32768
FLOOR = tl.constexpr(reference.PLAIN.floor)


@triton.jit
def load_row(tensor: tl.tuple, row: tl.tensor, cols: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.load(tensor[0] + row * tensor[1] + cols.to(tl.int64) * tensor[2], cols < k, 0.0).to(tl.float32)


@triton.jit
def rms_norm(
    x: tl.tuple, residual: tl.tuple, weight: tl.tuple, out: tl.tensor, total: tl.tensor, scales: tl.tensor,
    k: tl.tensor, out_stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    ELEMENT: tl.constexpr = x[0].dtype.element_ty
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH // GROUP)[None, :, None]
    cols = groups * GROUP + tl.arange(0, GROUP)[None, None, :]
    precede_next_grid(OVERLAP)
    values = load_row(x, row, cols, k)
    gains = 1.0 if weight is None else load_row(weight, 0, cols, k)
    if residual is not None:
        values = (values + load_row(residual, row, cols, k)).to(ELEMENT).to(tl.float32)
        tl.store(total + row * k + cols, values.to(ELEMENT), cols < k)
    normed = (values * tl.rsqrt(tl.sum(values * values) / k + eps) * gains).to(ELEMENT)
    if scales is None:
        tl.store(out + row * out_stride + cols, normed, cols < k)
    else:
        CODE: tl.constexpr = out.dtype.element_ty
        values = tl.where(cols < k, normed.to(tl.float32), 0.0)
        bits = signed_largest(values, False, tl.int8 == CODE)
        largest = (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True)
        scale = tl.maximum(tl.div_rn(largest, tl.full(largest.shape, LARGEST, tl.float32)), FLOOR)
        tl.store(scales + row * tl.cdiv(k, GROUP) + groups, tl.where(bits < 0, float("nan"), scale), groups * GROUP < k)
        codes = (out + row * out_stride + cols).to(tl.pointer_type(tl.int8))
        tl.store(codes, encode(values, scale, CODE, False), cols < k)


def _declines(problem: Problem, machine: Machine) -> str:
    return f"a row may have at most {WIDEST:,} values" if problem.k > WIDEST else check_chip(problem, machine)


def _space(problem: Problem, machine: Machine) -> Space:
    """Sixteen values for each thread, or eight, or more."""
    warps = triton.next_power_of_2(problem.k) // 512
    return Space(num_warps=[min(max(each, 1), 16) for each in (warps, 2 * warps, warps // 2)])


@kernel(
    "rms_norm",
    _space,
    formats=("bf16", "fp16", "fp32", *BYTES),
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
    priority=10,
    declines=_declines,
)
def triton_rms_norm(problem: Problem, args: NormArgs, config: Config) -> list[Launch]:
    require(config, num_warps=(1, 2, 4, 8, 16, 32))
    form, width, overlap = parse(problem.out), triton.next_power_of_2(problem.k), args.machine.arch >= 90
    weight = None if args.weight is None else args.weight.expand(2, -1)
    inputs = [None if each is None else (each, *each.stride()) for each in (args.x, args.residual, weight)]
    constants = {"WIDTH": width, "GROUP": min(form.block_cols or width, width), "OVERLAP": overlap, **config}
    constants["LARGEST"] = form.largest if form.quantized else 0
    values = *inputs, args.out, args.total, args.scales, problem.k, args.out.stride(0), args.eps
    return [Launch(rms_norm, grid(problem.m), values, constants, overlap=overlap)]
