"""Gets a product's operands, of which some are QTensors, into the form that a kernel takes."""

from dataclasses import replace
from typing import Any

import torch

from ..core import Operand
from ..formats import Format
from ..formats.reference import spread
from . import dispatch
from .checks import check_tensor
from .qtensor import QTensor

K_STEP = 32  # the fewest terms that the tensor cores take in 8 bits


def _takes_as_bytes(operand: Any) -> bool:
    if not isinstance(operand, QTensor):
        return False
    return operand._form.is_plain_byte and operand._form.block_cols % K_STEP == 0 and operand._order is None


def goes_with_any_x(form: Format, codes: torch.Tensor) -> bool:
    """Whether a weight is multiplied as it is stored, whatever x is: so are integers, and FP8 on a GPU."""
    return (form.is_integer or (form.is_plain_byte and not codes.is_cpu)) and codes.shape[-1] > 0


def is_weight_only(weight: Any) -> bool:
    return isinstance(weight, QTensor) and goes_with_any_x(weight._form, weight._stored)


def weight_operand(weight: QTensor) -> Operand:
    length = weight._shape[-1] if is_weight_only(weight) else None
    return Operand(weight._stored, weight._scales, weight._zeros, weight._order, weight._form.name, None, length)


def x_operand(x: Any, weight: Any, *others: Any) -> Operand | None:
    """x as a kernel takes it beside these quantized weights. None if they have to be dequantized."""
    if not isinstance(weight, QTensor):
        return None
    for up in others:
        if not (isinstance(up, QTensor) and up.format == weight.format and up._order is weight._order):
            return None
    any_x = is_weight_only(weight)
    meets_bytes = _takes_as_bytes(weight) or (any_x and weight._stored.is_cpu)
    if _takes_as_bytes(x) and x._form.is_integer == weight._form.is_integer and meets_bytes:  # noqa: SIM102
        if weight._order is None or not x._form.block_cols:  # act-order would scatter x's groups
            scales, name = by_rows(x)
            return Operand(x._stored, scales, format=name, stands_for=x.dtype)
    return Operand(x.dequantize(torch.float32) if isinstance(x, QTensor) else x) if any_x else None


def by_rows(x: QTensor) -> tuple[torch.Tensor, str]:
    """x's scales and format, with a block of several rows repeated for each, so that rows can fold with the batch."""
    form = x._form
    if form.block_rows <= 1:
        return x.scales, form.name
    scales = spread(x.scales, form._replace(block_cols=1), tuple(x.shape))
    return scales, form.with_block(f"g{form.block_cols}").name


def widened(**operands: Any) -> list[Operand]:
    """In fp32, which holds every format's values, for a product that no kernel takes as it is."""
    for name, operand in operands.items():
        if not isinstance(operand, QTensor):
            check_tensor(name, operand)
    return [
        Operand(each.dequantize(torch.float32) if isinstance(each, QTensor) else each.float())
        for each in operands.values()
    ]


def note_emulation(dequantized: str) -> None:
    if dequantized and not torch.compiler.is_compiling() and (ran := dispatch.last_choice()):
        dispatch.last.choice = replace(ran, source=f"emulated: {dequantized} dequantized to fp32", ours=False)
