"""wb.gram."""

from collections.abc import Mapping
from typing import Any

import torch

from ..backends.plan import stand_in
from ..core import Kernel, Problem, scratch
from ..core.machine import machine_of
from ..core.problem import check_one_of
from ..formats import format_name
from ..ops.gram import TRIANGLES, GramArgs
from . import dispatch
from .checks import FLOATS, check_tensor
from .dispatch import Description, Forced
from .library import narrowed
from .products import matmul
from .watched import is_plain, refuse_tangents


def _describe(x: torch.Tensor, triangular: str | None) -> Description:
    (outer, inner, m, n), element, options = x.shape, format_name(x.dtype, "x"), {"triangular": triangular}
    problem = Problem(m, n, x=element, op="gram", batch=outer * inner, device=x.device.type, options=options)
    args = GramArgs(stand_in(x), scratch((outer, inner, n, n), x.dtype), machine_of(str(x.device)))
    return Description({"x": args.x, "out": args.out}, problem, args)


def _empty_output(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(*x.shape[:-2], x.shape[-1], x.shape[-1])


def _four_axes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() <= 4 else tensor.flatten(0, -4)


def _gram(x: torch.Tensor, triangular: str | None, force: Forced) -> torch.Tensor:
    if not x.numel():
        return _empty_output(x).zero_()
    tensors = {"x": _four_axes(x)}
    call = dispatch.prepare(("gram", triangular), tensors, lambda: _describe(tensors["x"], triangular), force)
    (out,) = call.run(tensors)
    # Not as a view, which autograd would refuse to let anyone change in place.
    return out.resize_(*x.shape[:-2], *out.shape[-2:])


@torch.library.custom_op("workbench::gram", mutates_args=())
def gram_op(
    x: torch.Tensor, triangular: str | None, forced: str | None, knobs: str | None, values: list[int] | None
) -> torch.Tensor:
    return _gram(x, triangular, Forced.from_library(forced, knobs, values))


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
    `kernel` and `config` force a choice.
    """
    check_tensor("x", x, (*FLOATS, torch.float64), axes=0)
    check_one_of("triangular", triangular, TRIANGLES)
    if x.dim() < 2 or (triangular and x.shape[-2] != x.shape[-1]):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be a {'square ' * bool(triangular)}matrix, or a batch")
    force = dispatch.forced(kernel, config)
    if is_plain((x,)):
        return _gram(x, triangular, force)
    refuse_tangents((x,))
    result: torch.Tensor = gram_op(x, triangular, *force.for_library())
    return result
