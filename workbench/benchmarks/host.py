"""The time that a call keeps the host busy."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import median

import torch

from ..backends.compiler import cache_key, is_native
from ..core import Machine, Problem
from ..core.machine import machine_of
from ..functional import attention, linear, quantize
from ..selection import buckets, choice
from ..selection.candidates import launches_of
from .sheets import Column, Sheet

SHAPES = ((1, 4096, 4096), (16, 512, 512), (128, 128, 65536), (1000, 1001, 1003))
N, K = 14336, 4096


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _repeated_us(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each call's median, in turns. Too few are queued to ever wait for the card."""
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(21):
        for call, times in zip(calls, rounds, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            times.append((time.perf_counter() - start) * 1e6 / 100)
    return [median(times) for times in rounds]


def repeated_calls() -> Sheet:
    rows = []
    for m, n, k in SHAPES:
        x, weight = _random(m, k), _random(n, k)
        ours, theirs = _repeated_us([partial(linear, x, weight), partial(torch.nn.functional.linear, x, weight)])
        rows.append({"shape": f"{m}×{n}×{k}", "host_us": ours, "torch_us": theirs, "ratio": ours / theirs})
    columns = [Column("shape", "M×N×K"), Column("host_us", "wb.linear, µs", "{:.1f}")]
    columns += [Column("torch_us", "F.linear, µs", "{:.1f}"), Column("ratio", "Ours over torch's", "{:.2f}×")]
    return Sheet("Host time of a repeated eager call", columns, rows)


def _first_call_us(calls: Sequence[Callable[[], object]]) -> float:
    """The median, in a second pass that finds the binaries, and no plan."""
    for _ in range(2):
        choice.forget()
        buckets.forget_sizes()
        times = []
        for call in calls:
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
    return median(times)


def binaries_needed(problems: Iterable[Problem], machine: Machine) -> int:
    """By calls of these problems, in this order."""
    buckets.forget_sizes()
    keys = set()
    for problem in problems:
        make = partial(launches_of, problem, machine=machine)
        _, launches = choice.choose(problem, machine, make, buckets=buckets.buckets_for_call(problem))
        keys |= {cache_key(launch, machine) for launch in launches if is_native(launch)}
    return len(keys)


def new_sizes() -> Sheet:
    machine, x, dense, rows = machine_of("cuda"), _random(300, K), _random(N, K), []
    for name, weight in (("bf16", dense), ("int4/g128", quantize(dense, "int4/g128"))):
        host_us = _first_call_us([partial(linear, x[:m], weight) for m in range(1, 301)])
        count = binaries_needed((Problem(m, N, K, "bf16", name) for m in range(1, 4097)), machine)
        rows.append({"call": f"wb.linear, {N}×{K} {name}, M = 1 to 300", "host_us": host_us, "binaries": count})
    q, cache = _random(1, 32, 1, 128), _random(1, 8, 1300, 128)
    host_us = _first_call_us([partial(attention, q, cache[:, :, :n], cache[:, :, :n]) for n in range(1000, 1300)])
    rows.append({"call": "wb.attention, one token, 1,000 to 1,299 keys", "host_us": host_us, "binaries": None})
    columns = [Column("call", "Call"), Column("host_us", "Median, µs", "{:.0f}")]
    columns.append(Column("binaries", "Binaries for M = 1 to 4096, in turn", "{}"))
    return Sheet("Host time of the first call at a new size", columns, rows)
