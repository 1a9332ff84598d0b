"""Gets a product's operands, of which some are QTensors, into the form that a kernel takes."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..formats import parse
from ..formats.reference import spread
from . import calls
from .checks import check_tensor
from .qtensor import QTensor

K_STEP = 32  # the fewest terms that the tensor cores take in 8 bits


class Native(NamedTuple):
    """x as a kernel takes it."""

    x: torch.Tensor
    x_scales: torch.Tensor | None
    formats: tuple[str, str]
    stands_for: torch.dtype | None  # what x was quantized from, if it is still codes


def _takes_as_bytes(operand: Any) -> bool:
    if not isinstance(operand, QTensor):
        return False
    return operand._form.is_plain_byte and operand._form.block_cols % K_STEP == 0 and operand._order is None


def goes_with_any_x(weight: Any) -> bool:
    """Whether it is multiplied as it is stored, whatever x is: so are integers, and FP8 on a GPU."""
    if not isinstance(weight, QTensor) or weight.shape[-1] == 0:
        return False
    return weight._form.is_integer or (weight._form.is_plain_byte and not weight._stored.is_cpu)


def native(x: Any, weight: Any, up: Any = None) -> Native | None:
    """None if the weights have to be dequantized."""
    if not isinstance(weight, QTensor):
        return None
    if up is not None and not (isinstance(up, QTensor) and up.format == weight.format and up._order is weight._order):
        return None
    any_x = goes_with_any_x(weight)
    meets_bytes = _takes_as_bytes(weight) or (any_x and weight._stored.is_cpu)
    if _takes_as_bytes(x) and x._form.is_integer == weight._form.is_integer and meets_bytes:  # noqa: SIM102
        if weight._order is None or not x._form.block_cols:  # act-order would scatter x's groups
            x_scales, x_format = by_rows(x)
            return Native(x.codes, x_scales, (x_format, weight.format), x.dtype)
    if not any_x:
        return None
    return Native(x.dequantize(torch.float32) if isinstance(x, QTensor) else x, None, ("", weight.format), None)


def by_rows(x: QTensor) -> tuple[torch.Tensor, str]:
    """x's scales and format, with a block of several rows repeated for each, so that rows can fold with the batch."""
    form = x._form
    if form.block_rows <= 1:
        return x.scales, form.name
    scales = spread(x.scales, form._replace(block_cols=1), tuple(x.shape))
    return scales, parse(f"{form.element}/g{form.block_cols}").name


def widened(**operands: Any) -> list[torch.Tensor]:
    """In fp32, which holds every format's values, for a product that no kernel takes as it is."""
    for name, operand in operands.items():
        if not isinstance(operand, QTensor):
            check_tensor(name, operand)
    return [each.dequantize(torch.float32) if isinstance(each, QTensor) else each.float() for each in operands.values()]


def note_emulation(dequantized: str = "the operands were") -> None:
    if not torch.compiler.is_compiling() and (ran := calls.last_choice()):
        calls.last.choice = replace(ran, source=f"emulated: {dequantized} dequantized to fp32", ours=False)
