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

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, TensorMap, cdiv, kernel
from workbench.formats import parse
from workbench.formats.packing import UNIT
from workbench.ops import moe
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs

from ..common.operands import matrices
from ..common.sm90.shell import shell_launch, steps
from ..common.sm90.wgmma import instruction_header, register_instruction_header
from ..common.tiles.parts import Geometry, Part, scaling
from ..quantize.groups import cuda_groups
from ..weight_only import mixed_block
from ..weight_only.operands import (
    addressed,
    blocks_of,
    code_maps,
    format_macros,
    realigned,
)
from .hopper_block import Knobs, checked, col_step, kept_bytes, plan_block, promoted, unswaps, weight_bytes, widths
from .hopper_space import space
from .interleave import interleaved
from .knobs import of_products, paired
from .layer import layer, stacked_axes
from .operands import FORMATS, check_in_place
from .parts import declines, grouped_scheduler, grouped_tiling, layer_declines, ragged_epilogue
from .sort import Sorted, cuda_sort

FOLDERS = (Path(__file__).parents[1] / "weight_only",)
MOST_INTERLEAVED = 48  # block_m, up to which cheaper decoding in the down product repays the gated one's narrow stores
WARM_BYTES = 12 << 20  # of the weights, fetched into L2 while the previous grid ends


def _takes_words(problem: Problem) -> bool:
    """Whether `WordReader` can decode these weights."""
    form = parse(problem.weight)
    return form.bits == 4 and (form.is_integer or form.element.name == "e2m1") and form.block_cols % UNIT == 0


def _decoded_weights(problem: Problem, a: LinearArgs, knobs: Knobs) -> Part:
    """decoded.cu."""
    line = knobs.block_k * parse(problem.weight).bits // 8
    codes, up = code_maps(a, knobs.block_n, line, 256 if knobs.block_m <= 32 else 128)
    params = {"codes": codes, "up_codes": up, **blocks_of(problem, a), "code_steps": steps(codes.tensor)}
    macros = format_macros(problem, a, fed=not promoted(problem, knobs))
    macros["BATCH"] = mixed_block.batch(problem, knobs.as_mixed)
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


def _product(
    problem: Problem, args: LinearArgs, config: Config, slots: Sorted | None = None, inner_interleaved: bool = False
) -> list[Launch]:
    """An interleaved copy of x pays for the gated product, which has a row for each token and not for each slot."""
    (m, n, k), gated, groups = problem.mnk, args.up is not None, problem.batch + (slots is None)
    interleaves = _takes_words(problem) if gated else inner_interleaved
    args, first = interleaved(args) if gated and interleaves else (args, [])
    knobs, k_major = checked(problem, gated, config), check_in_place(a := stacked_axes(args))
    a, before = realigned(a, "x")
    cols = widths(knobs.block_m, unswapped := unswaps(problem, gated, knobs))
    weights = (
        _decoded_weights(problem, a, knobs) if problem.weight_only else _plain_weights(problem, a, knobs, k_major, cols)
    )
    epilogue = ragged_epilogue(a, knobs.block_m, interleaves=gated and inner_interleaved)
    loaded = weight_bytes(problem, gated, knobs)
    tiling = grouped_tiling(problem, knobs[:3], col_step(knobs.block_m), loaded)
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
        scheduler=grouped_scheduler(problem, a, col_step(knobs.block_m, unswapped), slots),
        include=FOLDERS,
        shape=(1, 1, n, m, k),
        units=(cdiv(n, knobs.block_n), min(m, m // knobs.block_m + groups)),  # at most
        machine=a.machine,
        tiling=tiling,
    )
    return [*first, *before, product]


def _grouped_space(problem: Problem, machine: Machine) -> Space:
    return space(problem, False)


@kernel("grouped_linear", _grouped_space, declines=declines, priority=30, archs=(90,), needs="an sm_90 GPU", **FORMATS)
def cuda_grouped(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return _product(problem, args, config)


def _moe_space(problem: Problem, machine: Machine) -> Space:
    gated, down = moe.products(problem)
    return paired(space(gated, True), space(down, False))


@kernel("moe", _moe_space, declines=layer_declines, priority=30, archs=(90,), needs="an sm_90 GPU", **FORMATS)
def cuda_moe(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    configs = of_products(config)
    inner_interleaved = _takes_words(problem) and configs[0].get("block_m", 0) <= MOST_INTERLEAVED

    def product(step: Problem, given: LinearArgs, slots: Sorted) -> list[Launch]:
        return _product(step, given, configs[given.up is None], slots, inner_interleaved)

    return layer(problem, args, cuda_sort, cuda_groups, product)
