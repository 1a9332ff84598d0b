"""wb.gram."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core import Kernel, Problem
from ..core.problem import check_one_of
from ..formats import format_name
from ..ops.gram import TRIANGLES
from . import calls, dispatch
from .checks import FLOATS, check_tensor
from .library import narrowed
from .products import matmul


def _problem(tensors: Mapping[str, torch.Tensor], triangular: str | None) -> Problem:
    x = tensors["x"]
    (outer, inner, m, n), element, options = x.shape, format_name(x.dtype, "x"), {"triangular": triangular}
    return Problem(m, n, x=element, op="gram", batch=outer * inner, device=x.device.type, options=options)


def _empty_output(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(*x.shape[:-2], x.shape[-1], x.shape[-1])


def _four_axes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() <= 4 else tensor.flatten(0, -4)


def _gram(
    x: torch.Tensor, triangular: str | None, forced: str | None, knobs: str | None, values: list[int] | None
) -> torch.Tensor:
    out = _empty_output(x)
    if not x.numel():
        return out.zero_()
    dispatch.run(_problem, (triangular,), {"x": _four_axes(x), "out": _four_axes(out)}, {}, (forced, knobs, values))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.triangular = inputs[1]


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x,) = ctx.saved_tensors
    wide = gradient.float() if x.dtype == torch.float16 else gradient  # the sum may not fit fp16
    both, factor = narrowed(wide + wide.mT, x.dtype)
    triangle = {"upper": torch.triu, "lower": torch.tril, None: lambda whole: whole}[ctx.triangular]
    operands = (both, triangle(x)) if ctx.triangular == "upper" else (triangle(x), both)
    if factor is not None:
        found = (matmul(*operands, out_dtype=torch.float32) * factor).to(x.dtype)
    else:
        found = torch.matmul(*operands) if x.dtype == torch.float64 else matmul(*operands)
    return triangle(found), *[None] * 4


gram_op = torch.library.custom_op("workbench::gram", _gram, mutates_args=())
gram_op.register_fake(_empty_output)
gram_op.register_autograd(_differentiate, setup_context=_save)


def gram(
    x: torch.Tensor,
    *,
    triangular: str | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """xᵀ · x, symmetric to the bit, for x of shape [..., m, n].

    With `triangular="lower"` it is Lᵀ · L, and with "upper" U · Uᵀ. What lies in x's other triangle is ignored.
    """
    check_tensor("x", x, (*FLOATS, torch.float64), axes=0)
    check_one_of("triangular", triangular, TRIANGLES)
    if x.dim() < 2 or (triangular and x.shape[-2] != x.shape[-1]):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be a {'square ' * bool(triangular)}matrix, or a batch")
    if not (plain := calls.is_plain((x,))):
        calls.refuse_tangents((x,))
    return (_gram if plain else gram_op)(x, triangular, *dispatch.forced(kernel, config, not plain))
