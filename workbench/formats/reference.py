"""The definition of every quantized format, in plain PyTorch. The GPU quantizers equal it bit for bit.

All arithmetic is fp32. A scale comes from its block's finite values, is rounded to its own dtype, and then divides.
NaN and infinity become FP8's NaN. Other elements have none, so there the block's scale becomes NaN.
A code stops short of a value that the tensor's dtype could not hold.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .names import Format
from .scale_rules import Extremes, ScaleOptions

SLAB = {"cpu": 2**20, "cuda": 2**23}  # the values that are held in fp32 at once
# The largest fp32 values that stay finite when they are rounded to each dtype.
CEILINGS = {torch.float16: 65519.0, torch.bfloat16: 3.396e38, torch.float32: 3.4028e38}


PLAIN = ScaleOptions()


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None  # a second level, as NVFP4 has: of shape (), or with one for each row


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


def reach(steps: torch.Tensor, form: Format, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and the greatest of the element's values that `dtype` can hold, with each of these scales."""
    most = (steps.new_full((), CEILINGS[dtype]) / steps.abs()).nan_to_num(0)
    # Machines differ in the sign that they give to a value clamped between -0 and 0.
    return form.element.neighbours(-most)[1] - 2.0**-126, form.element.neighbours(most)[0] + 2.0**-126


def _dithered(scaled: torch.Tensor, form: Format, draws: torch.Tensor) -> torch.Tensor:
    """Either neighbour, with chances that make the mean exact."""
    below, above = form.element.neighbours(scaled)
    return torch.where(draws * (above - below) < scaled - below, above, below)


def _slabs(tensor: torch.Tensor, form: Format) -> Iterator[tuple[Any, Any]]:
    """Indices of a few rows of the tensor at a time, and of their blocks, so that fp32 temporaries stay small."""
    most = SLAB.get(tensor.device.type, 0)
    if torch.compiler.is_compiling() or not 0 < most < tensor.numel() or tensor.dim() < 2:
        yield ..., ...
        return
    rows, height = tensor.shape[-2], form.block_rows or 1
    step = max(1, most * rows // tensor.numel() // height) * height
    for start in range(0, rows, step):
        blocks = slice(start // height, (start + step) // height) if form.block_rows else slice(None)
        yield (..., slice(start, start + step), slice(None)), (..., blocks, slice(None))


def _is_lost(values: torch.Tensor, options: ScaleOptions) -> torch.Tensor:
    return values.isnan() if options.saturate_infinity else ~values.isfinite()


def _extremes(tensor: torch.Tensor, form: Format, options: ScaleOptions) -> Extremes:
    shape = form.scale_shape(tuple(tensor.shape))
    found = Extremes(*(tensor.new_zeros(shape, dtype=torch.float32) for _ in range(3)))
    for rows, blocks in _slabs(tensor, form):
        finite = (values := tensor[rows].float()).nan_to_num(0, 0, 0)
        for held, each in zip(found, (finite, -finite, _is_lost(values, options).float()), strict=True):
            held[blocks] = held[blocks].maximum(_block_max(each, form).abs())  # abs, against -0
    return found


def tensor_scale_of(tensor: torch.Tensor, form: Format) -> Any:
    return form.rule.scales(_extremes(tensor, form, PLAIN), form.element, PLAIN)[1]


def quantize(
    tensor: torch.Tensor,
    form: Format,
    scales: torch.Tensor | None = None,
    options: ScaleOptions = PLAIN,
    zeros: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
    draws: torch.Tensor | None = None,
) -> Quantized:
    """`scales` and `zeros`, if given, have the format's scale shape.

    With `draws`, a uniform number below 1 for each value, rounding is stochastic.
    """
    extremes = _extremes(tensor, form, options)
    if scales is None:
        rule = form.rule if draws is None else replace(form.rule, may_clip=False)
        scales, tensor_scale = rule.scales(extremes, form.element, options, tensor_scale)
    divisors = scales.float() if tensor_scale is None else scales.float() * tensor_scale
    if form.asym and zeros is None:
        zeros = (extremes.below / divisors).round().clamp(0, 2**form.bits - 1).to(torch.uint8)
    codes, nan_code = tensor.new_empty(tensor.shape, dtype=torch.uint8), form.element.nan_code
    # FP8 and symmetric int8 have fp32 scales of their own, by which no code can overflow.
    reaches = () if form.is_plain_byte else reach(divisors, form, tensor.dtype)
    for rows, blocks in _slabs(tensor, form):
        shape = tuple((values := tensor[rows].float()).shape)
        steps = spread(divisors[blocks], form, shape)
        offsets = None if zeros is None else spread(zeros[blocks], form, shape)
        scaled = values / steps if draws is None else _dithered(values / steps, form, draws[rows])
        scaled = scaled.clamp(*(spread(each[blocks], form, shape) for each in reaches)) if reaches else scaled
        found = form.element.encode(scaled, offsets).view(torch.uint8)
        codes[rows] = found if nan_code is None else found.masked_fill(_is_lost(values, options), nan_code)
    if nan_code is None:
        scales = scales.float().masked_fill(extremes.lost > 0, math.nan).to(scales.dtype)
    return Quantized(codes.view(form.dtype), scales.contiguous(), zeros, tensor_scale)


def dequantize(quantized: Quantized, form: Format, dtype: torch.dtype) -> torch.Tensor:
    """(code - zero) · scale, in fp32, or in float64 if that is asked for."""
    codes, scales, zeros, tensor_scale = quantized
    exact = torch.promote_types(dtype, torch.float32)

    def values_of(rows: Any, blocks: Any) -> torch.Tensor:
        values, steps = form.element.decode(codes[rows]).to(exact), scales[blocks].float().to(exact)
        if zeros is not None:
            values = values - spread(zeros[blocks], form, tuple(values.shape))
        if tensor_scale is not None:
            steps = steps * (tensor_scale[blocks] if tensor_scale.dim() else tensor_scale)
        return (values * spread(steps, form, tuple(values.shape))).to(dtype)

    slabs = list(_slabs(codes, form))
    if len(slabs) == 1 or tuple(scales.shape) != form.scale_shape(tuple(codes.shape)):  # as when they are broadcast
        return values_of(..., ...)
    values = codes.new_empty(codes.shape, dtype=dtype)
    for rows, blocks in slabs:
        values[rows] = values_of(rows, blocks)
    return values
