"""wb.solve_triangular against torch's, as whole calls: both wait for the card, and neither keeps an analysis."""

import warnings
from functools import partial
from itertools import product
from statistics import geometric_mean, median

import torch

from ..core.machine import machine_of
from ..functional import solve_triangular
from ..measure.harness import copies_wanted, in_turn
from ..measure.timer import FINAL, take_turns
from ..ops import solve_triangular as ops
from .sheets import Column, Sheet

ROWS = {"2-D": 500**2, "3-D": 63**3, "random": 250_000}


def _row(pattern: str, k: int) -> dict[str, object]:
    op, card = ops.solve_triangular, machine_of("cuda")
    problem = op.problem(rows=ROWS[pattern], k=k, upper=False, pattern=pattern, device="cuda")
    args, count = op.inputs(problem, card, "cuda"), copies_wanted(op.traffic(problem), card)
    a = torch.sparse_csr_tensor(args.starts, args.columns, args.values, (ROWS[pattern],) * 2, check_invariants=True)
    args.out.copy_(solve_triangular(a, args.b, upper=False))
    if fault := op.expected(problem, args).judge(args)[1]:
        raise RuntimeError(f"{problem.label}: {fault}")
    copies = [(a.clone(), args.b.clone()) for _ in range(count)]
    ours = in_turn([partial(solve_triangular, a, b, upper=False) for a, b in copies], 1)
    theirs = in_turn([partial(torch.triangular_solve, b, a, upper=False) for a, b in copies], 1)
    time_us, peer_us = (median(each) / count for each in take_turns([ours, theirs], FINAL, on_gpu=True))
    return {"pattern": pattern, "k": k, "time_us": time_us, "peer_us": peer_us, "speedup": peer_us / time_us}


def solves() -> Sheet:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # torch's, on its first CSR tensor
        rows = [_row(*each) for each in product(ROWS, (1, 32))]
    ratios = [float(row["speedup"]) for row in rows]  # type: ignore[arg-type]
    columns = [Column("pattern", "Matrix"), Column("k", "Right-hand sides", "{}")]
    columns += [Column("time_us", "Ours, µs", "{:,.0f}"), Column("peer_us", "torch.triangular_solve, µs", "{:,.0f}")]
    title = f"Lower triangles of 250,000 rows in fp32: mean {geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×"
    return Sheet(title, [*columns, Column("speedup", "Ratio", "{:.2f}×")], rows)
