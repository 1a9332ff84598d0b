"""wb.rms_norm."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from ..backends.plan import stand_in
from ..core import Kernel, Problem
from ..core.machine import machine_of
from ..formats import STORAGE_NAMES, parse
from ..formats.reference import Quantized
from ..ops.rms_norm import NormArgs, empty_outputs, is_fused
from . import dispatch
from .checks import check_alike
from .dispatch import Description, Forced
from .layout import Named
from .qtensor import QTensor, quantized_format
from .quantizer import quantize
from .watched import is_plain, is_trained, refuse_tangents


def _check(x: torch.Tensor, weight: torch.Tensor | None, residual: torch.Tensor | None, eps: Any) -> None:
    check_alike({"x": x} if residual is None else {"x": x, "residual": residual}, {"weight": weight})
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must have shape ({x.shape[-1]},)")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {tuple(residual.shape)} and x {tuple(x.shape)}; they must be the same")
    if isinstance(eps, bool) or not isinstance(eps, float | int | Real):
        raise TypeError(f"eps is a {type(eps).__name__}; it must be a Python number")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite, and 0 or more")


def _describe(tensors: Named, eps: float, name: str) -> Description:
    named, device = {key: stand_in(tensor) for key, tensor in tensors.items()}, tensors["x"].device
    (m, k), element, has_residual = named["x"].shape, STORAGE_NAMES[named["x"].dtype], "residual" in named
    named |= empty_outputs(named["x"], parse(name), has_residual)
    problem = Problem(m, 0, k, element, op="rms_norm", out=name, residual=has_residual, device=device.type)
    return Description(named, problem, NormArgs(**named, eps=eps, machine=machine_of(str(device))))


def _empty(x: torch.Tensor, weight: Any, residual: Any, eps: float, name: str, *rest: Any) -> list[torch.Tensor]:
    return [*empty_outputs(x, parse(name), residual is not None).values()]


def _norm(x: torch.Tensor, weight: Any, residual: Any, eps: float, name: str, force: Forced) -> list[torch.Tensor]:
    """The result; then the total, if there is a residual; then any scales."""
    if not x.numel():
        return _empty(x, weight, residual, eps, name)
    rows = {key: each for key, each in (("x", x), ("residual", residual)) if each is not None}
    rows = rows if x.dim() == 2 else {key: each.reshape(-1, x.shape[-1]) for key, each in rows.items()}
    tensors = rows if weight is None else rows | {"weight": weight}
    found = dispatch.prepare(("rms_norm", eps, name), tensors, lambda: _describe(tensors, eps, name), force).run(
        tensors
    )
    # Not as views, which autograd would refuse to let anyone change in place.
    return found if x.dim() == 2 else [each.resize_(*x.shape[:-1], each.shape[-1]) for each in found]


@torch.library.custom_op("workbench::rms_norm", mutates_args=())
def norm_op(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    residual: torch.Tensor | None,
    eps: float,
    name: str,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> list[torch.Tensor]:
    return _norm(x, weight, residual, eps, name, Forced.from_library(forced, knobs, values))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, residual, ctx.eps = inputs[:4]
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _differentiate(ctx: Any, gradients: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    (total, weight), (gradient, *of_total) = ctx.saved_tensors, [each.float() for each in gradients]
    factor = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + ctx.eps)
    normed, scaled = total * factor, gradient if weight is None else gradient * weight
    of_x = sum(of_total, factor * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))).to(total.dtype)
    of_weight = None if weight is None else (gradient * normed).sum_to_size(weight.shape).to(weight.dtype)
    return of_x, of_weight, of_x if of_total else None, *[None] * 5


norm_op.register_fake(_empty)
norm_op.register_autograd(_differentiate, setup_context=_save)


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: torch.Tensor | None = None,
    format: str | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """x / √(mean(x²) + eps) · weight along the last axis, in fp32 and rounded once to x's dtype.

    With a `residual`, it norms x + residual, and returns the result and that sum. With a `format`, the result is a
    QTensor. `kernel` and `config` force a choice.
    """
    _check(x, weight, residual, eps)
    form, force = None if format is None else quantized_format(format), dispatch.forced(kernel, config)
    given = [each for each in (x, weight, residual) if each is not None]
    fused = form if form and x.is_cuda and x.numel() and is_fused(form) and not is_trained(*given) else None
    values = x, weight, residual, float(eps), fused.name if fused else STORAGE_NAMES[x.dtype]
    if is_plain(given):
        found = _norm(*values, force)
    else:
        refuse_tangents(given)
        found = norm_op(*values, *force.for_library())
    result: Any = found[0]
    if form:
        result = QTensor(Quantized(result, found[-1]), form, x.dtype, x.shape) if fused else quantize(result, form.name)
    return result if residual is None else (result, found[1])
