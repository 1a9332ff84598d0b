"""A token's calls, recorded once and replayed: as a CUDA graph, or as a series for one team of CPU threads."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from ...backends.cpp.caller import BoundCall
from ...backends.cpp.team import Series
from ...core import Problem
from ...functional.dispatch import Tape
from ...measure.harness import side_stream
from ...measure.profiler import profiling
from ...measure.timer import await_idle_cores, captured, time_on_gpu

ROUNDS = 25


class Part(NamedTuple):
    name: str
    layers: tuple[Any, ...] = ()  # the linear layers that it serves


class Run(Protocol):
    """Calls the function. Unless it `is_native`, and so made of our calls alone, it must write to fixed tensors."""

    def __call__(self, part: Part, function: Callable[[], Any], *, is_native: bool = True) -> Any: ...


def run_now(part: Part, function: Callable[[], Any], *, is_native: bool = True) -> Any:
    return function()


class Step(NamedTuple):
    part: Part
    run: Callable[[], object]
    kernel: str = "pytorch"
    problem: Problem | None = None
    for_team: Sequence[BoundCall] | None = None


class Recorder:
    """A Run that keeps its steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._tape = Tape()

    def __call__(self, part: Part, function: Callable[[], Any], *, is_native: bool = True) -> Any:
        if not is_native:
            self.steps.append(Step(part, function))
            return function()
        with self._tape.recording() as made:
            result = function()
        for call, tensors, scalars in made:
            assert call.plan
            pointers = [each.data_ptr() for each in tensors]
            replay, for_team = partial(call.plan.run, tensors, pointers, scalars), call.plan.for_team(pointers, scalars)
            self.steps.append(Step(part, replay, call.choice.kernel, call.problem, for_team))
        return result


class Program(Protocol):
    def __call__(self) -> None: ...

    def times_us(self) -> Sequence[float]:
        """Each step's, from the end of the one before. They add up to a token's."""


class GpuProgram:
    def __init__(self, steps: Sequence[Step], device: torch.device) -> None:
        from ...backends.cuda.graphs import nodes_so_far

        self._ends: list[int] = []  # of each step, in nodes of the graph

        def token(ends: list[int] = self._ends) -> None:
            for step in steps:
                step.run()
                ends.append(nodes_so_far())

        with torch.cuda.stream(side_stream(device.index)):
            self._replay = captured(token)

    def __call__(self) -> None:
        self._replay()

    def times_us(self) -> Sequence[float]:
        whole, nodes = np.median(time_on_gpu([self] * ROUNDS)), self._ends[-1]
        with profiling(ProfilerActivity.CUDA) as profiler:
            for _ in range(ROUNDS):
                self()
            torch.cuda.synchronize()
        ends = sorted(each.time_range.end for each in profiler.events() if each.device_type == DeviceType.CUDA)
        if len(ends) < 3 * nodes:
            raise RuntimeError("torch.profiler saw too few of the token's kernels; is another profiler running?")
        # It can miss the first launches, so tokens are counted from the last.
        gaps = np.diff(ends)[-((len(ends) - 1) // nodes) * nodes :].reshape(-1, nodes)
        times = np.diff(np.cumsum([0, *np.median(gaps, 0)])[[0, *self._ends]])
        return list(times * whole / times.sum())  # the profiler itself slows a token a little


class CpuProgram:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps  # they hold the tensors
        self._runs: list[tuple[Callable[[], object], list[Step]]] = []
        for in_team, found in groupby(steps, key=lambda step: step.for_team is not None):
            if in_team:
                members = list(found)
                self._runs.append((Series([call for step in members for call in step.for_team or ()]), members))
            else:
                self._runs += [(step.run, [step]) for step in found]

    def __call__(self) -> None:
        for run, _ in self._runs:
            run()

    def _seconds(self) -> list[float]:
        found: list[float] = []
        for run, steps in self._runs:
            start = time.perf_counter()
            run()
            whole = time.perf_counter() - start
            marks = np.cumsum([0, *(len(step.for_team or ()) for step in steps)])
            times = [
                run.times[end] - run.times[begin] if isinstance(run, Series) else 0 for begin, end in pairwise(marks)
            ]
            found += whole - sum(times[1:]), *times[1:]
        return found

    def times_us(self) -> Sequence[float]:
        await_idle_cores(torch.get_num_threads())
        rounds = 1e6 * np.array([self._seconds() for _ in range(ROUNDS)])
        times = np.median(rounds, 0)
        return list(times * np.median(rounds.sum(1)) / times.sum())


def program_of(steps: Sequence[Step], device: torch.device) -> Program:
    return GpuProgram(steps, device) if device.type == "cuda" else CpuProgram(steps)
