"""Runs the quantize and dequantize kernels. Arguments are already checked."""

from typing import Any

import torch

from ..backends.plan import stand_in
from ..core import Problem, scratch
from ..core.machine import machine_of
from ..formats import STORAGE_NAMES, Format, ScaleOptions, packing, parse, reference
from ..ops.quantize import ScalingArgs
from . import dispatch, layout
from .dispatch import Description
from .layout import Named
from .watched import is_plain


def _views(tensors: list[torch.Tensor], form: Format) -> list[torch.Tensor]:
    """The source, the target and the blocks' values as batches of matrices, with as few axes as their strides allow."""
    tensors = [tensor[None] if tensor.dim() == 1 else tensor for tensor in tensors]
    # Rows can merge with the batch unless a block spans several of them.
    kept = 1 if form.block_rows == 1 or form.per_tensor else 2
    leading = tensors[0].shape[:-kept]
    tensors = [tensor.expand(*leading, *[-1] * kept) for tensor in tensors]
    axes = layout.merged_axes(leading, [tensor.stride()[:-kept] for tensor in tensors])
    axes = axes or [(1, (0,) * len(tensors))] * (2 - kept)
    return [
        tensor.as_strided(
            (*(size for size, _ in axes), *tensor.shape[-kept:]),
            (*(strides[place] for _, strides in axes), *tensor.stride()[-kept:]),
        )
        for place, tensor in enumerate(tensors)
    ]


def _empty_outputs(x: torch.Tensor, form: Format, given: torch.Tensor | None, scale_dtype: torch.dtype) -> Named:
    shape = tuple(x.shape)
    scales = x.new_empty(form.scale_shape(shape), dtype=scale_dtype if given is None else given.dtype)
    outputs = {"out": packing.empty(shape, form, x.device), "scales": scales}
    return outputs | {"zeros": torch.empty_like(scales, dtype=torch.uint8)} if form.asym else outputs


def _describe(tensors: Named, form: Format, options: ScaleOptions, wide: torch.dtype | None) -> Description:
    """It dequantizes to `wide`, or else quantizes. There is no plan for more unmergeable axes than kernels take."""
    named, device = {name: stand_in(tensor) for name, tensor in tensors.items()}, tensors["x"].device
    if wide is None:
        named |= _empty_outputs(named["x"], form, named.get("given"), options.scale_dtype)
        op, x, out = "quantize", STORAGE_NAMES[named["x"].dtype], form.name
    else:
        named["out"] = scratch(named["x"].shape, wide)
        op, x, out = "dequantize", form.name, STORAGE_NAMES[wide]
    views: dict[str, Any] = {"given": None, "is_tensor_scale_given": "tensor_scale" in tensors}
    matrices = {name: each for name, each in named.items() if name != "tensor_scale"}
    views |= zip(matrices, _views(list(matrices.values()), form), strict=True)
    if form.rule.has_tensor_scale:
        views["tensor_scale"] = named.setdefault("tensor_scale", scratch((), torch.float32))
    *batch, m, k = views["x"].shape
    if len(batch) > layout.MAX_BATCH_AXES:
        return Description(named)
    problem = Problem(m=m, k=k, x=x, out=out, op=op, batch=views["x"].shape[:-2].numel(), device=device.type)
    return Description(named, problem, ScalingArgs(**views, options=options, machine=machine_of(str(device))))


def _run(tensors: Named, form: Format, options: ScaleOptions, wide: torch.dtype | None = None) -> list[torch.Tensor]:
    call = dispatch.prepare((form.name, options, wide), tensors, lambda: _describe(tensors, form, options, wide))
    if call.plan is None:
        return _run({name: tensor.contiguous() for name, tensor in tensors.items()}, form, options, wide)
    return call.run(tensors)


def quantize_plain(
    x: torch.Tensor, form: Format, given: torch.Tensor | None, options: ScaleOptions
) -> list[torch.Tensor]:
    """The stored codes, the scales, and any zero points."""
    if x.numel():
        return _run({"x": x} if given is None else {"x": x, "given": given.contiguous()}, form, options)
    outputs = list(_empty_outputs(x, form, given, options.scale_dtype).values())
    for output, blocks in zip(outputs[1:], reference.quantize(x, form, given, options)[1:], strict=False):
        output.copy_(blocks)  # type: ignore[arg-type]
    return outputs


def quantize_any(
    x: torch.Tensor, form: Format, options: ScaleOptions, tensor_scale: torch.Tensor | None, draws: torch.Tensor | None
) -> reference.Quantized:
    """With dynamic scales, on plain tensors that are not empty. The codes are as stored."""
    given = {name: each for name, each in (("tensor_scale", tensor_scale), ("draws", draws)) if each is not None}
    codes, scales, *more = _run({"x": x, **given}, form, options)
    zeros = more.pop(0) if form.asym else None
    return reference.Quantized(codes, scales, zeros, more[0] if more else tensor_scale)


@torch.library.custom_op("workbench::quantize", mutates_args=())
def quantize_op(
    x: torch.Tensor, name: str, given: torch.Tensor | None, scale_dtype: torch.dtype, floor: float, saturate: bool
) -> list[torch.Tensor]:
    return quantize_plain(x, parse(name), given, ScaleOptions(scale_dtype, floor, saturate))


def _dequantize(codes: torch.Tensor, scales: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
    if not codes.numel():
        return codes.new_empty(codes.shape, dtype=dtype)
    return _run({"x": codes, "scales": scales}, parse(name), reference.PLAIN, dtype)[0]


quantize_op.register_fake(lambda x, name, given, dtype, *_: [*_empty_outputs(x, parse(name), given, dtype).values()])
dequantize_op = torch.library.custom_op("workbench::dequantize", _dequantize, mutates_args=())
dequantize_op.register_fake(lambda codes, scales, name, dtype: codes.new_empty(codes.shape, dtype=dtype))


def quantize_to_stored(
    x: torch.Tensor, form: Format, given: torch.Tensor | None, options: ScaleOptions
) -> reference.Quantized:
    if is_plain((x,) if given is None else (x, given)):
        return reference.Quantized(*quantize_plain(x, form, given, options))
    return reference.Quantized(*quantize_op(x, form.name, given, *options))


def dequantize_bytes(codes: torch.Tensor, scales: torch.Tensor, form: Format, dtype: torch.dtype) -> torch.Tensor:
    if scales.requires_grad and torch.is_grad_enabled():
        return reference.dequantize(reference.Quantized(codes, scales), form, dtype)  # which autograd can follow
    return (_dequantize if is_plain((codes, scales)) else dequantize_op)(codes, scales, form.name, dtype)
