"""Gets a product's operands, of which some are QTensors, into the form that a kernel takes."""

from dataclasses import replace
from typing import Any

import torch

from ..core import Operand
from ..formats import Format, parse
from ..formats.names import K_STEP, TABLE_BITS, is_w4a8
from ..formats.reference import spread
from . import dispatch
from .checks import check_tensor
from .qtensor import QTensor


def _is_bytes(form: Format) -> bool:
    return form.is_plain_byte and form.block_cols % K_STEP == 0


def _is_decoded(weight: Format, on_cpu: bool) -> bool:
    if on_cpu:
        return weight.is_plain_integer or weight.by_table
    return weight.element.native or weight.bits <= TABLE_BITS


def _meet_as_codes(x: Format, weight: Format, on_cpu: bool) -> bool:
    takes_weight = _is_bytes(weight) or (on_cpu and weight.is_plain_integer)
    alike = _is_bytes(x) and x.is_integer == weight.is_integer and takes_weight
    return alike or (not on_cpu and is_w4a8(x._replace(block_rows=1), weight))


def emulation(x_format: str | None, weight_format: str, on_cpu: bool) -> str:
    """What a product of these formats costs for want of a kernel; empty if it has one."""
    x, weight = parse(x_format or "fp32"), parse(weight_format)
    if _meet_as_codes(x, weight, on_cpu) and (x.is_integer or not on_cpu):
        return ""
    if not _is_decoded(weight, on_cpu):
        return "each call dequantizes the whole weight to fp32, which is slower than leaving it unquantized"
    return "each call quantizes x and dequantizes it again, which is slower than leaving x alone" * x.quantized


def goes_with_any_x(form: Format, codes: torch.Tensor) -> bool:
    """Whether a weight is multiplied as it is stored, whatever x is."""
    return _is_decoded(form, codes.is_cpu) and codes.shape[-1] > 0


def is_weight_only(weight: Any) -> bool:
    return isinstance(weight, QTensor) and goes_with_any_x(weight._form, weight._stored)


def weight_operand(weight: QTensor) -> Operand:
    length = weight._shape[-1] if is_weight_only(weight) else None
    factors = None if weight._tensor_scale is None else weight._tensor_scale.expand(*weight._shape[:-1], 1)
    parts = weight._stored, weight._scales, weight._zeros, weight._order, factors
    return Operand(*parts, weight._form.name, None, length)


def x_operand(x: Any, weight: Any, *others: Any) -> Operand | None:
    """x as a kernel takes it beside these quantized weights. None if they have to be dequantized."""
    if not isinstance(weight, QTensor):
        return None
    for up in others:
        if not (isinstance(up, QTensor) and up._form == weight._form and up._order is weight._order):
            return None
        if up._scales.dtype != weight._scales.dtype:
            return None
    any_x = is_weight_only(weight)
    if (
        isinstance(x, QTensor)
        and x._order is None
        and _meet_as_codes(x._form, weight._form, x._stored.is_cpu)
        and (any_x or weight._form.is_plain_byte)
    ):
        takes_order = (x._stored.is_cpu or weight._form.bits < 8) and not x._form.block_cols  # it would scatter groups
        if weight._order is None or takes_order:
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
