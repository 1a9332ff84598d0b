"""wb.batch_norm."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..core import Kernel
from ..core.problem import check_flag
from ..ops import batch_norm as ops
from .checks import FLOATS, check_tensor

Tensor = torch.Tensor


def _order(x: Tensor) -> list[int]:
    """Its axes, the outermost first."""
    return sorted(range(x.dim()), key=lambda axis: (-x.stride()[axis], axis))


def _in_three_axes(tensor: Tensor, order: list[int]) -> Tensor:
    """A view, if it is dense in this order."""
    ordered, place = tensor.permute(order).contiguous(), order.index(1)
    return ordered.view(math.prod(ordered.shape[:place]), tensor.shape[1], math.prod(ordered.shape[place + 1 :]))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, values: dict[str, Any], forced: dict[str, Any]
    ) -> Tensor:
        # Not a view of the op's result, which autograd would refuse to let a ReLU change in place.
        out = torch.empty_like(x)
        order, moved = _order(out), {"new_mean": mean, "new_var": var} if values["training"] else {}
        targets = {"out": _in_three_axes(out, order), **moved}
        found = ops.batch_norm(_in_three_axes(x, order), weight, bias, mean, var, **values, **targets, **forced)
        statistics = found[1:3] if values["training"] else (mean, var)
        ctx.save_for_backward(x, weight, bias, *statistics)
        ctx.values, ctx.order = values, order
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, spread = ctx.saved_tensors
        training, flat, pulls = (
            ctx.values["training"],
            _in_three_axes(x, ctx.order),
            _in_three_axes(gradient, ctx.order),
        )
        if torch.is_grad_enabled():  # for a second derivative, to which the statistics matter too
            out = ops.batch_norm.reference(flat, weight, bias, *(() if training else (mean, spread)), **ctx.values)[0]
            leaves = [
                each for each, is_needed in zip((x, weight, bias), ctx.needs_input_grad, strict=False) if is_needed
            ]
            found = iter(torch.autograd.grad(out, leaves, pulls, create_graph=True))
            return *(next(found) if each else None for each in ctx.needs_input_grad[:3]), *[None] * 4
        if not training:
            wide = torch.promote_types(x.dtype, torch.float32)
            mean, spread = mean.to(wide), (spread.to(wide) + ctx.values["eps"]).rsqrt()
        x_gradient = torch.empty_like(x)
        target = _in_three_axes(x_gradient, ctx.order)
        _, *sums = ops.batch_norm_backward(flat, pulls, mean, spread, weight, training=training, x_gradient=target)
        sums = [None if like is None else each.to(like.dtype) for each, like in zip(sums, (weight, bias), strict=True)]
        return x_gradient, *sums, *[None] * 4


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> Tensor:
    """As `F.batch_norm`, for x of [N, C, ...]. In training it updates the running statistics, if there are any.

    The result is (x - mean) / √(variance + eps) · weight + bias, and `momentum` is the new statistics' share in the
    running ones. Statistics are taken in fp32. The result and x's gradient have x's strides, in any dense order.
    `kernel` and `config` force the forward pass.
    """
    check_tensor("x", x, (*FLOATS, torch.float64))
    check_flag("training", training)
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be [N, C, ...]")
    parts = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, each in parts.items():
        if each is not None:
            check_tensor(name, each, (*FLOATS, torch.float64) if x.dtype == torch.float64 else FLOATS)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var must both be given, or in training both be None")
    if training and x.numel() == x.shape[1] > 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; in training each channel must have more than one value")
    if not x.numel():  # whose statistics would spoil the running ones
        return x.clone()
    values = {"training": training, "momentum": momentum, "eps": eps}
    arguments = x, weight, bias, running_mean, running_var, values, {"kernel": kernel, "config": config}
    return _Normalize.apply(*arguments)
