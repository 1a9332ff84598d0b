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


class Tile(NamedTuple):
    """In the kernel's own axes: rows come in 64s, and columns are free."""

    rows: int
    cols: int
    out_cols: int  # half of `cols` if gated
    out_width: int  # bytes of an element
    promoted: bool  # it then needs a second set of accumulators, for one strip
    cols_k_major: bool = True
    grouped_cols: bool = False  # each column has scales of its own along K: three registers for each of a thread's

    @property
    def accumulators(self) -> int:
        more = self.promoted * self.cols // 2 + self.grouped_cols * 3 * self.cols // 4
        return self.rows * self.cols // (128 * CONSUMERS[self.rows]) + more

    def fits_registers(self, per_sm: int) -> bool:
        """ptxas wants each single wgmma to fit in the registers at launch, whatever is handed over later."""
        shape = CONSUMERS[self.rows], per_sm
        at_launch = AT_LAUNCH.get(shape, 0)
        most = AFTER_HANDOVER.get(shape, (0, at_launch))[1]
        return self.cols // 2 + SPARE_REGISTERS <= at_launch and self.accumulators + SPARE_REGISTERS <= most

    def stage_bytes(self, depth_bytes: int) -> int:
        """A transposed operand is loaded in panels of 64."""
        return depth_bytes * (self.rows + (self.cols if self.cols_k_major else cdiv(self.cols, 64) * 64))

    def inbox_bytes(self, cluster_k: int) -> int:
        """The partial sums that one block receives from the rest of its cluster. They reuse the stages."""
        warps = 4 * CONSUMERS[self.rows]
        return cdiv(warps, cluster_k) * (cluster_k - 1) * self.rows * self.cols * 4 // warps

    @property
    def chunk_line_bytes(self) -> int:
        row_bytes = self.out_cols * self.out_width
        return min(128, row_bytes & -row_bytes)

    @property
    def slot_bytes(self) -> int:
        """One chunk of output for every consumer warp."""
        return 4 * CONSUMERS[self.rows] * 16 * self.chunk_line_bytes

    def most_stages(self, depth_bytes: int, per_sm: int) -> int:
        room = SM_SHARED_BYTES // per_sm - RESERVED_BYTES - self.slot_bytes - 8
        return room // (self.stage_bytes(depth_bytes) + 16)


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


@cache
def plan_block(tile: Tile, stages: int, depth_bytes: int, cluster_k: int = 1) -> Block:
    """Two blocks share an SM where they can. What the stages leave of shared memory buffers the output."""
    consumers = CONSUMERS[tile.rows]
    if not tile.fits_registers(1):
        raise OutOfResources(f"the sums of a {tile.rows}×{tile.cols} tile do not fit in the registers")
    if (inbox := tile.inbox_bytes(cluster_k)) > stages * tile.stage_bytes(depth_bytes):
        raise OutOfResources(f"the cluster's partial sums need {inbox:,} bytes, more than its stages hold")
    chunk_cols = tile.chunk_line_bytes // tile.out_width
    fixed = stages * (tile.stage_bytes(depth_bytes) + 16) + 8
    for per_sm in (2, 1):
        room = SM_SHARED_BYTES // per_sm - RESERVED_BYTES
        slots = min((room - fixed) // tile.slot_bytes, tile.rows // (64 * consumers) * tile.out_cols // chunk_cols)
        if slots >= 1 and tile.fits_registers(per_sm):
            tight = tile.accumulators + 2 * SPARE_REGISTERS > AT_LAUNCH[consumers, per_sm]
            producer, consumer = AFTER_HANDOVER.get((consumers, per_sm), (0, 0)) if tight else (0, 0)
            return Block(consumers, per_sm, producer, consumer, chunk_cols, slots, fixed + slots * tile.slot_bytes)
    raise OutOfResources(f"it needs {fixed + tile.slot_bytes:,} bytes of shared memory, and a block can have {room:,}")
