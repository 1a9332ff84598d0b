"""Quantized and gated products as torch.library ops, which take an Operand or an Epilogue as a list of its tensors."""

from typing import Any

import torch

from ..core import Epilogue, Operand, Problem
from ..ops import linear
from .checks import Shape, layer_shape
from .dispatch import Forced
from .product import Product, multiply


def _output(product: Product) -> tuple[Shape, torch.dtype]:
    """Its arguments were checked while it was traced."""
    return layer_shape(product.x.values, product.weight.values), product.out_dtype


def fused_product_of(
    x: list[Any],
    x_format: str,
    weight: list[Any],
    up: list[Any],
    weight_format: str,
    epilogue: list[Any],
    activation: str | None,
    out_dtype: torch.dtype,
    accumulate: str,
    *force: Any,
) -> Product:
    return Product(
        Operand(*x)._replace(format=x_format),
        Operand(*weight)._replace(format=weight_format),
        Epilogue(*epilogue)._replace(activation=activation),
        Operand(*up)._replace(format=weight_format) if up else None,
        out_dtype=out_dtype,
        accumulate=accumulate,
    )


@torch.library.custom_op("workbench::fused_product", mutates_args=())
def _fused_product(
    x: list[torch.Tensor | None],
    x_format: str,
    weight: list[torch.Tensor | None],
    up: list[torch.Tensor | None],
    weight_format: str,
    epilogue: list[torch.Tensor | None],
    activation: str | None,
    out_dtype: torch.dtype,
    accumulate: str,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> torch.Tensor:
    product = fused_product_of(x, x_format, weight, up, weight_format, epilogue, activation, out_dtype, accumulate)
    return multiply(product, product.tensors(), _output, Forced.from_library(forced, knobs, values))


@_fused_product.register_fake
def _(*args: Any) -> torch.Tensor:
    shape, dtype = _output(product := fused_product_of(*args))
    return product.x.values.new_empty(shape, dtype=dtype)


def _detached(value: Operand | Epilogue | None) -> list[torch.Tensor | None]:
    tensors = [] if value is None else value.tensors()
    return [tensor.detach() if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]


def fused_product(product: Product, dtype: torch.dtype, force: Forced) -> torch.Tensor:
    """It has no gradient, and leaves `out` alone."""
    x, weight, epilogue = product.x, product.weight, product.epilogue
    operands = _detached(x), x.format, _detached(weight), _detached(product.up), weight.format
    rest = _detached(epilogue), epilogue.activation, dtype, product.accumulate, *force.for_library()
    result: torch.Tensor = torch.ops.workbench.fused_product(*operands, *rest)
    return result


def weight_only_product_of(x: torch.Tensor, *rest: Any) -> Product:
    return Product(Operand(x), Operand(*rest[:6]), Epilogue(), out_dtype=torch.float32)


@torch.library.custom_op("workbench::weight_only_product", mutates_args=())
def weight_only_product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None,
    factors: torch.Tensor | None,
    format: str,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> torch.Tensor:
    """x @ weight.T, in fp32, with a gradient for x."""
    product = weight_only_product_of(x, codes, scales, zeros, order, factors, format)
    return multiply(product, product.tensors(), _output, Forced.from_library(forced, knobs, values))


@torch.library.custom_op("workbench::weight_only_gradient", mutates_args=())
def weight_only_gradient(
    gradient: torch.Tensor,
    shape: list[int],
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None,
    factors: torch.Tensor | None,
    format: str,
) -> torch.Tensor:
    """gradient @ weight, summed to x's shape. It too dequantizes only a slab at a time."""
    total = gradient.new_zeros(shape)
    problem = Problem(1, 1, shape[-1], "fp32", format, device="cpu")
    rows = gradient.unsqueeze(-2) if len(shape) == 1 else gradient
    unused: Any = None
    args = linear.LinearArgs(total, codes, rows, None, None, 1, 1, None, unused, None, scales, weight_zeros=zeros)
    args = args._replace(weight_factors=factors)
    with torch.autocast(total.device.type, enabled=False):
        for slab in linear.slabs(problem, args):
            total += (slab.out @ linear.operands(problem, slab, torch.float32)[1]).sum_to_size(shape)
    return total if order is None else total[..., order.argsort()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:6])
    ctx.shape, ctx.dtype, ctx.format = list(inputs[0].shape), inputs[0].dtype, inputs[6]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_x = weight_only_gradient(gradient, ctx.shape, *ctx.saved_tensors, ctx.format).to(ctx.dtype)
    return of_x, *[None] * (len(ctx.needs_input_grad) - 1)


weight_only_product.register_fake(lambda x, codes, *_: x.new_empty(layer_shape(x, codes), dtype=torch.float32))
weight_only_gradient.register_fake(lambda gradient, shape, *_: gradient.new_empty(shape))
weight_only_product.register_autograd(_backward, setup_context=_save)
