"""What every layout decodes to, and the steps that they share."""

from typing import NamedTuple

import torch

from ...core.errors import naming
from ...formats import Format
from ...functional import QTensor
from ...functional.checks import FLOATS
from .tensor_files import TensorFiles, check_shape

WORDS, INDICES, BYTES = (torch.int32,), (torch.int32, torch.int64), (torch.uint8,)


class Layer(NamedTuple):
    weight: QTensor  # [N, K]
    x_format: str | None = None
    x_scale: torch.Tensor | None = None  # static; for NVFP4, its second level


def integer_weight(
    layer: str,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    form: Format,
    group_index: torch.Tensor | None = None,
) -> QTensor:
    """From unsigned codes and zero points. Without zero points it is symmetric."""
    name = form.name.removesuffix("/asym")
    if zeros is None:
        codes = (codes - 2 ** (form.bits - 1)).view(torch.int8)
    else:
        name, zeros = f"{name}/asym", zeros.contiguous()
    with naming(f"{layer}.weight"):
        return QTensor.from_codes(codes.contiguous(), scales.contiguous(), name, zeros, group_index=group_index)


def fp4_weight(
    name: str, pairs: torch.Tensor, scales: torch.Tensor, form: Format, tensor_scale: torch.Tensor | None = None
) -> QTensor:
    """From two codes in each byte, the first in its low half. `name` is the scales'."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
    scales = in_blocks(name, scales, form, tuple(codes.shape)).contiguous()
    return QTensor.from_codes(codes, scales, form.name, tensor_scale=tensor_scale)


def in_blocks(name: str, values: torch.Tensor, form: Format, shape: tuple[int, ...]) -> torch.Tensor:
    """Scales or zero points of a weight. Writers differ on whether a last axis of one entry is kept."""
    blocks = form.scale_shape(shape)
    if values.dim() < 2 and blocks == (values.numel(), 1):
        return values.reshape(blocks)
    check_shape(name, values, blocks, f"for {form.name} on a weight of shape {list(shape)} ")
    return values


def take_scale(files: TensorFiles, name: str) -> torch.Tensor:
    scale = files.take(name, FLOATS)
    if scale.numel() != 1 or not 0 < float(scale) < torch.inf:
        raise ValueError(f"{name} is {scale.flatten()[:4].tolist()}; it must be one positive, finite number")
    return scale.float().reshape(())


def checked_group_index(name: str, index: torch.Tensor, form: Format) -> torch.Tensor | None:
    """None for a weight with one group."""
    length = len(index)
    size = min(form.block_cols or length, length)
    due = torch.arange(length) // size
    if int(index.min()) < 0 or int(index.max()) > due[-1]:
        raise ValueError(
            f"{name} runs from {int(index.min())} to {int(index.max())}; it must lie from 0 to {int(due[-1])}"
        )
    if not torch.equal(index.sort().values.long(), due):
        raise ValueError(f"{name} makes groups of unequal sizes; it must put {size} features in each but the last")
    return index if due[-1] else None


def reblocked(values: torch.Tensor, old: Format, new: Format, shape: tuple[int, ...]) -> torch.Tensor:
    """For each of the new blocks, the value of the old block in which it starts."""
    for axis, old_size, new_size in ((0, old.block_rows, new.block_rows), (1, old.block_cols, new.block_cols)):
        starts = torch.arange(0, shape[axis], new_size or shape[axis], device=values.device)
        values = values.index_select(axis, starts // (old_size or shape[axis]))
    return values


def second_scales(layer: Layer) -> list[float | None]:
    """The weight's and x's, where they are in NVFP4."""
    held = layer.weight.tensor_scale, layer.x_scale if layer.x_format == "nvfp4" else None
    return [None if each is None else float(each.flatten()[0]) for each in held]
