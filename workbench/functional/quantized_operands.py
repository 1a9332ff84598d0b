"""Gets a product's operands, of which some are QTensors, into the form that a kernel takes."""

from dataclasses import replace
from typing import Any

import torch

from ..formats import Format, parse
from ..formats.reference import spread
from . import calls
from .checks import check_tensor
from .qtensor import QTensor

K_STEP = 32  # the fewest terms that the tensor cores take in 8 bits


def _has_kernel(form: Format) -> bool:
    return form.is_plain_byte and form.block_cols % K_STEP == 0


def runs_natively(x: Any, *weights: Any) -> bool:
    if not all(isinstance(operand, QTensor) and _has_kernel(operand._form) for operand in (x, *weights)):
        return False
    return all(w.format == weights[0].format and w._form.is_integer == x._form.is_integer for w in weights)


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


def note_emulation() -> None:
    if not torch.compiler.is_compiling() and (ran := calls.last_choice()):
        calls.last.choice = replace(ran, source="emulated: the operands were dequantized to fp32", ours=False)
