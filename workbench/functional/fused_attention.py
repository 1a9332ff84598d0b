"""wb.attention."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from ..backends.plan import stand_in
from ..core import Kernel, Problem, Scalar, scratch
from ..core.machine import machine_of
from ..core.problem import check_flag
from ..formats import STORAGE_NAMES
from ..ops.attention import GRADIENTS, LARGEST_HEAD, AttentionArgs
from . import dispatch
from .checks import check_alike
from .dispatch import Description, Forced
from .layout import Named
from .watched import is_plain, refuse_tangents

Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: Any) -> None:
    operands = {"q": q, "k": k, "v": v}
    check_alike(operands, {}, (torch.float16, torch.bfloat16))
    for name, tensor in operands.items():
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be [batch, heads, length, head size]")
    sequences, heads, _, size = q.shape
    if not 1 <= size <= LARGEST_HEAD:
        raise ValueError(f"q has shape {tuple(q.shape)}; its head size must be from 1 to {LARGEST_HEAD}")
    if (k.shape[0], k.shape[3]) != (sequences, size) or (heads % k.shape[1] if k.shape[1] else heads):
        raise ValueError(
            f"k has shape {tuple(k.shape)}; for q of shape {tuple(q.shape)} it must be [{sequences}, a divisor of "
            f"{heads}, any length, {size}]"
        )
    if v.shape != k.shape:
        raise ValueError(f"v has shape {tuple(v.shape)} and k {tuple(k.shape)}; they must be the same")
    check_flag("causal", causal)
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, float | int | Real)):
        raise TypeError(f"scale is a {type(scale).__name__}; it must be a Python number, or None")
    if scale is not None and not -math.inf < float(scale) < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite")


def _describe(tensors: Named, op: str, causal: bool) -> Description:
    named, device = {name: stand_in(tensor) for name, tensor in tensors.items()}, tensors["q"].device
    q, k, v = named["q"], named["k"], named["v"]
    if op == "attention":
        named["out"], named["log_sums"] = scratch(q.shape, q.dtype), scratch(q.shape[:-1], torch.float32)
    else:
        named |= zip(GRADIENTS, _empty_gradients(q, k, v), strict=True)
    (sequences, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    sizes = {"queries": queries, "keys": keys, "head_size": size, "all_heads": sequences * heads}
    options = {"causal": causal, "group": heads // key_heads}
    problem = Problem(x=STORAGE_NAMES[q.dtype], op=op, device=device.type, sizes=sizes, options=options)
    args = AttentionArgs(**named, scale=Scalar.at(0), machine=machine_of(str(device)))
    return Description(named, problem, args, has_scalars=True)


def _run(tensors: Named, op: str, causal: bool, scale: float, force: Forced) -> list[torch.Tensor]:
    return dispatch.prepare((op, causal), tensors, lambda: _describe(tensors, op, causal), force).run(tensors, (scale,))


def _empty_outputs(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float, force: Forced) -> Any:
    if not (q.numel() and k.numel()):
        return tuple(each.zero_() for each in _empty_outputs(q))
    return tuple(_run({"q": q, "k": k, "v": v}, "attention", causal, scale, force))


@torch.library.custom_op("workbench::attention", mutates_args=())
def forward_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, log_sums = _forward(q, k, v, causal, scale, Forced.from_library(forced, knobs, values))
    return out, log_sums


def _empty_gradients(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Three:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_sums: torch.Tensor,
    out_gradient: torch.Tensor,
    causal: bool,
    scale: float,
) -> Three:
    tensors = {"q": q, "k": k, "v": v, "out": out, "log_sums": log_sums.contiguous(), "out_gradient": out_gradient}
    if q.numel() and k.numel():
        of_q, of_k, of_v = _run(tensors, "attention_backward", causal, scale, dispatch.UNFORCED)
    else:
        of_q, of_k, of_v = (each.zero_() for each in _empty_gradients(q, k, v))
    return of_q, of_k, of_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.causal, ctx.scale = inputs[3:5]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    return *backward_op(*ctx.saved_tensors, gradient, ctx.causal, ctx.scale), *[None] * 5


forward_op.register_fake(_empty_outputs)
forward_op.register_autograd(_differentiate, setup_context=_save)
backward_op = torch.library.custom_op("workbench::attention_backward", _backward, mutates_args=())
backward_op.register_fake(_empty_gradients)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """softmax(scale · q · kᵀ) · v, for [batch, heads, length, head size]. k and v may have fewer heads than q.

    `scale` is 1/√(head size) by default. If `causal`, the last query sees every key, and each before it one fewer.
    `kernel` and `config` force the forward pass.
    """
    _check(q, k, v, causal, scale)
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if scale < 0:  # the kernels scale a row's maximum, not its every score
        q, scale = -q, -scale
    if not (plain := is_plain((q, k, v))):
        refuse_tangents((q, k, v))
    given = dispatch.forced(kernel, config)
    run: Any = _forward if plain else forward_op
    force = (given,) if plain else given.for_library()
    if q.shape[2] == 1 and q.shape[1] > k.shape[1] and q.numel():
        # A lone query sees every key, so a group's heads can be the rows of one tile, which reads k and v once.
        return run(q[:, :, 0].unflatten(1, (k.shape[1], -1)), k, v, False, scale, *force)[0].view(q.shape)
    return run(q, k, v, causal, scale, *force)[0]
