"""The checks and shapes that the public calls share. Only metadata is read, so this can be traced."""

from collections.abc import Sequence
from typing import Any

import torch

from ..formats import Format, packing
from ..formats.reference import Quantized

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CODES = (*FP8, torch.int8)

Shape = tuple[int, ...]


def check_tensor(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...] = FLOATS, axes: int = 1) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; it must be a dense one")
    if tensor.dtype not in dtypes:
        valid = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {valid}")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} is on {tensor.device}; it must be on the CPU or a CUDA device")
    if tensor.dim() < axes:
        raise ValueError(f"{name} has no axes; it must have at least one")


def check_alike(operands: dict[str, Any], optional: dict[str, Any], dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    """All are on one device, and the operands have one dtype, unless they are codes."""
    for name, tensor in operands.items():
        check_tensor(name, tensor, dtypes)
    first_name, first = next(iter(operands.items()))
    for name, tensor in {**operands, **optional}.items():
        if tensor is None:
            continue
        if name in optional:
            check_tensor(name, tensor, axes=0)
        elif tensor.dtype != first.dtype and dtypes != CODES:
            raise TypeError(
                f"{name} has dtype {tensor.dtype} and {first_name} has {first.dtype}; they must be the same"
            )
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} and {first_name} on {first.device}; use one device")


def scale_dtypes(form: Format) -> tuple[torch.dtype, ...]:
    if form.is_plain_byte:
        return (torch.float32,)
    if form.is_preset:  # whose given scales are kept as they are
        return (*FLOATS, *FP8, torch.float8_e8m0fnu, torch.float64)
    return (form.rule.dtype,) if form.rule.dtype else FLOATS


def check_parts(owner: str, form: Format, shape: Shape, parts: Quantized, order: torch.Tensor | None = None) -> None:
    """Kernels trust these, and a tensor's dtype, shape or device can be changed in place."""
    packed, blocks = form.bits < 8, form.scale_shape(shape)
    stored = (*shape[:-1], packing.row_bytes(shape[-1], form.bits)) if packed else shape
    second = (*shape[:-1], 1) if parts.tensor_scale is not None and parts.tensor_scale.dim() else ()
    due = [
        ("codes", parts.codes, (torch.uint8 if packed else form.dtype,), stored, True),
        ("scales", parts.scales, scale_dtypes(form), blocks, True),
        ("zeros", parts.zeros, (torch.uint8,) if form.asym else (), blocks, form.asym),
        ("tensor_scale", parts.tensor_scale, (torch.float32,) if form.rule.has_tensor_scale else (), second, False),
        ("order", order, (torch.int32,) if form.is_integer else (), shape[-1:], False),
    ]
    for name, part, dtypes, size, needed in due:
        if part is None:
            if needed:
                raise ValueError(f"{owner} has no {name}, which {form.name} needs")
        elif part.dtype not in dtypes or tuple(part.shape) != size:
            wanted = f"{' or '.join(map(str, dtypes))} of shape {size}" if dtypes else "absent"
            raise ValueError(
                f"{owner} has {name} of {part.dtype} and shape {tuple(part.shape)}; "
                f"for {form.name} on shape {shape} they must be {wanted}"
            )
        elif part.device != parts.codes.device:
            raise ValueError(f"{owner} has {name} on {part.device} and codes on {parts.codes.device}; use one device")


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


def layer_shape(x: torch.Tensor, weight: torch.Tensor) -> Shape:
    return product_shape(x.shape, (*weight.shape[:-2], x.shape[-1], weight.shape[-2]))
