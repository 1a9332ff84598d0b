"""Split-K through a workspace, for any kernel.

The product writes fp32 partial sums, one matrix for each split. A second launch adds them in a fixed
order and runs the epilogue once. There are no atomics and no counters, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl

from workbench.core import Launch, cdiv, scratch
from workbench.ops.linear import LinearArgs

from .operands import grid, matrices
from .triton_parts import block_scales, finish, follow_previous_grid, pointers

SPLITS = range(1, 257)


@triton.jit(do_not_specialize=["m", "inner_batch", "outer_batch", "splits"])
def sum_partials(
    partials: tl.tuple, x_scales: tl.tuple, weight_scales: tl.tuple,
    out: tl.tuple, bias: tl.tuple, residual: tl.tuple, alpha: tl.tensor, beta: tl.tensor,
    m: tl.tensor, n: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor, splits: tl.tensor,
    SPLITS_AT_ONCE: tl.constexpr, COLS: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    line, block = tl.program_id(0) // tl.cdiv(n, COLS), tl.program_id(0) % tl.cdiv(n, COLS)
    row, inner, outer = line % m, line // m % inner_batch, line // m // inner_batch
    cols = block.to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    first = pointers(partials, outer, inner, row, cols)
    follow_previous_grid(OVERLAP)

    sums = tl.zeros((SPLITS_AT_ONCE, COLS), partials[0].dtype.element_ty)
    for start in range(0, splits, SPLITS_AT_ONCE):
        split = start + tl.arange(0, SPLITS_AT_ONCE)[:, None]
        offsets = split.to(tl.int64) * outer_batch * partials[1]
        sums += tl.load(first + offsets, mask=(split < splits) & (cols < n), other=0)
    total = tl.sum(sums, 0, keep_dims=True).to(tl.float32)
    if x_scales is not None:
        total *= block_scales(x_scales, outer, inner, row, m, 0, 1, 0)
        total *= block_scales(weight_scales, outer, inner, cols, n, 0, 1, 0)
    values = finish(total, bias, residual, alpha, beta, outer, inner, row, cols, m, n, ACTIVATION)
    tl.store(pointers(out, outer, inner, row, cols), values, mask=cols < n)


def split_k(args: LinearArgs, splits: int, whole: bool = False) -> tuple[LinearArgs, list[Launch]]:
    """The arguments for the product, and what must follow it.

    The product writes split s of matrix [outer, inner] to `out[s * outer_batch + outer, inner]`. If `whole`,
    they are exact int32 sums, and their scales, one for each row or fewer, wait for the second launch too.
    """
    if splits == 1:
        return args, []
    outer, inner, m, n = args.out.shape
    partials = scratch((splits * outer, inner, m, n + -n % 4), torch.int32 if whole else torch.float32)[..., :n]
    at_once = min(triton.next_power_of_2(splits), 64)
    cols = max(32, min(4096 // at_once, 512, triton.next_power_of_2(n)))
    overlap = args.machine.arch >= 90
    scales = (args.x_scales, args.weight_scales) if whole else (None, None)
    operands = map(matrices, (partials, *scales, args.out, args.bias, args.residual))
    total = Launch(
        sum_partials,
        grid(outer * inner * m * cdiv(n, cols)),
        (*operands, args.alpha, args.beta, m, n, inner, outer, splits),
        {"SPLITS_AT_ONCE": at_once, "COLS": cols, "ACTIVATION": args.activation, "OVERLAP": overlap},
        overlap=overlap,
    )
    if whole:
        args = args._replace(x_scales=None, weight_scales=None)
    return args._replace(out=partials, bias=None, residual=None, alpha=1.0, activation=None), [total]
