"""The host's side of direct_loader.cuh."""

from typing import NamedTuple

import torch

from workbench.core import Refusal, TensorMap
from workbench.formats import Format

from ..operands import ABSENT, matrices
from ..tiles.parts import Geometry, Part, scaling
from .shell import operand_map, steps
from .wgmma import instruction_header


class Direct(NamedTuple):
    """An operand that TMA can address."""

    view: torch.Tensor
    k_major: bool  # else the view is [..., K, rows]
    form: Format
    scales: torch.Tensor | None = None


def _in_vectors(scales: torch.Tensor | None) -> bool:
    """Whether the scales of four steps along K load as one."""
    tensor, *strides, along_k = matrices(scales) or ABSENT
    return along_k == 1 and tensor.data_ptr() % 16 == 0 and not any(stride % 4 for stride in strides)


def direct_loader(
    geometry: Geometry, a: Direct, b: Direct, up: Direct | None = None, promoted: bool = False, splits: int = 1
) -> Part:
    map_a, a_bytes = operand_map(a.view, a.k_major, geometry.tile_rows, geometry.tile_k, geometry.cluster_cols)
    map_b, b_bytes = operand_map(b.view, b.k_major, geometry.tile_cols, geometry.tile_k, geometry.cluster_rows)
    if up and up.view.shape != b.view.shape:
        raise Refusal("gate and up are broadcast along different batch axes")
    halves, k = 2 if up else 1, a.view.shape[-1 if a.k_major else -2]
    vectors = (scaling(a.form), scaling(b.form)) == ("group", "block") and k % (512 * splits * geometry.cluster_k) == 0
    vectors = vectors and all(_in_vectors(each.scales) for each in (a, b, up or b))
    params = {
        "a": map_a,
        "b": map_b,
        "up": TensorMap(up.view, map_b.box, map_b.swizzle) if up else None,
        "a_scales": matrices(a.scales),
        "b_scales": matrices(b.scales),
        "up_scales": matrices(up.scales) if up else None,
        "a_steps": steps(a.view),
        "b_steps": steps(b.view),
        "last_k_block": (k - 1) // 128,
        "loaded_bytes": a_bytes + halves * b_bytes,
    }
    macros = {
        "ELEMENT": a.form.element.name,
        "SUM": "int" if a.form.is_integer else "float",
        "WIDTHS": halves * geometry.tile_cols,
        "PROMOTED": promoted,
        "FACTORS": "VectorFactors" if vectors else "StridedFactors",
        "GATED": up is not None,
        "A_SCALING": scaling(a.form),
        "B_SCALING": scaling(b.form),
        "A_K_MAJOR": a.k_major,
        "B_K_MAJOR": b.k_major,
    }
    instruction = instruction_header(a.form.element.name, b.form.element.name, halves * geometry.tile_cols)
    return Part(params, macros, (instruction,))
