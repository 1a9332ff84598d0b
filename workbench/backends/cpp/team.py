"""Runs a series of CppFunctions on one team of threads, with no Python between them: the CPU's CUDA graph."""

from array import array
from collections.abc import Sequence

from ...core import CppFunction, Launch
from ...core.machine import machine_of
from ..compiler import compiled
from .caller import BoundCall, Caller

SOURCE = """
#include <omp.h>

struct Call {
  int (*function)(const void*, int);
  const void* arguments;
};
struct Arguments {
  const Call* calls;
  double* times;
  long long count;
};

extern "C" int run_in_turn(const Arguments& a, int torch_threads) {
  int failed = 0, cores = omp_get_num_procs();
  a.times[0] = omp_get_wtime();
#pragma omp parallel reduction(| : failed) num_threads(torch_threads < cores ? torch_threads : cores)
  for (long long i = 0; i < a.count; ++i) {
    failed |= a.calls[i].function(a.calls[i].arguments, torch_threads);
#pragma omp barrier
#pragma omp master
    a.times[i + 1] = omp_get_wtime();
  }
  return failed;
}
"""


class Series:
    def __init__(self, calls: Sequence[BoundCall]) -> None:
        self._calls = calls  # their arguments must stay alive
        self._table = array("Q", [word for call in calls for word in (call.function, call.words.buffer_info()[0])])
        self.times = array("d", [0.0] * (len(calls) + 1))  # in seconds: the latest run's start, and each call's end
        args = self._table.buffer_info()[0], self.times.buffer_info()[0], len(calls)
        binary = compiled(Launch(CppFunction("run_in_turn", SOURCE), (), args), machine_of("cpu"))
        self._caller = Caller(binary, args, lambda _: (0, 0))

    def __call__(self) -> None:
        self._caller((), ())
