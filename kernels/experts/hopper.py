"""Experts on the Hopper shell: a scheduler that reads the counts, and a loader that gathers x's rows.

The product is transposed, as in `cuda_mixed`. An expert's rows of x then lie on wgmma's free axis, and each tile takes
the width that it needs, in steps of 8 or 16. So a tile is hardly padded, whatever the routing.

block_m, block_n, block_k   the tile; block_m is the most that it can have
warpgroups                  that share its block_n rows of the weight, 64 or 128 each
per_sm                      blocks. Each has as many stages as then fit
A layer has these for each of its two products.
"""

from pathlib import Path
from typing import Any

import torch

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, TensorMap, Tiling, cdiv, kernel
from workbench.formats import parse
from workbench.ops import moe
from workbench.ops.grouped_linear import groups_met
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs

from ..common.operands import check_whole_sums, matrices, type_name
from ..common.sm90.direct_loader import scaling
from ..common.sm90.shell import Geometry, Part, shell_launch, steps
from ..common.sm90.wgmma import instruction_header, register_instruction_header
from ..common.tma import storable
from ..quantize.groups import cuda_groups
from ..weight_only import mixed_block
from ..weight_only.operands import (
    addressed,
    blocks_of,
    code_maps,
    declines_narrow_groups,
    format_macros,
    realigned,
)
from .hopper_block import Knobs, checked, col_step, kept_bytes, plan_block, promoted, unswaps, weight_bytes, widths
from .hopper_space import space
from .interleave import interleaved
from .knobs import of_products, paired
from .layer import layer, stacked_axes, too_many
from .operands import ON_HOPPER, check_in_place, unaligned
from .sort import Sorted, cuda_sort

FOLDERS = (Path(__file__).parents[1] / "weight_only",)
MOST_GROUPS = 1024  # that one warp counts
WARM_BYTES = 12 << 20  # of the weights, fetched into L2 while the previous grid ends
NEARLY_ALL = 0.9
BAND = 16  # tiles of a group's rows that are walked together


def _declines(problem: Problem, machine: Machine) -> str:
    x, weight = parse(problem.x), parse(problem.weight)
    if problem.batch > MOST_GROUPS or max(problem.n, problem.k) >= 2**28:
        return f"it takes up to {MOST_GROUPS} groups, of fewer than 2²⁸ rows and terms"
    if problem.weight_only:
        return declines_narrow_groups(problem, machine) or unaligned(problem) or too_many(problem)
    if scaling(x) in ("", "block") or not scaling(weight) or (x.quantized and not weight.is_plain_byte):
        return f"it takes scales per tensor, row and g128, and for the weight 128x128; not {x.name} by {weight.name}"
    return check_whole_sums(problem) or unaligned(problem) or too_many(problem)


def _decoded_weights(problem: Problem, a: LinearArgs, knobs: Knobs) -> Part:
    """decoded.cu."""
    line = knobs.block_k * parse(problem.weight).bits // 8
    codes, up = code_maps(a, knobs.block_n, line, 256 if knobs.block_m <= 32 else 128)
    params = {"codes": codes, "up_codes": up, **blocks_of(a), "code_steps": steps(codes.tensor)}
    macros = format_macros(problem, a) | {"BATCH": mixed_block.batch(knobs.as_mixed)}
    return Part(params, macros, (register_instruction_header(problem.x, *widths(knobs.block_m)),))


