"""A sparse triangular solve with no barrier between rows: each waits only for those that it names.

A solved value is its own flag, so passing it on takes one trip through L2. Each value has one thread, which sums its
row in a fixed order. If there are more values than the card has threads, the rows that could be at work together may
lie too far apart to run together. Then a first pass, with one thread for each row, lists them as they become ready.

lanes     right-hand sides that go side by side in a warp
ordered   whether there is such a first pass
pause     nanoseconds that a warp sleeps when none of its rows could go on
"""

from pathlib import Path
from typing import Any

import torch
import triton

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Refusal, Space, cdiv, kernel, scratch

from ..common.operands import grid, require

SOURCE = Path(__file__).with_suffix(".cu")
INDICES = {torch.int32: "int", torch.int64: "i64"}
THREADS = 256


def _space(problem: Problem, machine: Machine) -> Space:
    k = problem.size("k")
    is_crowded = k > 1 and problem.size("rows") * k > machine.sms * machine.architecture.threads
    lanes = min(32, triton.next_power_of_2(k))
    return Space(lanes=lanes, ordered=[int(is_crowded), int(not is_crowded)], pause=[400, 100, 1000])


def _declines(problem: Problem, machine: Machine) -> str:
    return "it numbers its rows in 31 bits" if problem.size("rows") >= 2**31 - 1 else ""


@kernel(
    "solve_triangular",
    _space,
    formats=("fp32", "fp64", "complex64", "complex128"),
    archs=range(75, 1000),
    needs="a GPU of sm_75 or later",
    declines=_declines,
)
def cuda_solve(problem: Problem, args: Any, config: Config) -> list[Launch]:
    require(config, lanes=(1, 2, 4, 8, 16, 32), ordered=(0, 1), pause=range(100_000))
    parts = args.starts, args.columns, args.values
    if not all(each.is_contiguous() for each in parts) or args.values.dtype != args.b.dtype:
        raise Refusal("cuda_solve needs the matrix's parts contiguous, and its values in b's dtype")
    if not {args.starts.dtype, args.columns.dtype} <= INDICES.keys():
        raise Refusal("cuda_solve needs indices in int32 or int64")
    (rows, k), real, halves = args.b.shape, args.b.dtype.to_real(), 1 + args.b.is_complex()
    params = {name: getattr(args, name) for name in ("starts", "columns", "values", "b", "out")}
    params["solved"] = scratch(((k * halves + config.ordered) * rows,), real)
    params |= {"counters": scratch((3,), torch.int32), "order": scratch((rows,), torch.int32)}
    params |= zip(("b_row", "b_col", "out_row", "out_col"), (*args.b.stride(), *args.out.stride()), strict=True)
    params |= {"entries": len(args.columns), "k": k, "rows": rows}
    macros = {knob.upper(): value for knob, value in config.items()} | {
        "REAL": "float" if real == torch.float32 else "double",
        "PARTS": halves,
        "STARTS": INDICES[args.starts.dtype],
        "COLUMNS": INDICES[args.columns.dtype],
        "UPPER": problem.option("upper"),
        "UNIT": problem.option("unit"),
        "THREADS": THREADS,
    }
    steps = {"forget": min(cdiv(rows * k, 4 * THREADS), 8 * args.machine.sms)}
    steps |= {"find_order": cdiv(rows, THREADS)} if config.ordered else {}
    steps["solve_rows"] = cdiv(rows, THREADS // config.lanes) * cdiv(k, config.lanes)
    return [
        Launch(CudaFunction(SOURCE, name), grid(blocks), (params,), macros, threads=THREADS)
        for name, blocks in steps.items()
    ]
