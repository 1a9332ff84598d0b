"""The host's side of product.cu."""

from pathlib import Path
from typing import Any

import torch

from workbench.core import CudaFunction, Launch, Problem, Tiling
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.operands import HEADERS, grid, matrices
from ..common.tiles.parts import STATIC, Geometry, Part, parameters, scaling
from ..weight_only.operands import blocks_of, format_macros, lines
from .block import Knobs, batch, blocks_per_sm, is_decoded, promoted, shared_bytes, widths

FOLDERS = tuple(Path(__file__).parents[1] / name for name in ("weight_only", "experts"))
FUNCTION = CudaFunction(Path(__file__).with_name("product.cu"), "ampere_gemm", HEADERS + FOLDERS)


def _decoded(problem: Problem, a: LinearArgs, knobs: Knobs) -> Part:
    """decoded.cuh."""
    x = parse(problem.x)
    macros = {"WEIGHT": "e4m3" if x.is_fp8 else x.element.name, "BATCH": batch(problem, knobs)}
    macros["READER"] = "ByteReader" if problem.w4a8 else "SharedReader"
    return Part(blocks_of(problem, a), format_macros(problem, a, fed=not promoted(problem, knobs)) | macros)


def _plain(problem: Problem, a: LinearArgs) -> Part:
    """plain.cuh."""
    x, weight = parse(problem.x), parse(problem.weight)
    macros = {"ELEMENT": x.element.name, "WEIGHT": weight.element.name, "BITS": weight.bits}
    macros |= {"SUM": "int" if x.is_integer else "float", "SCALING": scaling(weight), "ALONG_K": problem.scaled_along_k}
    return Part({"scales": matrices(a.weight_scales), "up_scales": matrices(a.up_scales)}, macros)


def _loader(problem: Problem, a: LinearArgs, knobs: Knobs, tokens: torch.Tensor | None) -> Part:
    """loader.cuh, with either kind of weights."""
    own, grouped = _decoded(problem, a, knobs) if is_decoded(problem) else _plain(problem, a), a.counts is not None
    params: dict[str, Any] = {name: lines(getattr(a, name)) for name in ("x", "weight", "up")}
    macros = {"DECODED": is_decoded(problem), "GROUPED": grouped, "GATHERS": tokens is not None}
    macros |= {"GATED": a.up is not None, "PROMOTED": promoted(problem, knobs)}
    return Part(
        {**params, "x_scales": matrices(a.x_scales), "tokens": tokens, **own.params},
        {**own.macros, **macros, "WIDTHS": ",".join(map(str, widths(knobs.block_m) if grouped else [knobs.block_m]))},
    )


def ampere_launch(
    problem: Problem,
    a: LinearArgs,
    knobs: Knobs,
    epilogue: Part,
    *,
    units: tuple[int, int],
    tiling: Tiling,
    scheduler: Part = STATIC,
    tokens: torch.Tensor | None = None,
) -> Launch:
    """The operands are aligned, and have four axes. `units` count tiles along N, and along M."""
    gated, threads = a.up is not None, 128 * knobs.warpgroups
    geometry = Geometry(knobs.block_n, knobs.block_m, knobs.block_k, knobs.stages)
    shape = *a.x.shape[:2], problem.n, problem.m, problem.k
    loader = _loader(problem, a, knobs, tokens)
    params, macros = parameters(geometry, loader, epilogue, scheduler, shape, units, knobs.split_k)
    shared = shared_bytes(problem, gated, knobs)
    macros |= {"CONSUMERS": knobs.warpgroups, "THREADS": threads, "SHARED_BYTES": shared}
    macros["PER_SM"] = blocks_per_sm(problem, a.machine, gated, knobs)
    blocks, overlap = grid(params["schedule"]["units"]), a.machine.arch >= 90
    return Launch(
        FUNCTION, blocks, (params,), macros, threads=threads, shared_bytes=shared, overlap=overlap, tiling=tiling
    )
