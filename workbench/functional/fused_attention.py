"""wb.attention."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Integral, Real
from typing import Any

import torch

from ..backends.plan import ALIGNMENT, stand_in
from ..core import Kernel, Problem, Scalar, Size, scratch
from ..core.machine import machine_of
from ..core.problem import check_flag
from ..formats import STORAGE_NAMES
from ..ops.attention import ENDLESS, GRADIENTS, LARGEST_HEAD, AttentionArgs, OpenKeys
from ..selection.buckets import buckets_for_call
from ..selection.catalog import find
from ..selection.choice import is_untuned
from . import dispatch
from .checks import check_alike
from .dispatch import Call, Description, Forced
from .layout import Named
from .watched import is_plain, refuse_tangents

Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Mask = tuple[bool, int]  # causal, and the window

FEW_QUERIES = 16
OPEN_KERNEL = "triton_attention"
_strides = [Size.at(slot, 2**32 + 8) for slot in range(2, 6)]
OPEN_KEYS = OpenKeys(Size.at(1, 3), (_strides[0], _strides[1]), (_strides[2], _strides[3]))


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, window: Any, scale: Any) -> None:
    operands = {"q": q, "k": k, "v": v}
    check_alike(operands, {})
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
    if window is not None and (isinstance(window, bool) or not isinstance(window, int | Integral)):
        raise TypeError(f"window is a {type(window).__name__}; it must be a whole number of keys, or None")
    if window is not None and (int(window) < 1 or not causal):
        raise ValueError(f"window is {window}; it must be at least 1, and needs causal=True")
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, float | int | Real)):
        raise TypeError(f"scale is a {type(scale).__name__}; it must be a Python number, or None")
    if scale is not None and not -math.inf < float(scale) < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite")


@lru_cache(maxsize=256)
def _with_one_key(op: str, mask: Mask, q: torch.Size, key_heads: int, dtype: torch.dtype, device: str) -> Problem:
    sequences, heads, queries, size = q
    sizes = {"queries": queries, "keys": 1, "head_size": size, "all_heads": sequences * heads}
    options = {"causal": mask[0], "window": mask[1], "group": heads // key_heads}
    return Problem(x=STORAGE_NAMES[dtype], op=op, device=device, sizes=sizes, options=options)


def _problem(tensors: Named, op: str, mask: Mask) -> Problem:
    q, (_, key_heads, keys, _) = tensors["q"], tensors["k"].shape
    return _with_one_key(op, mask, q.shape, key_heads, q.dtype, q.device.type).resized("keys", keys)


def _describe(tensors: Named, problem: Problem, open_keys: OpenKeys | None = None) -> Description:
    named = {name: stand_in(tensor) for name, tensor in tensors.items()}
    q, k, v = named["q"], named["k"], named["v"]
    if problem.op == "attention":
        named["out"], named["log_sums"] = scratch(q.shape, q.dtype), scratch(q.shape[:-1], torch.float32)
    else:
        named |= zip(GRADIENTS, _empty_gradients(q, k, v), strict=True)
    machine = machine_of(str(tensors["q"].device))
    args = AttentionArgs(**named, scale=Scalar.at(0), machine=machine, open_keys=open_keys)
    return Description(named, problem, args, has_scalars=True)


def _is_aligned(tensor: torch.Tensor) -> bool:
    *strides, last = tensor.stride()
    return last == 1 and math.gcd(tensor.data_ptr(), *(2 * stride for stride in strides)) % ALIGNMENT == 0


def _call_of_bucket(tensors: Named, mask: Mask) -> Call | None:
    """In decoding, every call has one more key. Those of a bucket share a plan, which takes the length as it runs."""
    q, k, v = tensors.values()
    if q.shape[2] > FEW_QUERIES or not (_is_aligned(k) and _is_aligned(v)):
        return None
    problem, machine = _problem(tensors, "attention", mask), machine_of(str(q.device))
    buckets = buckets_for_call(problem)
    if not buckets or not is_untuned(problem, machine) or find(OPEN_KERNEL).refusal(buckets[0], machine):
        return None
    rows = {
        name: each.as_strided((1, 1, 1, q.shape[3]), (0, 0, each.stride(2), 1)) for name, each in (("k", k), ("v", v))
    }
    rows = {"q": q, **rows}
    call = dispatch.prepare(buckets[0], rows, lambda: _describe(rows, buckets[0], OPEN_KEYS), Forced(OPEN_KERNEL))
    call.choice = replace(call.choice, source=f"shared with {buckets[0].label}")
    return call


def _run(tensors: Named, op: str, mask: Mask, scale: float, force: Forced) -> list[torch.Tensor]:
    shared = partial(_call_of_bucket, tensors, mask) if op == "attention" and force == dispatch.UNFORCED else None
    call = dispatch.prepare((op, mask), tensors, lambda: _describe(tensors, _problem(tensors, op, mask)), force, shared)
    k, v = tensors["k"], tensors["v"]
    return call.run(tensors, (scale, k.shape[2], *k.stride()[:2], *v.stride()[:2]))


def _empty_outputs(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, window: int, scale: float, force: Forced
) -> Any:
    if not (q.numel() and k.numel()):
        return tuple(each.zero_() for each in _empty_outputs(q))
    return tuple(_run({"q": q, "k": k, "v": v}, "attention", (causal, window), scale, force))


@torch.library.custom_op("workbench::attention", mutates_args=())
def forward_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    window: int,
    scale: float,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, log_sums = _forward(q, k, v, causal, window, scale, Forced.from_library(forced, knobs, values))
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
    window: int,
    scale: float,
) -> Three:
    tensors = {"q": q, "k": k, "v": v, "out": out, "log_sums": log_sums.contiguous(), "out_gradient": out_gradient}
    if q.numel() and k.numel():
        of_q, of_k, of_v = _run(tensors, "attention_backward", (causal, window), scale, dispatch.UNFORCED)
    else:
        of_q, of_k, of_v = (each.zero_() for each in _empty_gradients(q, k, v))
    return of_q, of_k, of_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:6]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    return *backward_op(*ctx.saved_tensors, gradient, *ctx.settings), *[None] * 6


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
    window: int | None = None,
    scale: float | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """softmax(scale · q · kᵀ) · v, for [batch, heads, length, head size]. k and v may have fewer heads than q.

    `scale` is 1/√(head size) by default. If `causal`, the last query sees every key, and each before it one fewer.
    Of those, it sees only the latest `window`. `kernel` and `config` force the forward pass.
    """
    _check(q, k, v, causal, window, scale)
    window = ENDLESS if window is None or window >= k.shape[2] else int(window)
    if window < ENDLESS and (unseen := k.shape[2] - q.shape[2] - window + 1) > 0:
        k, v = k[:, :, unseen:], v[:, :, unseen:]  # which leaves a lone query just its window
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
        return run(q[:, :, 0].unflatten(1, (k.shape[1], -1)), k, v, False, ENDLESS, scale, *force)[0].view(q.shape)
    return run(q, k, v, causal, window, scale, *force)[0]
