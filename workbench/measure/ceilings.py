"""Measures how fast this CPU can read and multiply, since it reports neither."""

import time
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends.cpp.caller import call
from ..backends.cpp.compiler import lack
from ..core import CppFunction, Launch, Machine

FLAGS = ("-march=native", "-ffp-contract=fast")
LEAST_BYTES = 128 << 20
MULTIPLY_ADDS = 12 << 20
TRIES, PATIENCE_SECONDS = 12, 1.0
CROWDED = 1.5  # a team's time over a lone thread's, above which two of them share a core
BYTES_PER_FLOAT_LANE = 4  # a dot product of bytes does this many times a float multiply-add's work


class Ceilings(NamedTuple):
    bandwidth_gbs: float
    fp32_gflops: float

    def gflops(self, integer: bool) -> float:
        return self.fp32_gflops * (BYTES_PER_FLOAT_LANE if integer else 1)


def _on_own_cores(seconds: Callable[[str], float]) -> float:
    """A virtual machine's host may keep two threads on one core for a while, which would halve the ceiling."""
    alone, times = min(seconds("multiply_alone") for _ in range(3)), [seconds("multiply") for _ in range(TRIES)]
    while min(times) > CROWDED * alone and sum(times) < PATIENCE_SECONDS:
        times += [seconds("multiply") for _ in range(TRIES)]
    return min(times)


@cache
def ceilings(machine: Machine) -> Ceilings | None:
    """The best of a few ways and tries, on all of torch's threads. None with no compiler."""
    if lack():
        return None
    source = Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8")
    data, found = torch.full((max(LEAST_BYTES, 3 * machine.cache_bytes) // 4,), 0.5), torch.zeros(2)

    def seconds(name: str, *numbers: int) -> float:
        start = time.perf_counter()
        call(Launch(CppFunction(name, source, FLAGS), (), (data, found, *numbers, 0, 0)))
        return time.perf_counter() - start

    multiplying = _on_own_cores(lambda name: seconds(name, MULTIPLY_ADDS))
    reading = min(seconds("read_all", data.nbytes, *way) for *way, _ in product((1, 4, 8), (0, 4096), range(3)))
    flops = 2 * MULTIPLY_ADDS * float(found[0]) * torch.get_num_threads()
    return Ceilings(data.nbytes / reading / 1e9, flops / multiplying / 1e9)
