"""Divides an SM's shared memory and registers among the warps of a Hopper block."""

from functools import cache
from typing import NamedTuple

from workbench.core import OutOfResources, cdiv

SM_SHARED_BYTES = 228 * 1024
RESERVED_BYTES = 1024  # of each block, by the driver
CONSUMERS = {64: 1, 128: 2, 192: 3, 256: 2}  # warpgroups, by the tile's rows
SPARE_REGISTERS = 32  # a consumer needs these beside its accumulators

# A thread's registers at launch, by consumers and blocks per SM. An SM's four quarters each hold 512 a lane.
AT_LAUNCH = {(1, 1): 248, (1, 2): 168, (2, 1): 168, (2, 2): 96, (3, 1): 128}
# Where that is tight, the producer is a whole warpgroup, so that it can hand registers over: its own, a consumer's.
AFTER_HANDOVER = {(2, 1): (40, 232), (3, 1): (32, 160)}


class Block(NamedTuple):
    consumers: int
    per_sm: int
    producer_registers: int
    consumer_registers: int  # 0 if those at launch will do
    chunk_cols: int
    chunk_slots: int
    shared_bytes: int

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if self.consumer_registers else 32)


def stage_bytes(rows: int, cols: int, depth: int, cols_k_major: bool = True) -> int:
    """A transposed operand is loaded in panels of 64."""
    return 2 * depth * (rows + (cols if cols_k_major else cdiv(cols, 64) * 64))


def fits_registers(rows: int, cols: int, per_sm: int) -> bool:
    """ptxas wants each single wgmma to fit in the registers at launch, whatever is handed over later."""
    shape = CONSUMERS[rows], per_sm
    at_launch = AT_LAUNCH.get(shape, 0)
    most = AFTER_HANDOVER.get(shape, (0, at_launch))[1]
    return cols // 2 + SPARE_REGISTERS <= at_launch and rows * cols // (128 * shape[0]) + SPARE_REGISTERS <= most


def _chunk(rows: int, cols: int, out_width: int) -> tuple[int, int]:
    """The columns of a chunk of output, and the bytes of one such chunk for every consumer warp."""
    line = next(size for size in (128, 64, 32, 16) if cols * out_width % size == 0)
    return line // out_width, 4 * CONSUMERS[rows] * 16 * line


def inbox_bytes(rows: int, cols: int, cluster_k: int) -> int:
    """The partial sums that one block receives from the rest of its cluster. They reuse the stages."""
    warps = 4 * CONSUMERS[rows]
    return cdiv(warps, cluster_k) * (cluster_k - 1) * rows * cols * 4 // warps


def most_stages(rows: int, cols: int, stage: int, out_width: int, per_sm: int) -> int:
    room = SM_SHARED_BYTES // per_sm - RESERVED_BYTES - _chunk(rows, cols, out_width)[1] - 8
    return room // (stage + 16)


@cache
def plan_block(rows: int, cols: int, stages: int, stage: int, out_width: int) -> Block:
    """Two blocks share an SM where they can. What the stages leave of shared memory buffers the output."""
    consumers = CONSUMERS[rows]
    if not fits_registers(rows, cols, 1):
        raise OutOfResources(f"the sums of a {rows}×{cols} tile do not fit in the registers")
    chunk_cols, slot_bytes = _chunk(rows, cols, out_width)
    fixed = stages * (stage + 16) + 8
    for per_sm in (2, 1):
        room = SM_SHARED_BYTES // per_sm - RESERVED_BYTES
        slots = min((room - fixed) // slot_bytes, rows // (64 * consumers) * cols // chunk_cols)
        if slots >= 1 and fits_registers(rows, cols, per_sm):
            tight = rows * cols // (128 * consumers) + 2 * SPARE_REGISTERS > AT_LAUNCH[consumers, per_sm]
            producer, consumer = AFTER_HANDOVER.get((consumers, per_sm), (0, 0)) if tight else (0, 0)
            return Block(consumers, per_sm, producer, consumer, chunk_cols, slots, fixed + slots * slot_bytes)
    raise OutOfResources(f"it needs {fixed + slot_bytes:,} bytes of shared memory, and a block can have {room:,}")
