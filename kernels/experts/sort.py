"""Sorts a layer's slots by expert, in one launch. Triton has no atomics in shared memory, so its way is slower."""

from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workbench.core import CudaFunction, Launch, Machine, cdiv

from ..common.operands import HEADERS
from ..common.triton_parts import follow_previous_grid

FUNCTION = CudaFunction(Path(__file__).with_suffix(".cu"), "sort_slots", HEADERS)
MOST_BLOCKS = 32


class Sorted(NamedTuple):
    """All are int32."""

    counts: torch.Tensor  # of each expert
    tokens: torch.Tensor  # of each sorted slot
    places: torch.Tensor  # of each slot, unless it is skipped
    tickets: torch.Tensor  # two counters, which `cuda_sort` clears

    @classmethod
    def empty(cls, ids: torch.Tensor, experts: int) -> "Sorted":
        sizes = experts, ids.numel(), ids.numel(), 2
        return cls(*(torch.empty(size, dtype=torch.int32, device=ids.device) for size in sizes))


def cuda_sort(ids: torch.Tensor, into: Sorted, machine: Machine) -> Launch:
    slots, threads = ids.numel(), 128 if ids.numel() <= 256 else 1024
    share = threads * cdiv(slots, threads * MOST_BLOCKS) if slots > 2 * threads else slots
    params = {"ids": ids, **into._asdict(), "slots": slots, "share": share}
    macros = {"EXPERTS": len(into.counts), "CHOSEN": ids.shape[1], "THREADS": threads}
    return Launch(FUNCTION, (cdiv(slots, share),), (params,), macros, threads=threads, overlap=machine.arch >= 90)


@triton.jit(do_not_specialize=["slots"])
def gather_slots(
    ids: tl.tensor, counts: tl.tensor, tokens: tl.tensor, places: tl.tensor, slots: tl.tensor,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert reads every id. Each lane counts the slots that it meets, and gets a run for them."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    follow_previous_grid(OVERLAP)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        owners = tl.load(ids + first + lanes, mask=first + lanes < slots, other=-1)
        earlier, own = earlier + ((owners >= 0) & (owners < expert)), own + (owners == expert)
    tl.store(counts + expert, tl.sum(own))
    sorted_at = tl.sum(earlier) + tl.cumsum(own) - own
    for first in range(0, slots, BLOCK):
        is_own = tl.load(ids + first + lanes, mask=first + lanes < slots, other=-1) == expert
        tl.store(places + first + lanes, sorted_at, mask=is_own)
        tl.store(tokens + sorted_at, (first + lanes) // CHOSEN, mask=is_own)
        sorted_at += is_own


def triton_sort(ids: torch.Tensor, into: Sorted, machine: Machine) -> Launch:
    (block, warps), overlap = (128, 1) if ids.numel() <= 128 else (2048, 8), machine.arch >= 90
    constants = {"CHOSEN": ids.shape[1], "BLOCK": block, "OVERLAP": overlap, "num_warps": warps}
    return Launch(gather_slots, (len(into.counts),), (ids, *into[:3], ids.numel()), constants, overlap=overlap)
