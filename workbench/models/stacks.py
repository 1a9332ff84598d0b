"""A stack is a QTensor [experts, N, K]. These make one from its experts' matrices, and take it apart again."""

from collections.abc import Sequence
from typing import Any

import torch

from ..formats.reference import Quantized
from ..functional import QTensor


def stack_of(experts: Sequence[Sequence[QTensor]]) -> QTensor:
    """Each expert's matrices go one below the other. Scales per tensor that differ become scales per row."""
    pieces = [piece for each in experts for piece in each]
    first, form = pieces[0], pieces[0]._form
    if any((each.format, each.shape) != (first.format, first.shape) for each in pieces):
        raise ValueError("its experts differ in format or shape")
    if any(each.group_index is not None for each in pieces):
        raise ValueError("each of its experts has an act-order of its own")
    if first.tensor_scale is not None and form.block_rows != 1:
        raise ValueError(f"each of its experts has a second scale, and the blocks of {form.label} span rows")
    if len(experts[0]) > 1 and not form.per_tensor and first.shape[0] % (form.block_rows or first.shape[0] + 1):
        raise ValueError(f"gate and up have {first.shape[0]} rows, which are not whole blocks of {form.name}")

    def joined(name: str, rows: int = -1) -> Any:
        if getattr(first, name) is not None:
            whole = torch.cat([torch.atleast_2d(getattr(each, name)).expand(rows, -1) for each in pieces])
            return whole.unflatten(0, (len(experts), -1))

    blocks = [joined(name, first.shape[0] if form.per_tensor else -1) for name in ("scales", "zeros")]
    if form.per_tensor and all(each is None or bool((each == each[0, 0]).all()) for each in blocks):
        blocks = [None if each is None else each[:1, :1].clone() for each in blocks]
    elif form.per_tensor:
        form = form.with_block("row")
    shape = torch.Size((len(experts), len(experts[0]) * first.shape[0], first.shape[1]))
    parts = Quantized(joined("_stored"), blocks[0], blocks[1], joined("tensor_scale", first.shape[0]))
    return QTensor(parts, form, first.dtype, shape)


def matrices_of(stack: QTensor, expert: int, count: int) -> list[QTensor]:
    """Views of one expert's rows, in so many equal parts."""
    form, shape = stack._form, torch.Size((stack.shape[1] // count, stack.shape[2]))

    def parts(values: torch.Tensor | None) -> Sequence[Any]:
        if values is None or form.per_tensor:
            return [None if values is None else values[0]] * count
        return values[expert].chunk(count)

    second = None if stack.tensor_scale is None else stack.tensor_scale.expand(*stack.shape[:2], 1)
    found = zip(stack._stored[expert].chunk(count), *map(parts, (stack.scales, stack.zeros, second)), strict=True)
    return [QTensor(Quantized(*each), form, stack.dtype, shape) for each in found]
