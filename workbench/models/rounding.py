"""GPTQ for one weight: each column's rounding error is made up for by the columns still to be rounded."""

import math

import torch

from ..formats import Format, parse, reference
from ..formats.reference import Quantized
from ..functional import QTensor
from .aims import Aim

DAMPING = 0.01  # of the Hessian's mean diagonal
COLUMNS_AT_ONCE = 128
SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74, 0.68, 0.6, 0.5)  # of a block's range; clipping can pay


class Moments:
    """Sums of xᵀ·x and of (exact x − x)ᵀ·x, in units of x's largest value, so that they neither overflow nor vanish."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.hessian = weight.new_zeros((weight.shape[1],) * 2, dtype=torch.float32)
        self.drift: torch.Tensor | None = None
        self._unit = 0.0

    def add(self, x: torch.Tensor, exact: torch.Tensor | None = None) -> None:
        if not x.numel():
            return
        if (unit := 2.0 ** min(max(math.frexp(float(x.abs().amax()))[1], -126), 127)) > self._unit and x.any():
            for sums in (self.hessian, self.drift):
                if sums is not None:
                    sums *= (self._unit / unit) ** 2
            self._unit = unit
        x = x / (unit := self._unit or 1.0)
        self.hessian.addmm_(x.T, x)
        if exact is not None:
            self.drift = torch.zeros_like(self.hessian) if self.drift is None else self.drift
            self.drift.addmm_((exact / unit - x).T, x)

    def are_finite(self) -> bool:
        return all(bool(each.isfinite().all()) for each in (self.hessian, self.drift) if each is not None)


def _best_blocks(
    weight: torch.Tensor, form: Format, dtype: torch.dtype, importance: torch.Tensor, tensor_scale: torch.Tensor | None
) -> Quantized:
    """The scales and zero points that lose least, with each column's error weighted. Its codes are of no use."""
    options = form.options(dtype)
    best = reference.quantize(weight, form, None, options, None, tensor_scale)
    least = torch.full(best.scales.shape, torch.inf, device=weight.device)
    for shrink in SHRINKS if form.is_integer or form.bits < 8 else ():
        _, scales, zeros, second = reference.quantize(weight * shrink, form, None, options, None, best.tensor_scale)
        parts = reference.quantize(weight, form, scales, options, zeros, second)
        rounded = reference.dequantize(parts, form, torch.float32)
        loss = reference.in_blocks((rounded - weight).square_() * importance, form).sum((1, 3))
        better, least = loss < least, loss.minimum(least)
        zeros = None if zeros is None or best.zeros is None else zeros.where(better, best.zeros)
        best = best._replace(scales=scales.float().where(better, best.scales.float()).to(scales.dtype), zeros=zeros)
    return best


def _inverse_factor(hessian: torch.Tensor) -> torch.Tensor:
    """Upper triangular, with factorᵀ · factor the damped inverse."""
    identity = torch.eye(len(hessian), device=hessian.device)
    scale = float(hessian.diagonal().mean()) or 1.0
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):  # fp32 can lose a large matrix's definiteness
        lower, failed = torch.linalg.cholesky_ex((hessian + damping * scale * identity).flip(0, 1))
        if not failed:
            break
    factor: torch.Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    return factor


def round_with_feedback(
    weight: torch.Tensor,
    form: Format,
    hessian: torch.Tensor,
    drift: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> QTensor:
    """`hessian` is xᵀ·x. `drift` is (exact x − x)ᵀ·x, where x carries the errors of layers before this one.

    Columns go in order of their inputs' size (act-order). Groups are fixed beforehand, so each stays a run along K.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True)
    back, factor = order.argsort(), _inverse_factor(hessian[order][:, order])
    target = weight.float()
    if drift is not None:
        # By least squares, the weight that gives the exact outputs from the inputs that it will really get.
        target = target + ((target @ drift)[:, order] @ factor.T @ factor)[:, back]
    _, scales, zeros, tensor_scale = _best_blocks(
        target, form, weight.dtype, factor.diagonal()[back] ** -2, tensor_scale
    )

    def by_column(blocks: torch.Tensor) -> torch.Tensor:
        return reference.spread(blocks, form, tuple(weight.shape)).expand(weight.shape).T[order].contiguous()

    columns = target.T[order].contiguous()
    steps = by_column(scales.float() * (1 if tensor_scale is None else tensor_scale))
    offsets = [None] * len(order) if zeros is None else by_column(zeros)
    least, most = reference.reach(steps, form, weight.dtype)
    codes, shares = torch.empty_like(columns, dtype=form.dtype), factor / factor.diagonal()[:, None]
    for start in range(0, len(order), COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, len(order))
        for place in range(start, end):
            column, step, offset = columns[place], steps[place], offsets[place]
            codes[place] = rounded = form.element.encode((column / step).clamp_(least[place], most[place]), offset)
            values = form.element.decode(rounded)
            column.addcmul_(values if offset is None else values - offset, step, value=-1)  # now its error
            columns[place + 1 : end].addr_(shares[place, place + 1 : end], column, alpha=-1)
        columns[end:].addmm_(shares[start:end, end:].T, columns[start:end], alpha=-1)
    if not columns.isfinite().all():
        raise OverflowError
    parts = Quantized(codes[back].T.contiguous(), scales, zeros, tensor_scale)
    return QTensor._packing(parts, form, weight.dtype)


def fitted(name: str, weight: torch.Tensor, aim: Aim, moments: Moments) -> QTensor:
    if not (weight.isfinite().all() and moments.are_finite()):
        raise ValueError(f"{name} has NaN or infinite weights or inputs; GPTQ needs finite ones")
    try:
        return round_with_feedback(weight, parse(aim.format), moments.hessian, moments.drift, aim.tensor_scale)
    except OverflowError:
        raise ValueError(f"{name} has weights so large that GPTQ's sums overflow; round it to nearest") from None
