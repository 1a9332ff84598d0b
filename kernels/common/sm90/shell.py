"""The host's side of shell.cuh: a launch from a scheduler's counts, a loader and an epilogue."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from workbench.core import CudaFunction, Launch, Machine, TensorMap, Tiling, cdiv
from workbench.ops.linear import LinearArgs

from ..operands import ABSENT, HEADERS, batch_steps, grid, matrices, type_name
from ..tma import addressable, storable
from .block import Block

GROUP_ROWS = 2048  # of tiles walked together: a wave of the largest tiles is then about square


class Part(NamedTuple):
    """A scheduler, a loader or an epilogue."""

    params: Mapping[str, Any]  # the members of its `Params`, by name
    macros: Mapping[str, Any]
    generated: tuple[tuple[str, str], ...] = ()


STATIC = Part({}, {})  # the schedulers of scheduler.cuh need no more than `shell_launch` gives


class Geometry(NamedTuple):
    """Of a tile's outputs and its cluster, as in tile.cuh."""

    tile_rows: int
    tile_cols: int
    tile_k: int
    stages: int
    cluster_rows: int = 1
    cluster_cols: int = 1
    cluster_k: int = 1

    def units(self, rows: int, cols: int) -> tuple[int, int]:
        """Down and across, for a dense output."""
        return cdiv(rows, self.tile_rows * self.cluster_rows), cdiv(cols, self.tile_cols * self.cluster_cols)


def steps(view: torch.Tensor) -> dict[str, int]:
    """A `BatchSteps`."""
    return dict(zip(("outer", "inner"), batch_steps(view), strict=True))


def _access(addend: torch.Tensor | None) -> str:
    """The cheapest `Access` that reads this bias or residual rightly."""
    if addend is None:
        return "absent"
    _, outer, inner, row, col = matrices(addend) or ABSENT
    if outer == inner == 0 and 0 in (row, col):
        return "per_col" if row == 0 else "per_row"
    even = (addend.data_ptr() // addend.element_size(), outer, inner, row, addend.shape[-1])
    return "pairs" if col == 1 and not any((count or 0) % 2 for count in even) else "any"


def operand_map(view: torch.Tensor, k_major: bool, extent: int, depth: int, sharers: int) -> tuple[TensorMap, int]:
    """The map, and the bytes that it brings into a stage."""
    width = view.element_size()
    if not k_major:
        return TensorMap(view, (1, 1, depth // sharers, 64), swizzle=128), cdiv(extent, 64) * 128 * depth
    if sharers == 1:
        # TMA is slow to fill missing rows with zeros. Stale rows will do: they reach only outputs never stored.
        extent = min(extent, view.shape[-2])
    return TensorMap(view, (1, 1, extent // sharers, 128 // width), swizzle=128), extent * width * depth


def output_map(out: torch.Tensor, chunk_cols: int) -> tuple[TensorMap | None, dict[str, Any]]:
    """How chunks reach `out`: along which axis, and by TMA if it can."""
    *_, row_stride, col_stride = out.stride()
    view = storable(out)
    transposed = view is None and (addressable(out.mT) is not None or row_stride < col_stride)
    if transposed:
        view = storable(out.mT)
    box = (chunk_cols, 16) if transposed else (16, chunk_cols)
    line_bytes = box[1] * out.element_size()
    tensor_map = None if view is None else TensorMap(view, (1, 1, *box), swizzle=line_bytes * (line_bytes > 16))
    return tensor_map, {"OUT": type_name(out), "OUT_TRANSPOSED": transposed, "OUT_BY_TMA": view is not None}


def fused_epilogue(args: LinearArgs, block: Block, transposed: bool) -> Part:
    """epilogue.cuh. If `transposed`, the output's columns are the kernel's rows."""
    given = {"out": args.out, "bias": args.bias, "up_bias": args.up_bias, "residual": args.residual}
    tensors: dict[str, Any] = {
        name: each.mT if transposed and each is not None else each for name, each in given.items()
    }
    tensor_map, macros = output_map(tensors["out"], block.chunk_cols)
    for name in ("bias", "up_bias", "residual"):
        macros |= {name.upper(): type_name(tensors[name]), f"{name.upper()}_ACCESS": _access(tensors[name])}
    params = {name: matrices(tensor) for name, tensor in tensors.items()}
    return Part(
        {"map": tensor_map, **params, "out_scale": args.out_scale, "alpha": args.alpha, "beta": args.beta},
        macros | {"ACTIVATION": args.activation or "none"},
    )


def shell_launch(
    source: Path,
    name: str,
    geometry: Geometry,
    block: Block,
    loader: Part,
    epilogue: Part,
    *,
    shape: tuple[int, ...],
    units: tuple[int, int],
    splits: int = 1,
    scheduler: Part = STATIC,
    include: tuple[Path, ...] = (),
    machine: Machine,
    tiling: Tiling,
) -> Launch:
    """`shape` is the output's outer and inner batch, rows and columns, and then K. `units` are down and across."""
    (outer, inner, rows, cols, k), (down, across) = shape, units
    count = down * across * inner * outer * splits
    cluster = geometry.cluster_rows * geometry.cluster_cols * geometry.cluster_k
    grid(2 * count * cluster)  # the kernel counts units in 32 bits, one stride past the last
    # A cluster that splits K reuses its stages for the sum, so it cannot run on into a next unit.
    persistent = geometry.cluster_k == 1
    clusters = min(count, max(1, machine.sms * block.per_sm // cluster)) if persistent else count
    schedule = {"units": count, "rows": down, "cols": across, "inner_batch": inner, "outer_batch": outer}
    schedule |= {"splits": splits, "k_tiles": cdiv(k, geometry.tile_k)}
    schedule["group"] = min(down, cdiv(GROUP_ROWS, geometry.tile_rows * geometry.cluster_rows))
    params = {"operands": loader.params, "output": epilogue.params, "schedule": {**schedule, **scheduler.params}}
    layout = geometry._asdict() | block._asdict() | {"threads": block.threads}
    return Launch(
        CudaFunction(source, name, HEADERS + include, loader.generated),
        (clusters * cluster,),
        ({**params, "shape": {"rows": rows, "cols": cols, "k": k}},),
        {
            **{knob.upper(): value for knob, value in layout.items()},
            **loader.macros,
            **epilogue.macros,
            **scheduler.macros,
        },
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        overlap=True,
        persistent_cluster=cluster if persistent else 0,
        tiling=tiling,
    )
