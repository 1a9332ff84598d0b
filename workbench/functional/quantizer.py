"""wb.quantize."""

import math

import torch

from ..formats import ScaleOptions, reference
from .checks import FLOATS, check_tensor
from .codes import pack
from .qtensor import QTensor, block_values, integers, quantized_format, stored_scales
from .scaling import quantize_plain, quantize_to_stored
from .watched import is_plain, tied

# As in checkpoints, narrow codes have scales of the tensor's own dtype.
NARROW_OPTIONS = {
    dtype: ScaleOptions(dtype, max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, reference.PLAIN.floor))
    for dtype in FLOATS
}


def check_scale(argument: str, scale: object) -> None:
    """A tensor's values are not read, since that would wait for the GPU."""
    if isinstance(scale, (int, float)) and not 0 < scale < math.inf:
        raise ValueError(f"{argument} is {scale}; it must be positive and finite")


def quantize(
    tensor: torch.Tensor,
    format: str,
    scale: torch.Tensor | float | None = None,
    *,
    zeros: torch.Tensor | int | None = None,
) -> QTensor:
    """Rounds to the nearest code, saturating. Blocks run along the last axis, or the last two.

    Each block's scale comes from its largest magnitude, unless `scale` gives one for all, or one for each.
    Beside `scale`, `zeros` may give an asymmetric format's zero points in the same way.
    """
    check_tensor("tensor", tensor)
    form = quantized_format(format)
    options = NARROW_OPTIONS[tensor.dtype] if form.bits < 8 else reference.PLAIN
    has_kernel = zeros is None and (form.is_integer or form.is_plain_byte)
    if has_kernel and scale is None and is_plain((tensor,)):  # activations come this way, so host time counts
        return QTensor(
            reference.Quantized(*quantize_plain(tensor, form, None, options)), form, tensor.dtype, tensor.shape
        )
    check_scale("scale", scale)
    given = None if scale is None else stored_scales(block_values("scale", scale, form, tensor), form)
    values, scales = tensor.detach(), None if given is None else given.detach()
    if zeros is not None:
        if scale is None or not form.asym:
            raise ValueError(f"zeros is given; it needs a scale beside it and an /asym format, and this is {form.name}")
        zeros = integers("zeros", block_values("zeros", zeros, form, tensor), form)
    if has_kernel:
        stored = quantize_to_stored(values, form, scales, options)
    else:
        stored = reference.quantize(values, form, scales, options, zeros)
        stored = stored._replace(codes=pack(stored.codes, form.bits)) if form.bits < 8 else stored
    return QTensor(stored._replace(scales=tied(stored.scales, tensor, given)), form, tensor.dtype, tensor.shape)
