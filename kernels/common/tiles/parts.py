"""The host's side of the parts that either shell can have."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from workbench.core import Problem, TensorMap, cdiv
from workbench.formats import Format, parse
from workbench.ops.linear import LinearArgs

from ..operands import ABSENT, matrices, type_name
from ..tma import addressable, storable

SCALINGS = {(0, 0): "tensor", (1, 0): "row", (1, 128): "group", (128, 128): "block"}
GROUP_ROWS = 2048  # of tiles walked together: a wave of the largest tiles is then about square


class Part(NamedTuple):
    """A scheduler, a loader or an epilogue."""

    params: Mapping[str, Any]  # the members of its `Params`, by name
    macros: Mapping[str, Any]
    generated: tuple[tuple[str, str], ...] = ()


STATIC = Part({}, {})  # the schedulers of scheduler.cuh need no more than `parameters` gives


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


def scaling(form: Format) -> str:
    """The device code's `Scaling`; empty if it has none for this format."""
    return SCALINGS.get((form.block_rows, form.block_cols), "") if form.quantized or form.block_rows else "none"


def check_scales(problem: Problem) -> str:
    """For a loader that makes x's rows the columns."""
    x, weight = parse(problem.x), parse(problem.weight)
    if scaling(x) in ("", "block") or not scaling(weight) or (x.quantized and not weight.is_plain_byte):
        return f"it takes scales per tensor, row and g128, and for the weight 128x128; not {x.name} by {weight.name}"
    return ""


def _access(addend: torch.Tensor | None) -> str:
    """The cheapest `Access` that reads this bias or residual rightly."""
    if addend is None:
        return "absent"
    _, outer, inner, row, col = matrices(addend) or ABSENT
    if outer == inner == 0 and 0 in (row, col):
        return "per_col" if row == 0 else "per_row"
    even = (addend.data_ptr() // addend.element_size(), outer, inner, row, addend.shape[-1])
    return "pairs" if col == 1 and not any((count or 0) % 2 for count in even) else "any"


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
    return tensor_map, {"OUT": type_name(out), "OUT_TRANSPOSED": transposed, "OUT_ALIGNED": view is not None}


def fused_epilogue(args: LinearArgs, chunk_cols: int, transposed: bool) -> Part:
    """epilogue.cuh. If `transposed`, the output's columns are the kernel's rows."""
    given = {"out": args.out, "bias": args.bias, "up_bias": args.up_bias, "residual": args.residual}
    tensors: dict[str, Any] = {
        name: each.mT if transposed and each is not None else each for name, each in given.items()
    }
    tensor_map, macros = output_map(tensors["out"], chunk_cols)
    for name in ("bias", "up_bias", "residual"):
        macros |= {name.upper(): type_name(tensors[name]), f"{name.upper()}_ACCESS": _access(tensors[name])}
    params = {name: matrices(tensor) for name, tensor in tensors.items()}
    numbers = {"out_scale": args.out_scale, "alpha": args.alpha, "beta": args.beta}
    return Part(
        {"map": tensor_map if args.machine.arch == 90 else None, **params, **numbers},
        macros | {"ACTIVATION": args.activation or "none"},
    )


def divisor(value: int) -> dict[str, int]:
    """A `Divisor`, by Granlund and Montgomery's method. Nothing is divided by one of 0."""
    shift = (max(value, 1) - 1).bit_length()
    factor = cdiv(2 ** (31 + shift), max(value, 1))
    return {"value": value, "factor": factor - 2**32, "shift": shift}  # integers are packed as signed


def parameters(
    geometry: Geometry,
    loader: Part,
    epilogue: Part,
    scheduler: Part,
    shape: tuple[int, ...],
    units: tuple[int, int],
    splits: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A shell's `Params`, and its macros.

    `shape` is the output's outer and inner batch, rows and columns, and then K. `units` are down and across.
    """
    (outer, inner, rows, cols, k), (down, across) = shape, units
    band = max(1, min(down, cdiv(GROUP_ROWS, geometry.tile_rows * geometry.cluster_rows)))
    each, longer = divmod(cdiv(k, geometry.tile_k), splits * geometry.cluster_k)
    schedule: dict[str, Any] = {"units": down * across * inner * outer * splits, "rows": down, "cols": across}
    schedule |= {"per_matrix": divisor(down * across), "inner_batch": divisor(inner), "outer_batch": divisor(outer)}
    schedule["bands"] = {"units": divisor(band * across), "rows": divisor(band), "last_rows": divisor(down % band)}
    schedule["k_tiles"] = {"each": each, "longer": longer}
    params = {"operands": loader.params, "output": epilogue.params, "schedule": {**schedule, **scheduler.params}}
    macros = {knob.upper(): value for knob, value in geometry._asdict().items()}
    return params | {"shape": {"rows": rows, "cols": cols, "k": k}}, {
        **macros,
        **loader.macros,
        **epilogue.macros,
        **scheduler.macros,
    }
