"""Runs the quantize and dequantize kernels, for FP8 and integers. Arguments are already checked."""

from collections.abc import Callable
from typing import Any

import torch

from ..backends.plan import ALIGNMENT, Plan, stand_in
from ..core import Candidate, Problem
from ..core.machine import machine_of
from ..formats import STORAGE_NAMES, Format, packing, parse, reference
from ..formats.reference import Rule
from ..ops.quantize import ScalingArgs
from ..tuning import choice
from . import calls, layout

Repeater = Callable[[torch.Tensor], reference.Quantized]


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


def _prepare(op: str, tensors: list[torch.Tensor], form: Format, rule: Rule) -> tuple[choice.Choice, Plan] | None:
    """None if the source has more unmergeable axes than the kernels take."""
    operands, device = [stand_in(tensor) for tensor in tensors], tensors[0].device
    source, target, scales, *more = _views(operands, form)
    if source.dim() > layout.MAX_BATCH_AXES + 2:
        return None
    zeros = more.pop(0) if form.asym else None
    machine, wide = machine_of(str(device)), STORAGE_NAMES[(source if op == "quantize" else target).dtype]
    x, out = (wide, form.name) if op == "quantize" else (form.name, wide)
    m, k = source.shape[-2:]
    problem = Problem(m=m, k=k, x=x, out=out, op=op, batch=source.shape[:-2].numel(), device=device.type)
    args = ScalingArgs(source, target, scales, more[0] if more else None, rule, machine, zeros)

    def make(candidate: Candidate) -> Plan:
        return Plan(candidate.kernel.launches(problem, args, candidate.config), operands, machine, device)

    return choice.choose(problem, machine, make)


def _prepared(
    op: str, tensors: list[torch.Tensor], pointers: list[int], form: Format, rule: Rule
) -> tuple[choice.Choice, Plan] | None:
    layouts = [
        (t.shape, t.stride(), t.dtype, pointer % ALIGNMENT) for t, pointer in zip(tensors, pointers, strict=True)
    ]
    key = op, form.name, rule, tensors[0].device, *layouts
    return calls.known.get(key) or calls.remember(key, _prepare(op, tensors, form, rule))


def _run(op: str, tensors: list[torch.Tensor], form: Format, rule: Rule) -> None:
    pointers = [tensor.data_ptr() for tensor in tensors]
    prepared = _prepared(op, tensors, pointers, form, rule)
    if prepared is None:
        _run(op, [tensor.contiguous() for tensor in tensors], form, rule)
    else:
        calls.last.choice, plan = prepared
        plan.run(tensors, pointers)


def repeater(tensor: torch.Tensor, stored: reference.Quantized, form: Format, rule: Rule) -> Repeater | None:
    """Quantizes more tensors of this one's layout as it was, with all that depends only on layout done."""
    outputs = [part for part in stored if part is not None]
    operands = [tensor, *outputs]
    pointers = [each.data_ptr() for each in operands]
    prepared = _prepared("quantize", operands, pointers, form, rule) if tensor.numel() else None
    if prepared is None:
        return None
    (chosen, plan), kinds = prepared, [(part.shape, part.dtype) for part in outputs]

    def repeat(tensor: torch.Tensor) -> reference.Quantized:
        tensors = [tensor, *[tensor.new_empty(shape, dtype=dtype) for shape, dtype in kinds]]
        plan.run(tensors, [each.data_ptr() for each in tensors])
        calls.last.choice = chosen
        return reference.Quantized(*tensors[1:])

    return repeat


def _empty_outputs(
    tensor: torch.Tensor, name: str, given: torch.Tensor | None, scale_dtype: torch.dtype, *rule: Any
) -> list[torch.Tensor]:
    form, shape = parse(name), tuple(tensor.shape)
    scales = tensor.new_empty(form.scale_shape(shape), dtype=scale_dtype if given is None else given.dtype)
    outputs = [packing.empty(shape, form, tensor.device), scales]
    return [*outputs, torch.empty_like(scales, dtype=torch.uint8)] if form.asym else outputs


def _quantize(
    tensor: torch.Tensor, name: str, given: torch.Tensor | None, scale_dtype: torch.dtype, floor: float, saturate: bool
) -> list[torch.Tensor]:
    """The stored codes, the scales, and any zero points."""
    form, rule = parse(name), Rule(scale_dtype, floor, saturate)
    outputs = _empty_outputs(tensor, name, given, scale_dtype)
    if tensor.numel():
        _run("quantize", [tensor, *outputs, *([] if given is None else [given.contiguous()])], form, rule)
    else:
        for output, blocks in zip(outputs[1:], reference.quantize(tensor, form, given, rule)[1:], strict=False):
            output.copy_(blocks)  # type: ignore[arg-type]
    return outputs


def _dequantize(codes: torch.Tensor, scales: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
    out = codes.new_empty(codes.shape, dtype=dtype)
    if out.numel():
        _run("dequantize", [codes, out, scales], parse(name), reference.PLAIN)
    return out


quantize_op = torch.library.custom_op("workbench::quantize", _quantize, mutates_args=())
quantize_op.register_fake(_empty_outputs)
dequantize_op = torch.library.custom_op("workbench::dequantize", _dequantize, mutates_args=())
dequantize_op.register_fake(lambda codes, scales, name, dtype: codes.new_empty(codes.shape, dtype=dtype))


def quantize_to_stored(
    tensor: torch.Tensor, form: Format, given: torch.Tensor | None, rule: Rule
) -> reference.Quantized:
    run = _quantize if calls.is_plain((tensor, given)) else quantize_op
    return reference.Quantized(*run(tensor, form.name, given, *rule))


def dequantize_bytes(codes: torch.Tensor, scales: torch.Tensor, form: Format, dtype: torch.dtype) -> torch.Tensor:
    if scales.requires_grad and torch.is_grad_enabled():
        return reference.dequantize(reference.Quantized(codes, scales), form, dtype)  # which autograd can follow
    return (_dequantize if calls.is_plain((codes, scales)) else dequantize_op)(codes, scales, form.name, dtype)
