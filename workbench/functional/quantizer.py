"""wb.quantize."""

import math
from typing import Any

import torch

from ..backends.plan import ALIGNMENT
from ..formats import reference
from . import calls
from .checks import FLOATS, check_tensor
from .codes import pack
from .qtensor import QTensor, block_values, integers, quantized_format, stored_scales
from .scaling import quantize_to_stored, repeater

# As in checkpoints, narrow codes have scales of the tensor's own dtype.
NARROW_RULES = {
    dtype: reference.Rule(dtype, max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, reference.PLAIN.floor))
    for dtype in FLOATS
}


class _NoGradient(torch.autograd.Function):
    """Ties a result to the graph, so that a backward pass fails instead of skipping the tensor."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("quantized tensors and their products have no gradient; detach, or use torch.no_grad()")


def tied(result: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
    needing = [source for source in sources if source is not None and source.requires_grad]
    return _NoGradient.apply(result, *needing) if needing and torch.is_grad_enabled() else result


def check_scale(argument: str, scale: object) -> None:
    """A tensor's values are not read, since that would wait for the GPU."""
    if isinstance(scale, (int, float)) and not 0 < scale < math.inf:
        raise ValueError(f"{argument} is {scale}; it must be positive and finite")


def _is_dense_and_plain(tensor: torch.Tensor) -> bool:
    return calls.is_plain((tensor,)) and tensor.layout is torch.strided and not tensor.is_nested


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
    key = None
    if scale is None and zeros is None and type(format) is str and _is_dense_and_plain(tensor):
        key = format, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT
        if known := calls.known.get(key):  # activations come this way in every step, so host time counts
            return QTensor(known[1](tensor), known[0], tensor.dtype, tensor.shape)
    check_tensor("tensor", tensor)
    form = quantized_format(format)
    check_scale("scale", scale)
    given = None if scale is None else stored_scales(block_values("scale", scale, form, tensor), form)
    values, scales = tensor.detach(), None if given is None else given.detach()
    if zeros is not None:
        if scale is None or not form.asym:
            raise ValueError(f"zeros is given; it needs a scale beside it and an /asym format, and this is {form.name}")
        zeros = integers("zeros", block_values("zeros", zeros, form, tensor), form)
    rule = NARROW_RULES[tensor.dtype] if form.bits < 8 else reference.PLAIN
    if zeros is None and (form.is_integer or form.is_plain_byte):
        stored = quantize_to_stored(values, form, scales, rule)
        if key and (repeat := repeater(values, stored, form, rule)):
            calls.remember(key, (form, repeat))
    else:
        stored = reference.quantize(values, form, scales, rule, zeros)
        stored = stored._replace(codes=pack(stored.codes, form.bits)) if form.bits < 8 else stored
    return QTensor(stored._replace(scales=tied(stored.scales, tensor, given)), form, tensor.dtype, tensor.shape)
