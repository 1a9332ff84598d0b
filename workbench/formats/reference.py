"""The definition of every quantized format, in plain PyTorch. The GPU quantizers equal it bit for bit.

All arithmetic is fp32. A scale comes from its block's finite values, is rounded to its own dtype, and then divides.
NaN and infinity become FP8's NaN. Other elements have none, so there the block's scale becomes NaN.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .names import Format

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP8_NAN = 0x7F


class Rule(NamedTuple):
    """How scales are made, beyond what the format says."""

    scale_dtype: torch.dtype = torch.float32
    floor: float = 2.0**-126  # so that a block of zeros has a scale that can divide
    saturate_infinity: bool = False


PLAIN = Rule()


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None  # NVFP4's second level


def in_blocks(matrices: torch.Tensor, form: Format) -> torch.Tensor:
    """As [..., blocks down, height, blocks across, width], padded with zeros."""
    rows, cols = matrices.shape[-2:]
    height, width = min(form.block_rows or rows, rows), min(form.block_cols or cols, cols)
    padded = F.pad(matrices, (0, -cols % width, 0, -rows % height))
    return padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def _block_max(values: torch.Tensor, form: Format) -> torch.Tensor:
    """The largest of each block and 0."""
    shape = form.scale_shape(tuple(values.shape))
    if values.numel() == 0:
        return values.new_zeros(shape)
    if form.per_tensor:
        return values.amax().clamp_min(0).reshape(shape)
    return in_blocks(torch.atleast_2d(values), form).amax((-3, -1)).clamp_min(0).reshape(shape)


def spread(blocks: torch.Tensor, form: Format, shape: tuple[int, ...]) -> torch.Tensor:
    """One value for each block, made to broadcast against the tensor."""
    for axis, size in ((-1, form.block_cols), (-2, form.block_rows))[: len(shape)]:
        if size > 1 and blocks.shape[axis] != 1:
            blocks = blocks.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return blocks


def _divide(values: torch.Tensor, number: float) -> torch.Tensor:
    # On a GPU, torch would multiply by the reciprocal of a Python number.
    return values / values.new_full((), number)


def encode(scaled: torch.Tensor, form: Format, zeros: torch.Tensor | float) -> torch.Tensor:
    if form.is_integer:
        lowest = 0 if form.asym else -form.largest - 1
        return (scaled.nan_to_num(0).round() + zeros).clamp(lowest, lowest + 2**form.bits - 1).to(form.dtype)
    if form.element == "e2m1":
        size, codes = scaled.abs(), scaled.signbit().to(torch.uint8) * 8
        for code in range(1, 8):
            halfway = (E2M1_VALUES[code - 1] + E2M1_VALUES[code]) / 2
            codes += (size > halfway) if code % 2 else (size >= halfway)  # a tie goes to the even code
        return codes
    # Clamped first: whether torch's cast saturates depends on its version.
    return scaled.clamp(-form.largest, form.largest).to(form.dtype)


def decode(codes: torch.Tensor, form: Format) -> torch.Tensor:
    if form.element != "e2m1":
        return codes.float()
    # E2M1_VALUES by arithmetic: a table's copy to the GPU cannot be captured in a graph.
    index = (codes & 7).float()
    size = index / 2 + (index - 4).relu() / 2 + (index - 6).relu()
    return torch.where(codes >= 8, -size, size)


def _dynamic_scales(finite: torch.Tensor, form: Format, rule: Rule) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The blocks' scales, and NVFP4's scale of those."""
    if form.asym:
        # Halved first, since the range itself can overflow.
        reach = _block_max(finite, form) / 2 + _block_max(-finite, form) / 2
        return _divide(reach, (2**form.bits - 1) / 2).clamp_min(rule.floor).to(rule.scale_dtype), None
    largest = _block_max(finite.abs(), form)
    if form.name.startswith("mx"):
        # OCP's rule: floor(log2(largest)) less the element's top exponent, read from the bits.
        exponents = (largest.view(torch.int32) >> 23) - int(math.log2(form.largest))
        return exponents.clamp(0, 254).to(torch.uint8).view(torch.float8_e8m0fnu), None
    if form.name == "nvfp4":
        overall = _divide(F.pad(largest.flatten(), (0, 1)).amax(), 6 * 448).clamp_min(2.0**-117)
        return (largest / (6 * overall)).clamp(2.0**-9, 448).to(torch.float8_e4m3fn), overall
    return _divide(largest, form.largest).clamp_min(rule.floor).to(rule.scale_dtype), None


def quantize(
    tensor: torch.Tensor,
    form: Format,
    scales: torch.Tensor | None = None,
    rule: Rule = PLAIN,
    zeros: torch.Tensor | None = None,
) -> Quantized:
    """`scales` and `zeros`, if given, have the format's scale shape."""
    values, shape = tensor.float(), tuple(tensor.shape)
    lost = values.isnan() if rule.saturate_infinity else ~values.isfinite()
    finite = values.nan_to_num(0, 0, 0)
    tensor_scale = None
    if scales is None:
        scales, tensor_scale = _dynamic_scales(finite, form, rule)
    divisors = scales.float() if tensor_scale is None else scales.float() * tensor_scale
    if form.asym and zeros is None:
        zeros = (_block_max(-finite, form) / divisors).round().clamp(0, 2**form.bits - 1).to(torch.uint8)
    codes = encode(values / spread(divisors, form, shape), form, 0.0 if zeros is None else spread(zeros, form, shape))
    if codes.is_floating_point():
        codes = codes.view(torch.uint8).masked_fill(lost, FP8_NAN).view(form.dtype)
    else:
        scales = scales.float().masked_fill(_block_max(lost.float(), form) > 0, math.nan).to(scales.dtype)
    return Quantized(codes.contiguous(), scales.contiguous(), zeros, tensor_scale)


def dequantize(quantized: Quantized, form: Format, dtype: torch.dtype) -> torch.Tensor:
    """(code - zero) · scale, in fp32, or in float64 if that is asked for."""
    codes, scales, zeros, tensor_scale = quantized
    exact, shape = torch.promote_types(dtype, torch.float32), tuple(codes.shape)
    values, scales = decode(codes, form).to(exact), scales.float().to(exact)
    if zeros is not None:
        values = values - spread(zeros, form, shape)
    if tensor_scale is not None:
        scales = scales * tensor_scale
    return (values * spread(scales, form, shape)).to(dtype)
