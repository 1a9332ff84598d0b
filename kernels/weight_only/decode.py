"""The kernel for decoding, where x has a few rows and all the time goes into reading the weight.

Each SM owns a share of the weight's rows, so no sum ever crosses blocks. The share is cut into tiles, and those into
steps of 512 terms, of which each warp takes a run. It streams them by TMA on Hopper and by `cp.async` elsewhere,
decodes them in registers and multiplies with `mma.sync`. With groups of 128 or more, the codes go in unscaled, and the
result is as exact as fp32 sums are.
A 16-bit weight needs no decoding, and has steps of 256. For a `normed` problem, each block norms x into shared memory.
For a `chained` one, it fills its stages while the previous kernel still runs.

block_n    the rows of a tile
warps      of a block
stages     steps that each warp keeps loading
prefetch   MiB of the weight that are fetched into L2 while the previous kernel ends, on Hopper
"""

from pathlib import Path
from typing import Any

import torch
import triton

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Refusal, Tiling, cdiv
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.operands import HEADERS, batch_steps, four_axes, grid, matrices, require, type_name
from ..common.tma import check_extents
from .decode_model import cut_of, estimate, space
from .operands import aligned, blocks_of, code_maps, declines_narrow, format_macros, lines, weight_only_kernel

MOST_TOKENS = 4
MOST_WARPS = 16


def _declines(problem: Problem, machine: Machine) -> str:
    too_tall = f"cuda_decode takes up to {MOST_TOKENS} rows of x, not {problem.m}" if problem.m > MOST_TOKENS else ""
    if not too_tall and problem.option("normed") and not space(problem, machine):
        return f"cuda_decode has no room to norm {problem.m} rows of {problem.k}"
    if parse(problem.weight).quantized:
        return declines_narrow(problem, machine) or too_tall
    in_place = problem.layout == "nt" and problem.k % 8 == 0 and problem.batch == 1
    return too_tall or ("" if in_place else "cuda_decode takes one unquantized weight, with aligned rows along K")


@weight_only_kernel(space, priority=30, takes_options=True, declines=_declines, estimate=estimate)
def cuda_decode(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    check_extents(args)
    if args.norm_weight is not None and args.order is not None:
        raise Refusal("cuda_decode does not norm x for a weight with act-order")
    a, before = aligned(four_axes(args))
    if problem.option("chained") and before:
        raise Refusal(
            "a chained product starts too early for a copy, so its operands must be aligned, with no act-order"
        )
    return [*before, decode_launch(problem, a, config)]


def decode_launch(
    problem: Problem,
    a: LinearArgs,
    config: Config,
    ids: torch.Tensor | None = None,
    slot_weights: torch.Tensor | None = None,
) -> Launch:
    """The operands are aligned, and have four axes.

    With `ids`, each matrix of x meets the weight that its id names. With `slot_weights`, those of a token are added up.
    """
    slots = 1 if slot_weights is None else slot_weights.shape[-1]
    require(config, block_n=(8, 16, 32) if problem.gated else (16, 32, 64))
    require(config, warps=range(slots, MOST_WARPS + 1, slots), stages=range(2, 17), prefetch=range(65))
    cut = cut_of(problem, a.machine, config)
    (outer, inner, m, k), n = a.x.shape, a.weight.shape[-2]
    map_codes, map_up = code_maps(a, config.block_n, 96 if parse(problem.weight).bits == 3 else 128)
    codes = (map_codes, map_up) if a.machine.arch == 90 else (lines(a.weight), lines(a.up))
    count, block_rows = outer * inner // slots * cut.blocks, cut.tiles * config.block_n
    warm_steps = cdiv(config.prefetch << 20, count * config.warps * cut.stage_bytes)
    shape = {"m": m, "n": n, "k": k, "steps": cut.steps, "blocks": cut.blocks, "block_rows": block_rows}
    shape |= zip(("outer_step", "inner_step"), batch_steps(map_codes.tensor), strict=True)
    shape |= {"inner_batch": inner, "warm_steps": warm_steps, "experts": a.weight.shape[1]}
    operands: dict[str, Any] = {
        name: matrices(getattr(a, name)) for name in ("x", "bias", "up_bias", "residual", "out")
    }
    operands |= blocks_of(problem, a)
    operands |= {name: getattr(a, name) for name in ("norm_weight", "out_scale", "alpha", "beta", "norm_eps")}
    macros = format_macros(problem, a) | {
        "STRIPS": config.block_n * (1 + problem.gated) // 16,
        "TOKENS": triton.next_power_of_2(m),
        "MOST_ROWS": cut.most_rows,
        "NORMED_TERMS": cut.normed_terms,
        "CHAINED": problem.option("chained"),
        "ROUTED": ids is not None,
        "SLOTS": slots,
        "SLOT_WEIGHT": type_name(slot_weights),
        "WARPS": config.warps,
        "STAGES": config.stages,
        "PER_SM": cut.per_sm,
        "SHARED_BYTES": cut.shared_bytes,
        **{name.upper(): type_name(getattr(a, name)) for name in ("bias", "up_bias", "residual", "out")},
    }
    return Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "decode_gemm", HEADERS),
        grid(count),
        (*codes, operands | {"ids": ids, "slot_weights": matrices(slot_weights)}, shape),
        macros,
        threads=32 * config.warps,
        shared_bytes=cut.shared_bytes,
        overlap=a.machine.arch >= 90,
        spread=problem.option("chained") and a.machine.arch >= 90,
        tiling=Tiling(count, 1 - n / (cut.blocks * block_rows), count * cut.tiles * cut.steps * cut.stage_bytes),
    )
