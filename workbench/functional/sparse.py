"""wb.solve_triangular."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core import Kernel
from ..core.problem import check_flag
from ..ops import solve_triangular as ops
from .checks import check_tensor
from .watched import is_trained

Tensor = torch.Tensor
DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128


def _check_indices(starts: Tensor, columns: Tensor, values: Tensor, rows: int) -> None:
    """torch makes a CSR tensor of anything. A CUDA graph cannot wait for this, and there the kernel stays in bounds."""
    if starts.shape != (rows + 1,) or columns.shape != values.shape:
        sizes = f"{len(starts)} row starts, {len(columns)} columns and {len(values)} values"
        raise ValueError(f"a has {sizes}; it must have {rows + 1}, and a column for each value")
    if starts.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    extremes = (starts.diff().min(), *columns.aminmax()) if len(columns) and rows else (starts.abs().max().neg(),)
    first, last, shortest, *span = torch.stack([starts[0], starts[-1], *extremes]).tolist()
    if first or last != len(columns) or shortest < 0:
        raise ValueError(
            f"a's crow_indices must rise from 0 to {len(columns)}, the number of its values, and never fall"
        )
    if span and not 0 <= span[0] <= span[1] < rows:
        raise ValueError(f"a's col_indices run from {span[0]} to {span[1]}; they must lie from 0 to {rows - 1}")


def _transposed(starts: Tensor, columns: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, order = columns.sort(stable=True)
    new_starts = torch.searchsorted(rows, torch.arange(len(starts), dtype=rows.dtype, device=rows.device))
    return new_starts, ops.rows_of(starts, len(columns))[order], values[order]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, b: Tensor, starts: Tensor, columns: Tensor, values: Tensor, options: dict[str, Any]
    ) -> Tensor:
        out: Tensor = ops.solve_triangular(b, starts, columns, values, **options)
        ctx.save_for_backward(out, starts, columns, values)
        ctx.upper, ctx.unit = options["upper"], options["unit"]
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, starts, columns, values = ctx.saved_tensors
        adjoint = _transposed(starts, columns, values.conj())
        pulled = _Solve.apply(gradient, *adjoint, {"upper": not ctx.upper, "unit": ctx.unit})
        if not ctx.needs_input_grad[3]:
            return pulled, None, None, None, None
        rows = ops.rows_of(starts, len(columns))
        is_used = (columns - rows if ctx.upper else rows - columns) >= int(ctx.unit)
        return pulled, None, None, torch.where(is_used, -(pulled[rows] * out[columns].conj()).sum(1), 0), None


def solve_triangular(
    a: Tensor,
    b: Tensor,
    *,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
    out: Tensor | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> Tensor:
    """x with A · x = b, or if `transpose` Aᵀ · x = b. A is a triangle of the sparse CSR matrix `a`, and b is [n, k].

    `upper` says which. The other is ignored, and so is the diagonal if `unitriangular`. A zero or missing diagonal
    gives infinity or NaN. `out` keeps its strides. `kernel` and `config` force a choice.
    """
    if not isinstance(a, Tensor) or a.layout != torch.sparse_csr or a.dim() != 2 or a.dense_dim():
        raise TypeError("a must be one sparse CSR matrix, such as to_sparse_csr() makes")
    check_tensor("b", b, DTYPES)
    for name, flag in (("upper", upper), ("transpose", transpose), ("unitriangular", unitriangular)):
        check_flag(name, flag)
    if b.dim() != 2 or a.shape != (len(b), len(b)):
        raise ValueError(f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; they must be [n, n] and [n, k]")
    if (a.dtype, a.device) != (b.dtype, b.device):
        raise TypeError(f"a is {a.dtype} on {a.device}, and b {b.dtype} on {b.device}; they must be alike")
    starts, columns, values = (each.contiguous() for each in (a.crow_indices(), a.col_indices(), a.values()))
    _check_indices(starts, columns, values, len(b))
    parts = _transposed(starts, columns, values) if transpose else (starts, columns, values)
    options = {"upper": upper != transpose, "unit": unitriangular, "kernel": kernel, "config": config}
    if out is None and is_trained(b, values):
        return _Solve.apply(b, *parts, options)
    return ops.solve_triangular(b, *parts, out=out, **options)
