"""For many rows of x: dequantizes the weight a slab at a time, and multiplies each slab with a dense kernel.

That decodes each weight once, not once for every tile of x, and pays with a write and a read of it in full width.
In fp16, whose range weights may exceed, each row is scaled by a power of two, which the dense epilogue undoes.

slab   MiB of workspace, which every slab reuses; it holds 256 rows at least, or one row of blocks if that is more
The other knobs are the dense kernel's: cuda_hopper's where that applies, and else triton_portable's.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Config, Kernel, Launch, Machine, Problem, Space, cdiv
from workbench.formats import DTYPES, parse
from workbench.ops.linear import LinearArgs, slabs

from ..common.cost_model import H100_GBS, bandwidth_share
from ..common.operands import four_axes, grid, matrices, require, without_broadcast
from ..common.triton_parts import follow_previous_grid, pointers
from ..dense import hopper, portable
from .operands import WEIGHTS, declines, in_weight_order, weight_only_kernel, with_whole_words
from .triton_decode import decoding, fp16_range, inverse, load_scales, load_weights, parts_of

ROWS, TERMS = 16, 256  # of one program's tile
SLABS = (128, 32)


@triton.jit(do_not_specialize=["n", "groups", "inner_batch"])
def find_ranges(
    weight: tl.tuple, powers: tl.tuple, n: tl.tensor, k: tl.tensor, groups: tl.tensor, inner_batch: tl.tensor,
    ROWS: tl.constexpr, FORM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(0) // tl.cdiv(n, ROWS)
    outer, inner = matrix // inner_batch, matrix % inner_batch
    rows = (tl.program_id(0) % tl.cdiv(n, ROWS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    follow_previous_grid(OVERLAP)
    peaks = tl.zeros((ROWS, 32), tl.float32)
    for start in range(0, groups, 32):
        terms = (tl.cast(start, tl.int64) + tl.arange(0, 32)[None, :]) * FORM.group
        peaks = tl.maximum(peaks, tl.abs(load_scales(weight, outer, inner, rows, terms, n, k, FORM)))
    found = fp16_range(tl.max(peaks, 1, keep_dims=True), FORM)
    tl.store(pointers(powers, outer, inner, rows, rows * 0), found, mask=rows < n)


@triton.jit(do_not_specialize=["n", "inner_batch"])
def dequantize_slab(
    weight: tl.tuple, powers: tl.tuple, target: tl.tuple, n: tl.tensor, k: tl.tensor, inner_batch: tl.tensor,
    ROWS: tl.constexpr, FORM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    TERMS: tl.constexpr = FORM.terms
    across, down = tl.cdiv(k, TERMS), tl.cdiv(n, ROWS)
    tile, matrix = tl.program_id(0), tl.program_id(0) // across // down
    outer, inner = matrix // inner_batch, matrix % inner_batch
    rows = (tile // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start = (tile % across).to(tl.int64) * TERMS
    follow_previous_grid(OVERLAP)
    values, scales = load_weights(weight, outer, inner, rows, start, n, k, FORM)
    values *= scales
    if powers is not None:
        values *= inverse(tl.load(pointers(powers, outer, inner, rows, rows * 0), mask=rows < n, other=1.0))
    terms = start + tl.arange(0, TERMS)[None, :]
    tl.store(pointers(target, outer, inner, rows, terms), values, mask=(rows < n) & (terms < k))


def _slab_rows(problem: Problem, mebibytes: int) -> int:
    """Near-equal slabs, of whole tiles and whole blocks."""
    row_bytes = problem.batch * (1 + problem.gated) * problem.k * parse(problem.x).bits // 8
    height = parse(problem.weight).block_rows or 1
    step = 256 if 256 % height == 0 else height * cdiv(256, height)
    most = max(1, (mebibytes << 20) // (row_bytes * step)) * step
    return min(problem.n, cdiv(cdiv(problem.n, cdiv(problem.n, most)), step) * step)


def _dense(problem: Problem, machine: Machine, mebibytes: int) -> tuple[Kernel, Problem]:
    dense = replace(problem, n=_slab_rows(problem, mebibytes), weight=problem.x, layout=problem.layout[0] + "t")
    return portable.triton_portable if hopper.cuda_hopper.refusal(dense, machine) else hopper.cuda_hopper, dense


def _space(problem: Problem, machine: Machine) -> Space:
    sizes = {_slab_rows(problem, size): size for size in reversed(SLABS)}
    spaces = [(size, *_dense(problem, machine, size)) for size in sorted(sizes.values(), reverse=True)]
    placed = [
        (place, {**config, "slab": size})
        for size, kernel, dense in spaces
        for place, config in zip(range(8), kernel.space(dense, machine), strict=False)
    ]
    return Space.of(config for _, config in sorted(placed, key=lambda entry: entry[0]))


def _estimate(problem: Problem, machine: Machine, config: Config) -> float:
    """As rough as the Triton kernel's, which it is set against. It does not tell its own configurations apart."""
    weights = problem.batch * problem.n * problem.k * (1 + problem.gated)
    moved = weights * (parse(problem.weight).bits + 2 * parse(problem.x).bits) / 8
    rate = machine.architecture.fp32_flops if problem.x == "fp32" else machine.architecture.tensor_flops
    arithmetic = 3 * weights * problem.m / (rate * machine.sms * (machine.clock_mhz or 1700))
    return 5 + moved / (0.8e3 * H100_GBS * bandwidth_share(machine)) + arithmetic


@weight_only_kernel(_space, formats=(*DTYPES, *WEIGHTS), priority=10, declines=declines, estimate=_estimate)
def dequantize_first(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    require(config, slab=range(1, 1025))
    kernel, dense = _dense(problem, args.machine, config.slab)
    args, gather = in_weight_order(four_axes(args))
    args, repack = with_whole_words(problem, args)
    k, overlap, launches = args.x.shape[-1], args.machine.arch >= 90, [*gather, *repack]
    constants = {"ROWS": ROWS, "FORM": decoding(problem, args, TERMS), "OVERLAP": overlap}
    batches = {
        name: without_broadcast(each).shape[:2]
        for name in ("weight", "up")
        if (each := getattr(args, name)) is not None
    }
    rooms = {name: args.x.new_empty((*batch, dense.n, k + -k % 64)) for name, batch in batches.items()}
    for slab in slabs(problem, args, dense.n):
        n, widened = slab.out.shape[-1], dict[str, Any]()
        for name, room in rooms.items():
            weight, scales = parts_of(slab, name), getattr(slab, f"{name}_scales")
            blocks, powers = math.prod(room.shape[:2]) * cdiv(n, ROWS), None
            if problem.x == "fp16":
                powers = scales.new_empty((*room.shape[:2], n, 1), dtype=torch.float32)
                ranged = weight, matrices(powers), n, k, scales.shape[-1], room.shape[1]
                launches.append(Launch(find_ranges, grid(blocks), ranged, constants, overlap=overlap))
            values = weight, matrices(powers), matrices(room), n, k, room.shape[1]
            launches.append(Launch(dequantize_slab, grid(blocks * cdiv(k, TERMS)), values, constants, overlap=overlap))
            batch = args.x.shape[:2]
            widened |= {name: room[..., :n, :k].expand(*batch, n, k), f"{name}_zeros": None, f"{name}_factors": None}
            widened |= {f"{name}_scales": None if powers is None else powers.expand(*batch, n, 1)}
        launches += kernel.launches(replace(dense, n=n), slab._replace(**widened), config)
    return launches
