"""Device code that the Triton kernels share. `matrices` is a pointer and four strides."""

import triton
import triton.language as tl

from workbench.backends.triton.private import target_arch
from workbench.core import Machine


@triton.jit
def follow_previous_grid(OVERLAP: tl.constexpr) -> None:
    """A launch with `overlap` starts early, and must pass here before it touches memory."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def precede_next_grid(OVERLAP: tl.constexpr) -> None:
    """As `follow_previous_grid`, for a kernel so short that the next one must start before the wait to be ready."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def pointers(matrices: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    # Widened before the products, which pass 2³¹ long before the indices do.
    base = matrices[0] + tl.cast(outer, tl.int64) * matrices[1] + tl.cast(inner, tl.int64) * matrices[2]
    return base + rows.to(tl.int64) * matrices[3] + cols.to(tl.int64) * matrices[4]


@triton.jit
def find_unit(
    unit: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile, matrix and split of a unit of work. GROUP rows of tiles go together, to share L2."""
    matrix, place = unit // (tiles_m * tiles_n), unit % (tiles_m * tiles_n)
    first_row, within = place // (GROUP * tiles_n) * GROUP, place % (GROUP * tiles_n)
    height = tl.minimum(tiles_m - first_row, GROUP)
    slab = matrix // inner_batch
    return first_row + within % height, within // height, matrix % inner_batch, slab % outer_batch, slab // outer_batch


@triton.jit
def to_fp8(values: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """From fp32, to nearest. On sm_89 Triton first truncates to fp16, which makes a tie of what lay just past one."""
    if target_arch() < 90:
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits | (bits & 0xFFFF) + 0xFFFF) & -0x10000).to(tl.float32, bitcast=True)  # rounded to odd
    return values.to(CODE)


@triton.jit
def times_sigmoid(values: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return values / (1 + tl.exp(-gate))


@triton.jit
def block_scales(
    scales: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, count: tl.tensor, term: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_TERMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scale of each row at this term. A block size of 0 spans its whole axis, whose stride is then 0."""
    down, across = rows // max(BLOCK_ROWS, 1), tl.cast(term // max(BLOCK_TERMS, 1), tl.int64)
    return tl.load(pointers(scales, outer, inner, down, across), mask=rows < count, other=0.0)


@triton.jit
def finish(
    sums: tl.tensor, bias: tl.tuple, residual: tl.tuple, alpha: tl.tensor, beta: tl.tensor, outer: tl.tensor,
    inner: tl.tensor, rows: tl.tensor, cols: tl.tensor, m: tl.tensor, n: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """activation(alpha · sums + bias + beta · residual), in fp32."""
    values = sums * alpha
    if bias is not None:
        values += tl.load(bias[0] + cols.to(tl.int64) * bias[4], mask=cols < n).to(tl.float32)
    if residual is not None:
        inside = (rows < m) & (cols < n)
        values += beta * tl.load(pointers(residual, outer, inner, rows, cols), mask=inside).to(tl.float32)
    if ACTIVATION == "relu":
        values = tl.where(values < 0, 0.0, values)  # tl.maximum would drop NaN
    elif ACTIVATION == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.70710678))
    elif ACTIVATION == "gelu_tanh":
        values = times_sigmoid(values, values * (1.59576912 + 0.07135482 * values * values))
    elif ACTIVATION == "silu":
        values = times_sigmoid(values, values)
    return values


def all_registers(machine: Machine, warps: int) -> dict[str, int]:
    """An option without which, on some chips, ptxas spills in the hope of one more block."""
    return {} if machine.arch == 90 or warps > 8 else {"maxnreg": 255}
