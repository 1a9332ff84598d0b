"""How tensors enter and leave the Hopper kernels: tensor maps, and the epilogue's addends."""

from typing import Any

import torch

from workbench.core import TensorMap, cdiv
from workbench.ops.linear import LinearArgs

from .operands import ABSENT, matrices, members, type_name
from .tma import addressable, storable

GROUP_ROWS = 2048  # of tiles walked together: a wave of the largest tiles is then about square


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


def addends(args: LinearArgs, transposed: bool) -> tuple[list[Any], dict[str, str]]:
    """The members of the device code's three `Addend`s, and the macros for their types."""
    given = {"BIAS": args.bias, "UP_BIAS": args.up_bias, "RESIDUAL": args.residual}
    given = {name: tensor.mT if transposed and tensor is not None else tensor for name, tensor in given.items()}
    macros = {name: type_name(tensor) for name, tensor in given.items()}
    return members(*given.values()), macros | {f"{name}_ACCESS": _access(tensor) for name, tensor in given.items()}
