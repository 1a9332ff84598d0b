"""Copies operands that a kernel cannot read well in place into aligned, K-contiguous scratch.

A tile is read along whichever axis is contiguous and written along K, so the same kernel realigns and
transposes. Two operands go in one launch.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Launch, Machine, cdiv, scratch
from workbench.ops.linear import LinearArgs

from .operands import grid, matrices, without_broadcast
from .tma import addressable
from .triton_parts import follow_previous_grid, pointers


@triton.jit
def copy_tile(
    source: tl.tuple, target: tl.tuple, sizes: tl.tuple, tile: tl.tensor,
    ROWS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    inner_batch, count, k, padded_k = sizes
    across, down = tl.cdiv(k, TERMS), tl.cdiv(count, ROWS)
    rows = (tile // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    terms = (tile % across).to(tl.int64) * TERMS + tl.arange(0, TERMS)[None, :]
    matrix = tile // across // down
    outer, inner = matrix // inner_batch, matrix % inner_batch
    values = tl.load(pointers(source, outer, inner, rows, terms), mask=(rows < count) & (terms < k), other=0)
    # Filling the padding too lets every store be 16 bytes wide.
    tl.store(pointers(target, outer, inner, rows, terms), values, mask=(rows < count) & (terms < padded_k))


@triton.jit(do_not_specialize=["first_tiles"])
def repack_tiles(
    source: tl.tuple, target: tl.tuple, sizes: tl.tuple, second_source: tl.tuple, second_target: tl.tuple,
    second_sizes: tl.tuple, first_tiles: tl.tensor,
    ROWS: tl.constexpr, TERMS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow_previous_grid(OVERLAP)
    tile = tl.program_id(0)
    if tile < first_tiles:
        copy_tile(source, target, sizes, tile, ROWS, TERMS)
    elif second_source is not None:
        copy_tile(second_source, second_target, second_sizes, tile - first_tiles, ROWS, TERMS)


ROWS = 32


class Repacker:
    """Collects copies of tensors whose elements are equally wide."""

    def __init__(self, machine: Machine) -> None:
        self._overlap, self._terms = machine.arch >= 90, 0
        self._jobs: list[tuple[Any, ...]] = []  # the kernel's three arguments
        self._tiles: list[int] = []

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the launches will fill. Its rows are followed by zeros, up to a multiple of 16 bytes."""
        source = without_broadcast(tensor)
        *batch, count, k = source.shape
        # Rows that start on a cache line load fastest; short ones are not worth that padding.
        padded_k = k + -k % ((128 if k >= 512 else 16) // source.element_size())
        target = scratch((*batch, count, padded_k), source.dtype)
        # Triton cannot make an FP8 zero from an integer, and a copy needs only the bytes.
        moved = (each.view(torch.int8) if each.element_size() == 1 else each for each in (source, target))
        self._terms = 128 if source.element_size() == 1 else 64
        self._jobs.append((*map(matrices, moved), (batch[1], count, k, padded_k)))
        self._tiles.append(math.prod(batch) * cdiv(count, ROWS) * cdiv(k, self._terms))
        return target[..., :k]

    def launches(self) -> list[Launch]:
        constants, found = {"ROWS": ROWS, "TERMS": self._terms, "OVERLAP": self._overlap}, []
        for first in range(0, len(self._jobs), 2):
            jobs, tiles = [*self._jobs[first : first + 2], (None,) * 3], self._tiles[first : first + 2]
            values = *jobs[0], *jobs[1], tiles[0]
            found.append(Launch(repack_tiles, grid(sum(tiles)), values, constants, overlap=self._overlap))
        return found


def tma_operands(args: LinearArgs, *, transposed_too: bool) -> tuple[list[tuple[torch.Tensor, bool]], list[Launch]]:
    """x and the weights as TMA can address them, and the launches, if any, that must come first.

    Each comes with whether K is its contiguous axis. If it is not, which only `transposed_too` allows,
    the view is [..., K, rows].
    """
    operands, repacker = [], Repacker(args.machine)
    for tensor in (args.x, args.weight, *([] if args.up is None else [args.up])):
        view, k_major = addressable(tensor), True
        if view is None and transposed_too:
            view, k_major = addressable(tensor.mT), False
        if view is None:
            view, k_major = addressable(repacker.copy(tensor)), True
        assert view is not None
        operands.append((view, k_major))
    return operands, repacker.launches()
