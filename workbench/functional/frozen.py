"""The gradient of x through an integer weight. The backward pass too dequantizes only a slab at a time."""

from typing import Any

import torch

from ..core import Problem
from ..ops import linear
from .checks import FIELDS, layer_shape
from .dispatch import config_of
from .eager import Options, multiply


def _output(x: torch.Tensor, codes: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(layer_shape(x, codes), dtype=torch.float32)


@torch.library.custom_op("workbench::frozen_product", mutates_args=())
def frozen_product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None,
    format: str,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> torch.Tensor:
    """x @ weight.T, in fp32."""
    named = {"x": x, "weight": codes, "weight_scales": scales, "weight_zeros": zeros, "order": order}
    tensors = tuple(map({**named, "out": _output(x, codes)}.get, FIELDS))
    return multiply(tensors, Options(True, None, False, forced, config_of(knobs, values), ("", format)), (1.0, 1.0))


@torch.library.custom_op("workbench::frozen_gradient", mutates_args=())
def frozen_gradient(
    gradient: torch.Tensor,
    shape: list[int],
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None,
    format: str,
) -> torch.Tensor:
    """gradient @ weight, summed to x's shape."""
    total = gradient.new_zeros(shape)
    problem = Problem(1, 1, shape[-1], "fp32", format, device="cpu")
    rows = gradient.unsqueeze(-2) if len(shape) == 1 else gradient
    unused: Any = None
    args = linear.LinearArgs(total, codes, rows, None, None, 1, 1, None, unused, None, scales, weight_zeros=zeros)
    with torch.autocast(total.device.type, enabled=False):
        for slab in linear.slabs(problem, args):
            total += (slab.out @ linear.operands(problem, slab, torch.float32)[1]).sum_to_size(shape)
    return total if order is None else total[..., order.argsort()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.shape, ctx.dtype, ctx.format = list(inputs[0].shape), inputs[0].dtype, inputs[5]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_x = frozen_gradient(gradient, ctx.shape, *ctx.saved_tensors, ctx.format).to(ctx.dtype)
    return of_x, *[None] * (len(ctx.needs_input_grad) - 1)


frozen_product.register_fake(_output)
frozen_gradient.register_fake(lambda gradient, shape, *_: gradient.new_empty(shape))
frozen_product.register_autograd(_backward, setup_context=_save)
