"""Checks a call's arguments, and works out its output's shape. Only metadata is read, so this can be traced."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from ..core.problem import ACCUMULATIONS, ACTIVATIONS, check_one_of
from ..formats import Format, packing
from ..formats.reference import Quantized

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CODES = (*FP8, torch.int8)

# A call's tensors, as the user gave them, in this order. Those after `out` may be left off.
FIELDS = (
    "x",
    "weight",
    "bias",
    "residual",
    "out",
    "x_scales",
    "weight_scales",
    "up",
    "up_scales",
    "up_bias",
    "out_scale",
    "weight_zeros",
    "up_zeros",
    "order",
)
Tensors = tuple[Any, ...]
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
    return FLOATS if form.is_integer else (*FLOATS, *FP8, torch.float8_e8m0fnu, torch.float64)


def check_parts(owner: str, form: Format, shape: Shape, parts: Quantized, order: torch.Tensor | None = None) -> None:
    """Kernels trust these, and a tensor's dtype, shape or device can be changed in place."""
    packed, blocks = form.bits < 8, form.scale_shape(shape)
    stored = (*shape[:-1], packing.row_bytes(shape[-1], form.bits)) if packed else shape
    due = [
        ("codes", parts.codes, (torch.uint8 if packed else form.dtype,), stored, True),
        ("scales", parts.scales, scale_dtypes(form), blocks, True),
        ("zeros", parts.zeros, (torch.uint8,) if form.asym else (), blocks, form.asym),
        ("tensor_scale", parts.tensor_scale, (torch.float32,) if form.name == "nvfp4" else (), (), False),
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


def _check_output(
    shape: Shape, usual: torch.dtype, addend: tuple[str, torch.Tensor | None], out: torch.Tensor | None, out_dtype: Any
) -> tuple[Shape, torch.dtype]:
    name, tensor = addend
    if tensor is not None and broadcast(tensor.shape, shape) != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must broadcast to the output's, {shape}")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be torch.float16, torch.bfloat16 or torch.float32")
    if out is None:
        return shape, usual if out_dtype is None else out_dtype
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must have shape {shape}")
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out has dtype {out.dtype} and out_dtype is {out_dtype}; they must be the same")
    return shape, out.dtype


def check_matmul(tensors: Tensors, out_dtype: Any) -> tuple[Shape, torch.dtype]:
    a, b, _, c, out = tensors
    check_alike({"a": a, "b": b}, {"c": c, "out": out})
    return _check_output(product_shape(a.shape, b.shape), a.dtype, ("c", c), out, out_dtype)


def check_scalars(alpha: Any, beta: Any, c: Any) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, (float, int, Real)):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    if c is None and beta != 0:
        raise ValueError(f"beta is {beta}, but c is None; give c, or leave beta at 0")


def _layer_shape(x: torch.Tensor, name: str, weight: torch.Tensor, bias_name: str, bias: torch.Tensor | None) -> Shape:
    if weight.dim() < 2 or weight.shape[-1] != x.shape[-1] or broadcast(x.shape[:-2], weight.shape[:-2]) is None:
        raise ValueError(
            f"{name} has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} it must be [N, {x.shape[-1]}], "
            "or a batch of those that broadcasts with x"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[-2],):
        raise ValueError(f"{bias_name} has shape {tuple(bias.shape)}; it must have shape ({weight.shape[-2]},)")
    return layer_shape(x, weight)


def layer_shape(x: torch.Tensor, weight: torch.Tensor) -> Shape:
    return product_shape(x.shape, (*weight.shape[:-2], x.shape[-1], weight.shape[-2]))


def _unpacked(x: Any, weight: torch.Tensor, length: int | None) -> torch.Tensor:
    """An integer weight may be packed, and goes with any x. This stands for it, with its true shape."""
    if length is None or not isinstance(x, torch.Tensor):
        return weight
    return weight.new_empty((), dtype=x.dtype).expand(*weight.shape[:-1], length)


def check_linear(
    tensors: Tensors,
    out_dtype: Any,
    activation: Any,
    accumulate: Any,
    stands_for: torch.dtype | None = None,
    length: int | None = None,
) -> tuple[Shape, torch.dtype]:
    """`stands_for` is the dtype that x was quantized from, if x holds codes. `length` is an integer weight's K."""
    x, weight, bias, residual, out = tensors[:5]
    weight = _unpacked(x, weight, length)
    optional = {"bias": bias, "residual": residual, "out": out}
    check_alike({"x": x, "weight": weight}, optional, FLOATS if stands_for is None else CODES)
    check_one_of("activation", activation, ACTIVATIONS)
    check_one_of("accumulate", accumulate, ACCUMULATIONS)
    shape = _layer_shape(x, "weight", weight, "bias", bias)
    return _check_output(shape, x.dtype if stands_for is None else stands_for, ("residual", residual), out, out_dtype)


def check_gated(
    tensors: Tensors,
    out_dtype: Any,
    activation: Any,
    accumulate: Any,
    stands_for: torch.dtype | None,
    lengths: tuple[Any, Any],
) -> tuple[Shape, torch.dtype]:
    x, gate, gate_bias, _, out, _, _, up, _, up_bias, out_scale = tensors[:11]
    gate, up = _unpacked(x, gate, lengths[0]), _unpacked(x, up, lengths[1])
    optional = {"gate_bias": gate_bias, "up_bias": up_bias, "out": out, "out_scale": out_scale}
    check_alike({"x": x, "gate": gate, "up": up}, optional, FLOATS if stands_for is None else CODES)
    check_one_of("activation", activation, ACTIVATIONS)
    check_one_of("accumulate", accumulate, ACCUMULATIONS)
    if up.shape != gate.shape:
        raise ValueError(f"up has shape {tuple(up.shape)} and gate {tuple(gate.shape)}; they must be the same")
    _layer_shape(x, "gate", gate, "gate_bias", gate_bias)
    shape = _layer_shape(x, "up", up, "up_bias", up_bias)
    if (out_scale is not None) != (out_dtype in FP8) or (out_scale is not None and out is not None):
        raise ValueError(f"out_dtype is {out_dtype}; an FP8 out_dtype and out_scale go together, and without out")
    if out_scale is not None:
        return shape, out_dtype
    return _check_output(shape, x.dtype if stands_for is None else stands_for, ("", None), out, out_dtype)
