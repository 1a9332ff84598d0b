"""What a format does to one operand, by the reference quantizers."""

import torch

from ..formats import Format, reference
from ..functional import quantize
from ..functional.readonly import plain

TF32_DROPPED_BITS = 13


def cut(tensor: torch.Tensor, form: Format) -> torch.Tensor:
    """For tf32, the bits that the tensor cores read. Every other format leaves the tensor as it is."""
    if form.name != "tf32":
        return tensor
    return (tensor.float().contiguous().view(torch.int32) & -(2**TF32_DROPPED_BITS)).view(torch.float32)


def _parts(tensor: torch.Tensor, form: Format) -> reference.Quantized:
    if form.is_plain_byte:
        return reference.quantize(tensor, form)  # the GPU's bits, with no kernel to compile for each block size
    made = quantize(tensor, form.name)
    return reference.Quantized(plain(made.codes), made.scales, made.zeros, made.tensor_scale)


def rounded(tensor: torch.Tensor, form: Format) -> torch.Tensor:
    """The values that the format keeps, in float64."""
    if not form.quantized:
        return cut(tensor, form).to(form.dtype).double()
    return reference.dequantize(_parts(tensor, form), form, torch.float64)


def _clipped(tensor: torch.Tensor, parts: reference.Quantized, form: Format) -> torch.Tensor:
    """Where a wider range would have given another code. A block's largest value, merely rounded, is not clipped."""
    shape = tuple(tensor.shape)
    scales = parts.scales.float() * (1.0 if parts.tensor_scale is None else parts.tensor_scale)
    scaled = tensor.float() / reference.spread(scales, form, shape)
    return form.element.clips(scaled, None if parts.zeros is None else reference.spread(parts.zeros, form, shape))


def losses(tensor: torch.Tensor, form: Format) -> tuple[torch.Tensor, float, float]:
    """`rounded`, then the shares of all values that were clipped, and that were flushed to zero."""
    if form.quantized:
        parts = _parts(tensor, form)
        kept, clipped = reference.dequantize(parts, form, torch.float64), _clipped(tensor, parts, form)
    else:
        kept = rounded(tensor, form)
        clipped = kept.isinf()
    flushed = (kept == 0) & (tensor != 0)
    return kept, int(clipped.sum()) / tensor.numel(), int(flushed.sum()) / tensor.numel()
