"""A search of each block's range: to clip its few largest values can pay."""

from dataclasses import dataclass

import torch

from ...formats import Format, parse, reference
from ...formats.reference import Quantized
from ...functional import QTensor
from .aims import Aim
from .method import Rounder
from .moments import Moments

SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74, 0.68, 0.6, 0.5)


def best_blocks(weight: torch.Tensor, aim: Aim, dtype: torch.dtype, importance: torch.Tensor | float) -> Quantized:
    """The scales and zero points that lose least, with each column's error weighted. Its codes are of no use."""
    form: Format = parse(aim.format)
    options = form.options(dtype)

    def losses(parts: Quantized) -> torch.Tensor:
        errors = reference.dequantize(parts, form, torch.float32).sub_(weight)
        return reference.in_blocks(errors.square_().mul_(importance), form).sum((1, 3))

    best = reference.quantize(weight, form, None, options, None, aim.tensor_scale)
    least = torch.full(best.scales.shape, torch.inf, device=weight.device)
    for shrink in SHRINKS if form.is_integer or form.bits < 8 else ():
        scales, zeros, second = reference.quantize(weight * shrink, form, None, options, None, best.tensor_scale)[1:]
        loss = losses(reference.quantize(weight, form, scales, options, zeros, second))
        better, least = loss < least, loss.minimum(least)
        zeros = None if zeros is None or best.zeros is None else zeros.where(better, best.zeros)
        best = best._replace(scales=scales.float().where(better, best.scales.float()).to(scales.dtype), zeros=zeros)
    return best


@dataclass(frozen=True)
class Clip(Rounder):
    """Rounds to nearest, within the range that loses least. With a calibration, large inputs count for more."""

    def round(self, weight: torch.Tensor, aim: Aim, moments: Moments | None) -> QTensor:
        form, importance = parse(aim.format), moments.hessian.diagonal() if moments and moments.rows else 1.0
        _, scales, zeros, second = best_blocks(weight.float(), aim, weight.dtype, importance)
        return QTensor._packing(
            reference.quantize(weight, form, scales, zeros=zeros, tensor_scale=second), form, weight.dtype
        )
