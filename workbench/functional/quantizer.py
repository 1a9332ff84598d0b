"""wb.quantize."""

import math

import torch

from ..core.problem import check_one_of
from ..formats import reference
from .checks import check_tensor
from .codes import pack
from .qtensor import QTensor, block_values, checked_tensor_scale, integers, quantized_format, stored_scales
from .scaling import quantize_any, quantize_plain, quantize_to_stored
from .watched import is_plain, tied

ROUNDINGS = ("nearest", "stochastic")


def check_scale(argument: str, scale: object) -> None:
    """A tensor's values are not read, since that would wait for the GPU."""
    if isinstance(scale, (int, float)) and not 0 < scale < math.inf:
        raise ValueError(f"{argument} is {scale}; it must be positive and finite")


def _draws(rounding: str, generator: object, like: torch.Tensor) -> torch.Tensor | None:
    check_one_of("rounding", rounding, ROUNDINGS)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}; it must be a torch.Generator")
    if generator is not None and rounding == "nearest":
        raise ValueError("generator is given, but only rounding='stochastic' has a use for it")
    if rounding == "nearest":
        return None
    device = like.device if generator is None else generator.device
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device=device).to(like.device)


def quantize(
    tensor: torch.Tensor,
    format: str,
    scale: torch.Tensor | float | None = None,
    *,
    zeros: torch.Tensor | int | None = None,
    tensor_scale: torch.Tensor | float | None = None,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
) -> QTensor:
    """Rounds to the nearest code, saturating. Blocks run along the last axis, or the last two.

    Each block's scale comes from its largest magnitude, unless `scale` gives one for all, or one for each. Beside
    `scale`, `zeros` may give an asymmetric format's zero points in the same way. `tensor_scale` fixes the second level
    over e4m3 scales. With `rounding="stochastic"`, a value goes to either neighbour, and is right on average. Its draws
    come from `generator`. `format` is a name such as "int4/g128", "e4m3/row" or "nvfp4".
    """
    check_tensor("tensor", tensor)
    form, draws = quantized_format(format), _draws(rounding, generator, tensor)
    options, is_usual = form.options(tensor.dtype), zeros is None and tensor_scale is None and draws is None
    has_kernel = is_usual and (form.is_plain_integer or form.is_plain_byte) and form.rule.dtype is None
    if has_kernel and scale is None and is_plain((tensor,)):  # activations come this way, so host time counts
        return QTensor(
            reference.Quantized(*quantize_plain(tensor, form, None, options)), form, tensor.dtype, tensor.shape
        )
    check_scale("scale", scale)
    check_scale("tensor_scale", tensor_scale)
    tensor_scale = checked_tensor_scale(tensor_scale, form, tensor, by_row=False)
    given = None if scale is None else stored_scales(block_values("scale", scale, form, tensor), form)
    values, scales = tensor.detach(), None if given is None else given.detach()
    if zeros is not None:
        if scale is None or not form.asym:
            raise ValueError(f"zeros is given; it needs a scale beside it and an /asym format, and this is {form.name}")
        zeros = integers("zeros", block_values("zeros", zeros, form, tensor), form)
    if has_kernel:
        stored = quantize_to_stored(values, form, scales, options)
    elif tensor.is_cuda and scale is None and tensor.numel() and not form.per_tensor and is_plain((values,)):
        stored = quantize_any(values, form, options, tensor_scale, draws)
    else:
        stored = reference.quantize(values, form, scales, options, zeros, tensor_scale, draws)
        stored = stored._replace(codes=pack(stored.codes, form.bits)) if form.bits < 8 else stored
    return QTensor(stored._replace(scales=tied(stored.scales, tensor, given)), form, tensor.dtype, tensor.shape)
