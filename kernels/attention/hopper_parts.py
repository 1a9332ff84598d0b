"""Device code of the Hopper kernels. They are in Gluon, the part of Triton in which a kernel schedules itself.

One warp keeps rings of shared memory loading, and two warpgroups each own 64 rows of a tile.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from workbench.backends.triton.private import mark
from workbench.core import Machine, Problem, Refusal, TensorMap
from workbench.ops.attention import window_of

from ..common.operands import grid
from . import shared

ROWS = gl.constexpr(64)  # of one warpgroup
# With the loader's, these fill an SM's registers.
CONSUMER_REGISTERS, LOADER_REGISTERS = gl.constexpr(240), gl.constexpr(24)
LARGEST_HEAD = 128
OPTIONS = {"num_warps": 4, "maxnreg": 168}

if not hasattr(gl, "thread_barrier"):  # renamed after Triton 3.6
    gl.thread_barrier = gl.barrier


def _declines(problem: Problem, machine: Machine) -> str:
    if problem.k > LARGEST_HEAD or window_of(problem):
        return f"it takes head sizes up to {LARGEST_HEAD}, and no window"
    return shared.declines(problem, machine) or (
        "TMA stores heads whose size is a multiple of 8" if problem.k % 8 else ""
    )


TRAITS: dict[str, Any] = shared.TRAITS | {"archs": (90,), "needs": "an sm_90 GPU", "declines": _declines}


def tensor_map(tensor: torch.Tensor, rows: int, head: int) -> TensorMap:
    if 0 in tensor.stride():
        raise Refusal("an operand is broadcast along its sequences or heads; give k and v fewer heads instead")
    return TensorMap(tensor, (1, 1, rows, head))


def persistent_grid(units: int, machine: Machine) -> tuple[int]:
    grid(2 * units)  # they are counted in 32 bits, one lap past the last
    return (min(units, machine.sms),)


@gluon.jit
def unit_of(lap: gl.tensor) -> gl.tensor:
    """Odd laps run backwards, which evens out causal tiles."""
    block, blocks = gl.program_id(0), gl.num_programs(0)
    return lap * blocks + (block if lap % 2 == 0 else blocks - 1 - block)


@gluon.jit
def count_laps(units: gl.tensor) -> gl.tensor:
    whole = units // gl.num_programs(0)
    return whole + (unit_of(whole) < units).to(gl.int32)


@gluon.jit
def make_buffers(source: tma.tensor_descriptor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [SLOTS] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(SLOTS: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> gl.tuple:
    """For each slot, a barrier that says that it is full, and one that says that it is free."""
    return make_barriers(SLOTS, WRITERS), make_barriers(SLOTS, READERS)


@gluon.jit
def place_in(ring: gl.tuple, count: gl.tensor) -> gl.tuple:
    """The slot, and its barriers' phase."""
    unsigned = count.to(gl.uint32)
    return (unsigned % ring[0].shape[0]).to(gl.int32), (unsigned // ring[0].shape[0] % 2).to(gl.int32)


@gluon.jit
def reserve(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    """Waits until the slot is free. On the first lap that passes at once."""
    slot, phase = place_in(ring, count)
    mbarrier.wait(ring[1].index(slot), phase ^ 1)
    return slot


@gluon.jit
def fill(ring: gl.tuple, count: gl.tensor) -> None:
    """Says that this warpgroup has written its part of a slot."""
    hopper.fence_async_shared()
    gl.thread_barrier()
    mbarrier.arrive(ring[0].index(place_in(ring, count)[0]))


@gluon.jit
def acquire(ring: gl.tuple, count: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """A free slot, and the barrier to load it under."""
    mark("waiting for a free stage", "producer")
    slot = reserve(ring, count)
    mark("loading")
    mbarrier.expect(ring[0].index(slot), BYTES)
    return slot, ring[0].index(slot)


@gluon.jit
def load(
    source: tma.tensor_descriptor, buffers: gl.shared_memory_descriptor, acquired: gl.tuple, sequence: gl.tensor,
    head: gl.tensor, row: gl.tensor,
) -> None:  # fmt: skip
    tma.async_copy_global_to_shared(source, [sequence, head, row, 0], acquired[1], buffers.index(acquired[0]))


@gluon.jit
def take(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    """Waits until the slot is full."""
    slot, phase = place_in(ring, count)
    mbarrier.wait(ring[0].index(slot), phase)
    return slot


@gluon.jit
def keep_order(ring: gl.tuple, count: gl.tensor) -> None:
    """Waits for a slot held already. Without that branch, ptxas lifts a wait above the work meant to hide it."""
    take(ring, count)


@gluon.jit
def release(ring: gl.tuple, count: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(place_in(ring, count)[0]))


@gluon.jit
def tile_in(buffers: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.constexpr_function
def sums_layout(cols: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16])


@gluon.jit
def zero_sums(COLS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLS], gl.float32, sums_layout(COLS))


@gluon.jit
def issue_dots(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts a · bᵀ."""
    return hopper.warpgroup_mma(a, b.permute((1, 0)), zero_sums(b.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_operand(values: gl.tensor, other: gl.shared_memory_descriptor) -> gl.tensor:
    """Sums lie in the registers just as wgmma wants its first operand."""
    layout: gl.constexpr = gl.DotOperandLayout(0, sums_layout(other.shape[1]), 2)
    return gl.convert_layout(values.to(other.dtype), layout, assert_trivial=True)


@gluon.jit
def store(
    out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, values: gl.tensor, sequence: gl.tensor,
    head: gl.tensor, row: gl.tensor,
) -> None:  # fmt: skip
    """It drains during the next tile."""
    mark("epilogue")
    tma.store_wait(0)
    gl.thread_barrier()
    staging.reshape([staging.shape[2], staging.shape[3]]).store(values.to(out.dtype))
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(out, [sequence, head, row, 0], staging)
