"""Times contenders in turns, so that clocks and power treat them alike."""

import ctypes
import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import torch

from ..backends.torch_private import LIBRARY_FILE
from ..core.trial import NOISY, spread_of
from .heartbeat import beat

Turn = Callable[[], None]

CPU_STRETCH = 10  # a CPU is noisier, so its turns last this many times longer
FALLING_ASLEEP_SECONDS = 0.1
WAKING_SECONDS = 0.01
HOPELESS_ROUNDS = 3
IDLE_SECONDS, PATIENCE_SECONDS = 0.04, 1.5
RESIGNED_SECONDS = 20  # without waiting, once it has twice been in vain


@dataclass(frozen=True)
class Method:
    name: str
    rounds: int
    turn_us: float  # a contender's turn lasts at least about this long
    warm_up_us: float
    tries: int = 1  # at most, while the rounds are noisy


SWEEP = Method("sweep", rounds=10, turn_us=300, warm_up_us=2_000, tries=3)
FINAL = Method("final", rounds=12, turn_us=1_500, warm_up_us=50_000, tries=2)
COMPARE = Method("compare", rounds=20, turn_us=3_000, warm_up_us=200_000, tries=2)


def captured(turn: Turn) -> Turn:
    """As a CUDA graph, so that the host's pace stays out of the time.

    `torch.cuda.graph` would also collect garbage and empty the allocator, which costs more than a trial.
    """
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # collecting an old graph would break the capture
    graph.capture_begin(capture_error_mode="thread_local")  # a notebook's other cells may use the GPU meanwhile
    try:
        turn()
    finally:
        gc.enable()
        graph.capture_end()
    return partial(_replay, graph, turn)


def _replay(graph: torch.cuda.CUDAGraph, _keeps_its_tensors_alive: Turn) -> None:
    graph.replay()


def time_on_gpu(turns: Sequence[Turn]) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    stream = torch.cuda.current_stream()
    turns[-1]()  # keeps the card busy while the host queues the first timed turn
    marks[0].record(stream)
    for turn, mark in zip(turns, marks[1:], strict=True):
        turn()
        mark.record(stream)
        beat()  # a full queue makes the host wait here
    for mark in marks:
        mark.synchronize()
        beat()
    return [1e3 * start.elapsed_time(end) for start, end in pairwise(marks)]


@dataclass
class Rotation:
    """A CPU's turn: one call, each time on the next copy of the operands."""

    calls: Sequence[Callable[[], object]]
    cursor: Iterator[int] = field(default_factory=count)  # shared by contenders that share their copies
    own_threads: bool = False

    def __call__(self) -> None:
        self.calls[next(self.cursor) % len(self.calls)]()


def _repeat(turn: Turn, seconds: float) -> float:
    """Microseconds for each call."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        turn()
        calls += 1
    return 1e6 * elapsed / calls


class _IdleWait:
    """A browser that redraws the last result can halve the next one. On a machine that stays busy, it gives up."""

    def __init__(self) -> None:
        self._failures, self._resume_at = 0, 0.0

    def __call__(self, threads: int) -> None:
        start = busy_at = time.monotonic()
        if start < self._resume_at:
            return
        while (now := time.monotonic()) - busy_at < IDLE_SECONDS and now - start < PATIENCE_SECONDS:
            busy_at = now if _other_runners() > max(0, (os.cpu_count() or 1) - threads) else busy_at
            time.sleep(0.002)
        self._failures = self._failures + 1 if now - busy_at < IDLE_SECONDS else 0
        self._resume_at = now + RESIGNED_SECONDS * (self._failures > 1)


def _other_runners() -> int:
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1


await_idle_cores = _IdleWait()


def release_thread_team() -> None:
    """Ends this thread's OpenMP team until it is next needed. Beside it, another thread's would sleep between calls."""
    if pause := getattr(ctypes.CDLL(LIBRARY_FILE), "omp_pause_resource_all", None):
        pause(1)


class _CpuClock:
    """Idle threads spin for a while, on cores that another pool needs. So pools are given time to fall asleep."""

    def __init__(self) -> None:
        self._own_threads = False

    def __call__(self, turn_us: float, turns: Sequence[Turn]) -> list[float]:
        return [self._time(turn, CPU_STRETCH * turn_us / 1e6) for turn in turns]

    def _time(self, turn: Turn, seconds: float) -> float:
        beat()
        if (own_threads := isinstance(turn, Rotation) and turn.own_threads) != self._own_threads:
            self._own_threads = own_threads
            time.sleep(FALLING_ASLEEP_SECONDS)
            _repeat(turn, WAKING_SECONDS)
        return _repeat(turn, seconds)


_time_on_cpu = _CpuClock()


def take_turns(turns: Sequence[Turn], method: Method, on_gpu: bool, hopeless_us: float = math.inf) -> list[list[float]]:
    """Each contender's microseconds in each round. Where any is noisy, all go again, and the steadiest try counts.

    If the first contender's turn keeps taking over `hopeless_us`, a few rounds are all.
    """
    tries: list[tuple[float, list[list[float]]]] = []
    while not tries or (tries[-1][0] > NOISY and len(tries) < method.tries):
        if not on_gpu:
            await_idle_cores(torch.get_num_threads())
        rounds = _rounds(turns, method, on_gpu, hopeless_us)
        tries.append((max(map(spread_of, rounds)), rounds))
    return min(tries)[1]


def _rounds(turns: Sequence[Turn], method: Method, on_gpu: bool, hopeless_us: float) -> list[list[float]]:
    """The order rotates from round to round."""
    clock = time_on_gpu if on_gpu else partial(_time_on_cpu, method.turn_us)
    first_round, places = clock(turns), len(turns)
    if first_round[0] > hopeless_us and min((few := clock([*turns] * HOPELESS_ROUNDS))[::places]) > hopeless_us:
        return [few[place::places] for place in range(places)]
    warm_rounds = int(method.warm_up_us / max(sum(first_round), method.turn_us)) if on_gpu else 0
    order = [(lap + place) % places for lap in range(warm_rounds + method.rounds) for place in range(places)]
    times: list[list[float]] = [[] for _ in turns]
    for contender, elapsed in zip(order, clock([turns[contender] for contender in order]), strict=True):
        times[contender].append(elapsed)
    return [each[warm_rounds:] for each in times]