def _plain_weights(problem: Problem, a: LinearArgs, knobs: Knobs, k_major: bool, cols: list[int]) -> Part:
    """plain_weights.cuh."""
    x, weight = parse(problem.x), parse(problem.weight)
    box = (knobs.block_n, 1024 // weight.bits) if k_major else (knobs.block_k, 64)
    views = {name: each if k_major else each.mT for name in ("weight", "up") if (each := getattr(a, name)) is not None}
    maps = {name: TensorMap(addressed(each), (1, 1, *box), 128, 256) for name, each in views.items()}
    if maps["weight"].tensor.shape[1] != problem.batch:
        raise Refusal("the groups share one weight")
    macros = {"ELEMENT": x.element.name, "SUM": "int" if x.is_integer else "float", "SCALING": scaling(weight)}
    header = instruction_header(weight.element.name, x.element.name, *cols)
    scales = {"scales": matrices(a.weight_scales), "up_scales": matrices(a.up_scales)}
    return Part(maps | scales, macros | {"K_MAJOR": k_major}, (header,))


def _gathered_x(a: LinearArgs, tokens: torch.Tensor | None) -> dict[str, Any]:
    """For gathering_loader.cuh."""
    width, k = a.x.element_size(), a.x.shape[-1]
    strides = [(matrices(a.x) or ())[3] * width, *(matrices(a.x_scales) or (0, 0))[-2:]]
    if max(strides) >= 2**31:
        raise Refusal("neighbouring rows of x, or its scales, lie 2³¹ or more apart")
    found = {"x": a.x, "x_scales": a.x_scales, "tokens": tokens, "x_bytes": k * width, "last_k_block": (k - 1) // 128}
    return found | dict(zip(("x_stride", "scale_stride", "scale_step"), strides, strict=True))


def _epilogue(a: LinearArgs, knobs: Knobs) -> Part:
    """ragged_epilogue.cuh."""
    if type_name(a.bias) != type_name(a.up_bias if a.up is not None else a.bias):
        raise Refusal("the biases of gate and up differ in dtype")
    tensors = {name: each.mT for name in ("out", "bias", "up_bias") if (each := getattr(a, name)) is not None}
    in_vectors = a.out.element_size() == 2 and knobs.block_m > 8 and storable(a.out) is not None
    macros = {"OUT": type_name(a.out), "BIAS": type_name(a.bias), "BIASED": a.bias is not None}
    macros |= {"IN_VECTORS": in_vectors, "GATED": a.up is not None, "ACTIVATION": a.activation or "none"}
    return Part({name: matrices(each) for name, each in tensors.items()}, macros)


def _scheduler(problem: Problem, a: LinearArgs, knobs: Knobs, slots: Sorted | None, unswapped: bool) -> Part:
    """grouped_scheduler.cuh. The counts are settled unless the sort may still be running when the grid starts."""
    gated, guesses = a.up is not None, groups_met(problem, problem.m) > NEARLY_ALL * problem.batch
    params = {"counts": a.counts, "cols": problem.m, "group": BAND, "guesses": guesses}
    macros = {"GROUPS": problem.batch, "FILLS": slots is None, "COL_STEP": col_step(knobs.block_m, unswapped)}
    macros["SETTLED"] = slots is not None and (not gated or a.x_scales is not None)
    return Part(params | {"tickets": slots and slots.tickets[int(gated) :]}, macros)


def _tiling(problem: Problem, knobs: Knobs, stage_weight_bytes: int) -> Tiling:
    """With the rows spread evenly."""
    (m, n, k), met = problem.mnk, groups_met(problem, problem.m)
    down, across = cdiv(n, knobs.block_n), met * cdiv(m, met * knobs.block_m)
    step_bytes = across * stage_weight_bytes + m * knobs.block_k * parse(problem.x).bits // 8
    area = (m + met * col_step(knobs.block_m) / 2) * down * knobs.block_n
    return Tiling(down * across, 1 - m * n / area, down * cdiv(k, knobs.block_k) * step_bytes)


def _product(problem: Problem, args: LinearArgs, config: Config, slots: Sorted | None = None) -> list[Launch]:
    (m, n, k), gated, groups = problem.mnk, args.up is not None, problem.batch + (slots is None)
    # It pays for the gated product, whose x has a row for each token and not for each slot.
    interleaves = gated and parse(problem.weight).bits == 4
    args, first = interleaved(args) if interleaves else (args, [])
    knobs, k_major = checked(problem, gated, config), check_in_place(a := stacked_axes(args))
    a, before = realigned(a, "x")
    cols = widths(knobs.block_m, unswapped := unswaps(problem, gated, knobs))
    weights = (
        _decoded_weights(problem, a, knobs) if problem.weight_only else _plain_weights(problem, a, knobs, k_major, cols)
    )
    epilogue, tiling = _epilogue(a, knobs), _tiling(problem, knobs, loaded := weight_bytes(problem, gated, knobs))
    if unswapped and not epilogue.macros["IN_VECTORS"]:
        raise Refusal("with block_m=128, the output's rows must be contiguous, and start on multiples of 16 bytes")
    block, stages = plan_block(
        problem, gated, knobs, kept_bytes(problem, gated, knobs, groups, epilogue.macros["IN_VECTORS"])
    )

    warm_stages = cdiv(WARM_BYTES // (1 + gated), min(tiling.tiles, a.machine.sms * knobs.per_sm) * loaded)
    params = _gathered_x(a, slots.tokens if slots and gated else None)
    params |= {"loaded_bytes": loaded, "warm_terms": warm_stages * knobs.block_k, "weight_shape": {"rows": n, "k": k}}
    macros: dict[str, Any] = {"PROMOTED": promoted(problem, knobs), "GATHERS": gated, "INTERLEAVED": interleaves}
    macros |= {
        "WIDTHS": ",".join(map(str, cols)),
        "UNSWAPS": unswapped,
        "READ_ONCE": m <= problem.batch * knobs.block_m,
    }
    product = shell_launch(
        Path(__file__).with_name("decoded.cu" if problem.weight_only else "plain.cu"),
        "grouped_gemm",
        Geometry(knobs.block_n, knobs.block_m, knobs.block_k, stages),
        block,
        Part({**weights.params, **params}, {**weights.macros, **macros}, weights.generated),
        epilogue,
        scheduler=_scheduler(problem, a, knobs, slots, unswapped),
        include=FOLDERS,
        shape=(1, 1, n, m, k),
        units=(cdiv(n, knobs.block_n), min(m, m // knobs.block_m + groups)),  # at most
        machine=a.machine,
        tiling=tiling,
    )
    return [*first, *before, product]


def _grouped_space(problem: Problem, machine: Machine) -> Space:
    return space(problem, False)


@kernel("grouped_linear", _grouped_space, declines=_declines, priority=30, **ON_HOPPER)
def cuda_grouped(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return _product(problem, args, config)


def _moe_declines(problem: Problem, machine: Machine) -> str:
    return next(filter(None, (_declines(each, machine) for each in moe.products(problem))), "")


def _moe_space(problem: Problem, machine: Machine) -> Space:
    gated, down = moe.products(problem)
    return paired(space(gated, True), space(down, False))


@kernel("moe", _moe_space, declines=_moe_declines, priority=30, **ON_HOPPER)
def cuda_moe(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    def product(step: Problem, given: LinearArgs, slots: Sorted) -> list[Launch]:
        return _product(step, given, of_products(config)[given.up is None], slots)

    return layer(problem, args, cuda_sort, cuda_groups, product)
