"""The dense product as a torch.library op, for torch.compile, meta and fake tensors, and autograd."""

import math
from typing import Any

import torch

from ..core import Epilogue, Operand
from .checks import product_shape
from .dispatch import Forced
from .product import Product, multiply
from .product_checks import check_matmul


def product_of(
    a: Any, b: Any, bias: Any, residual: Any, alpha: float, beta: float, activation: Any, out_dtype: Any, *rest: Any
) -> Product:
    epilogue = Epilogue(bias, residual if beta else None, activation=activation, alpha=alpha, beta=beta)
    return Product(Operand(a), Operand(b), epilogue, out_dtype=out_dtype, tf32=rest[0], is_matmul=True)


@torch.library.custom_op("workbench::product", mutates_args=())
def product(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    out_dtype: torch.dtype,
    tf32: bool,
    forced: str | None = None,  # the kernel; Inductor keeps that word for itself
    knobs: str | None = None,
    values: list[int] | None = None,
) -> torch.Tensor:
    """activation(alpha · a @ b + bias + beta · residual), for a and b of two axes or more."""
    given = product_of(a, b, bias, residual, alpha, beta, activation, out_dtype, tf32)
    return multiply(given, given.tensors(), check_matmul, Forced.from_library(forced, knobs, values))


@product.register_fake
def _(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    return a.new_empty(product_shape(a.shape, b.shape), dtype=rest[5])


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, bias, residual, ctx.alpha, ctx.beta, ctx.activation, _, ctx.tf32, *_ = inputs
    # What went into the activation is computed again in the backward pass, not kept.
    ctx.save_for_backward(a, b, *((bias, residual) if ctx.activation else (None, None)))
    ctx.addends = [None if addend is None else (addend.shape, addend.dtype) for addend in (bias, residual)]


def _slope(values: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "relu":
        return (values > 0).to(values.dtype)
    if activation == "gelu":
        return 0.5 * (1 + torch.erf(values / math.sqrt(2))) + values * torch.exp(-0.5 * values**2) / math.sqrt(math.tau)
    # The other two are values · sigmoid(gate).
    gate, gate_slope = values, values.new_ones(())
    if activation == "gelu_tanh":
        scale = math.sqrt(8 / math.pi)
        gate, gate_slope = scale * (values + 0.044715 * values**3), scale * (1 + 3 * 0.044715 * values**2)
    sigmoid = torch.sigmoid(gate)
    return sigmoid + values * sigmoid * (1 - sigmoid) * gate_slope


def narrowed(gradient: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """In the operands' dtype. A wider one may lie outside fp16's range, so there it comes with a power of two."""
    if dtype != torch.float16 or gradient.dtype == dtype or not gradient.numel():
        return gradient.to(dtype), None
    largest = gradient.detach().nan_to_num(0, 0, 0).abs().amax().float()
    factor = torch.exp2((largest.log2().ceil() - 15).clamp_min(-126))
    return (gradient / factor).to(dtype), factor


def _gradient(
    left: torch.Tensor, right: torch.Tensor, factor: torch.Tensor | None, like: torch.Tensor, ctx: Any
) -> torch.Tensor:
    """alpha · factor · left @ right, summed in fp32 over the axes along which `like` was broadcast."""
    if like.dim() == 2 and left.dim() > 2:
        # One long product, so that there is no gradient for each matrix of the batch.
        left, right = left.mT.flatten(0, -2).mT, right.flatten(0, -2)
    broadcast = product_shape(left.shape, right.shape) != tuple(like.shape)
    dtype = torch.float32 if broadcast or factor is not None else like.dtype
    whole: torch.Tensor = product(left, right, None, None, ctx.alpha, 0.0, None, dtype, ctx.tf32)
    whole = whole.sum_to_size(like.shape)
    return (whole if factor is None else whole * factor).to(like.dtype)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b, bias, residual = ctx.saved_tensors
    if ctx.activation:
        before = product(a, b, bias, residual, ctx.alpha, ctx.beta, None, torch.float32, ctx.tf32)
        gradient = gradient * _slope(before, ctx.activation)
    needed, (narrow, factor) = ctx.needs_input_grad, narrowed(gradient, a.dtype)
    gradients: list[torch.Tensor | None] = [None] * len(needed)
    if needed[0]:
        gradients[0] = _gradient(narrow, b.mT, factor, a, ctx)
    if needed[1]:
        gradients[1] = _gradient(a.mT, narrow, factor, b, ctx)
    for place, weight in ((2, 1.0), (3, ctx.beta)):
        if needed[place]:
            shape, dtype = ctx.addends[place - 2]
            gradients[place] = (weight * gradient.float().sum_to_size(shape)).to(dtype)
    return tuple(gradients)


product.register_autograd(_backward, setup_context=_save)
