"""Checks a call's arguments, and works out its output's shape. Only metadata is read, so this can be traced."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from ..core.problem import ACCUMULATIONS, ACTIVATIONS, check_one_of

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
Shape = tuple[int, ...]
Tensors = tuple[Any, ...]  # a, b, bias, residual and out, as the user gave them


def _check_tensors(tensors: dict[str, Any]) -> None:
    """The first two are the operands; the rest may be None."""
    names = list(tensors)
    first = tensors[names[0]]
    for place, (name, tensor) in enumerate(tensors.items()):
        if tensor is None and place >= 2:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor; it must be a dense one")
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float16, bfloat16 or float32")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} and {names[0]} on {first.device}; use one device")
        if place < 2 and tensor.dim() == 0:
            raise ValueError(f"{name} has no axes; it must have at least one")
    if first.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{names[0]} is on {first.device}; it must be on the CPU or a CUDA device")
    if (second := tensors[names[1]]).dtype != first.dtype:
        raise TypeError(f"{names[1]} has dtype {second.dtype} and {names[0]} has {first.dtype}; they must be the same")


def broadcast(a: Sequence[int], b: Sequence[int]) -> Shape | None:
    """None if they do not broadcast. torch's own function takes most of a second to load."""
    length = max(len(a), len(b))
    pairs = list(zip([1] * (length - len(a)) + list(a), [1] * (length - len(b)) + list(b), strict=True))
    if any(p != q and p != 1 and q != 1 for p, q in pairs):
        return None
    return tuple(q if p == 1 else p for p, q in pairs)


def product_shape(a: Sequence[int], b: Sequence[int]) -> Shape:
    """As torch.matmul's."""
    terms = b[-2] if len(b) > 1 else b[0]
    if a[-1] != terms:
        raise ValueError(f"a has shape {tuple(a)} and b {tuple(b)}; a's last size, {a[-1]}, must equal b's {terms}")
    batch = broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(f"a has shape {tuple(a)} and b {tuple(b)}; their batch axes must broadcast")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _check_output(
    shape: Shape, x: torch.Tensor, addend: tuple[str, torch.Tensor | None], out: torch.Tensor | None, out_dtype: Any
) -> tuple[Shape, torch.dtype]:
    name, tensor = addend
    if tensor is not None and broadcast(tensor.shape, shape) != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must broadcast to the output's, {shape}")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be torch.float16, torch.bfloat16 or torch.float32")
    if out is None:
        return shape, x.dtype if out_dtype is None else out_dtype
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must have shape {shape}")
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out has dtype {out.dtype} and out_dtype is {out_dtype}; they must be the same")
    return shape, out.dtype


def check_matmul(tensors: Tensors, out_dtype: Any) -> tuple[Shape, torch.dtype]:
    a, b, _, c, out = tensors
    _check_tensors({"a": a, "b": b, "c": c, "out": out})
    return _check_output(product_shape(a.shape, b.shape), a, ("c", c), out, out_dtype)


def check_scalars(alpha: Any, beta: Any, c: Any) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, (float, int, Real)):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    if c is None and beta != 0:
        raise ValueError(f"beta is {beta}, but c is None; give c, or leave beta at 0")


def check_linear(tensors: Tensors, out_dtype: Any, activation: Any, accumulate: Any) -> tuple[Shape, torch.dtype]:
    x, weight, bias, residual, out = tensors
    _check_tensors({"x": x, "weight": weight, "bias": bias, "residual": residual, "out": out})
    check_one_of("activation", activation, ACTIVATIONS)
    check_one_of("accumulate", accumulate, ACCUMULATIONS)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} it must be [N, {x.shape[-1]}]"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must have shape ({weight.shape[0]},)")
    return _check_output((*x.shape[:-1], weight.shape[0]), x, ("residual", residual), out, out_dtype)
