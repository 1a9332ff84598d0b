"""What the attention kernels share: operands, sizes, and the keys that a tile of queries sees."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Machine, Problem, TensorMap, Tiling, cdiv
from workbench.ops.attention import AttentionArgs, scores_seen

from ..common.operands import matrices
from ..common.repack import Repacker
from ..common.tma import addressable
from ..common.triton_parts import pointers

LOG2_E = tl.constexpr(math.log2(math.e))
# Where a running maximum starts. From -inf, a row whose keys are all masked so far would turn NaN.
LOWEST = tl.constexpr(-1e38)
LONGEST = 2**29  # positions are added in 32 bits


def declines(problem: Problem, machine: Machine) -> str:
    return f"a length may be at most {LONGEST:,}" if max(problem.m, problem.n) > LONGEST else ""


TRAITS: dict[str, Any] = {
    "formats": ("bf16", "fp16"),
    "archs": range(80, 1000),
    "needs": "a GPU of sm_80 or later",
    "declines": declines,
}


def sizes_of(problem: Problem, args: AttentionArgs) -> tuple[int, ...]:
    """The kernels' m, n, heads, group and shift. Query i sees the keys up to i + shift."""
    m, n = problem.m, problem.n
    return m, n, args.q.shape[1], problem.option("group"), n - m if problem.option("causal") else n


def padded_head(problem: Problem) -> int:
    return max(16, 1 << (problem.k - 1).bit_length())


def aligned(repacker: Repacker, tensor: torch.Tensor) -> torch.Tensor:
    """With contiguous rows that start on 16 bytes: in place if it can be."""
    view = addressable(tensor)
    if view is None:
        view = addressable(repacker.copy(tensor))
    assert view is not None
    return view.expand(tensor.shape)


def source(tensor: torch.Tensor, rows: int, head: int, machine: Machine) -> Any:
    """What `load_rows` reads: a tensor map, or where there is no TMA or heads are broadcast, a pointer and strides."""
    by_tma = machine.arch == 90 and 0 not in tensor.stride()
    return TensorMap(tensor, (1, 1, rows, head)) if by_tma else matrices(tensor)


def _share_seen(problem: Problem) -> float:
    return scores_seen(problem) / (problem.m * problem.n)


def tiling(problem: Problem, block_m: int, block_n: int, splits: int = 1) -> Tiling:
    m, n, k = problem.mnk
    tiles = problem.batch * cdiv(m, block_m)
    padded = cdiv(m, block_m) * block_m * cdiv(n, block_n) * block_n * padded_head(problem)
    loaded = tiles * (block_m * splits + 2 * n * _share_seen(problem)) * k * 2
    return Tiling(tiles * splits, 1 - m * n * k / padded, int(loaded))


def forward_us(problem: Problem, machine: Machine, block_m: int, block_n: int, splits: int, step_us: float) -> float:
    """Enough to order by. `step_us` is an H100's time for 128 queries by 128 keys of size 128."""
    step_us *= max(block_m, 64) / 128 * (block_n + 16) / 144 * (128 + padded_head(problem)) / 256
    waves, steps = cdiv(tiling(problem, block_m, block_n, splits).tiles, machine.sms), cdiv(problem.n, block_n * splits)
    return (steps + 1) * step_us * max(1, waves * _share_seen(problem)) + 3 * (splits > 1)


def backward_us(problem: Problem, machine: Machine, step_us: float, query_us: float) -> float:
    """An H100's times are for 64 queries by 128 keys of size 128, on one SM, and for each element of q."""
    steps = problem.batch * scores_seen(problem) * max(padded_head(problem), 64) / (64 * 128 * 128)
    return steps * step_us / machine.sms + problem.batch * problem.m * problem.k * query_us


@triton.jit
def load_rows(
    tensor: tl.tuple, sequence: tl.tensor, head: tl.tensor, first: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, HEAD], with zeros past the length and past SIZE."""
    if isinstance(tensor, tl.tensor_descriptor):
        return tensor.load([sequence, head, first, 0]).reshape(ROWS, HEAD)
    else:
        rows, cols = first + tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD)[None, :]
        return tl.load(pointers(tensor, sequence, head, rows, cols), mask=(rows < length) & (cols < SIZE), other=0.0)


@triton.jit
def store_rows(
    tensor: tl.tensor, values: tl.tensor, matrix: tl.tensor, first: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Into a contiguous tensor."""
    rows, cols = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    start = tensor + (tl.cast(matrix, tl.int64) * length + first) * SIZE
    tl.store(start + rows * SIZE + cols, values, mask=(first + rows < length) & (cols < SIZE))


@triton.jit
def query_tile(unit: tl.tensor, m: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """A unit's head, counted over all sequences, and its first query. Later queries see more keys, so they go first."""
    tiles = (m + BLOCK_M - 1) // BLOCK_M
    return unit // tiles, (tiles - 1 - unit % tiles) * BLOCK_M


@triton.jit
def keys_seen(
    first: tl.tensor, n: tl.tensor, shift: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Where the blocks of keys end that a tile's queries all see whole, and where the keys end that any sees."""
    return max(min(first + 1 + shift, n), 0) // BLOCK_N * BLOCK_N, max(min(first + BLOCK_M + shift, n), 0)


@triton.jit
def keys_in_window(
    first: tl.tensor, shift: tl.tensor, window: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Where the blocks of keys begin that any of a tile's queries has in its window, and those that all have."""
    earliest = first + shift - window + 1
    return max(earliest, 0) // BLOCK_N * BLOCK_N, tl.cdiv(max(earliest + BLOCK_M - 1, 0), BLOCK_N) * BLOCK_N


@triton.jit
def queries_seeing(
    first: tl.tensor, m: tl.tensor, shift: tl.tensor, BLOCK_N: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """In steps of queries: the first that sees any of a tile's keys, the first that sees them all, and the end."""
    steps = (m + STEP - 1) // STEP
    return max(first - shift, 0) // STEP, min((max(first + BLOCK_N - 1 - shift, 0) + STEP - 1) // STEP, steps), steps
