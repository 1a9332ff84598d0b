"""wb.attention."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from ..core import Kernel, Problem
from ..core.problem import check_flag
from ..formats import STORAGE_NAMES
from ..ops.attention import GRADIENTS, LARGEST_HEAD
from . import calls, dispatch
from .checks import check_alike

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


def _problem(tensors: Mapping[str, torch.Tensor], op: str, causal: bool) -> Problem:
    q, k = tensors["q"], tensors["k"]
    (sequences, heads, m, size), options = q.shape, {"causal": causal, "group": q.shape[1] // k.shape[1]}
    return Problem(
        m,
        k.shape[2],
        size,
        STORAGE_NAMES[q.dtype],
        op=op,
        batch=sequences * heads,
        device=q.device.type,
        options=options,
    )


def _empty_outputs(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, log_sums = _empty_outputs(q)
    if not (q.numel() and k.numel()):
        return out.zero_(), log_sums.zero_()
    tensors = {"q": q, "k": k, "v": v, "out": out, "log_sums": log_sums}
    dispatch.run(_problem, ("attention", causal), tensors, {"scale": scale}, (forced, knobs, values))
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
    gradients = _empty_gradients(q, k, v)
    if not (q.numel() and k.numel()):
        return gradients[0].zero_(), gradients[1].zero_(), gradients[2].zero_()
    tensors = {"q": q, "k": k, "v": v, "out": out, "log_sums": log_sums.contiguous(), "out_gradient": out_gradient}
    tensors |= dict(zip(GRADIENTS, gradients, strict=True))
    dispatch.run(_problem, ("attention_backward", causal), tensors, {"scale": scale}, dispatch.UNFORCED)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.causal, ctx.scale = inputs[3:5]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    return *backward_op(*ctx.saved_tensors, gradient, ctx.causal, ctx.scale), *[None] * 5


forward_op = torch.library.custom_op("workbench::attention", _forward, mutates_args=())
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
    if not (plain := calls.is_plain((q, k, v))):
        calls.refuse_tangents((q, k, v))
    run, force = _forward if plain else forward_op, dispatch.forced(kernel, config, not plain)
    if q.shape[2] == 1 and q.shape[1] > k.shape[1] and q.numel():
        # A lone query sees every key, so a group's heads can be the rows of one tile, which reads k and v once.
        return run(q[:, :, 0].unflatten(1, (k.shape[1], -1)), k, v, False, scale, *force)[0].view(q.shape)
    return run(q, k, v, causal, scale, *force)[0]
