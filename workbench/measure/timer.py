"""Times contenders in turns, so that clocks and power treat them alike."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

Turn = Callable[[], None]


@dataclass(frozen=True)
class Method:
    name: str
    rounds: int
    turn_us: float  # a contender's turn lasts at least about this long
    warm_up_us: float


SWEEP = Method("sweep", rounds=10, turn_us=300, warm_up_us=2_000)
FINAL = Method("final", rounds=12, turn_us=1_500, warm_up_us=50_000)
COMPARE = Method("compare", rounds=20, turn_us=3_000, warm_up_us=200_000)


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


def _time_on_gpu(turns: Sequence[Turn]) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    turns[-1]()  # keeps the card busy while the host queues the first timed turn
    marks[0].record()
    for turn, mark in zip(turns, marks[1:], strict=True):
        turn()
        mark.record()
    marks[-1].synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in pairwise(marks)]


def _time_on_cpu(turns: Sequence[Turn]) -> list[float]:
    times = []
    for turn in turns:
        start = time.perf_counter()
        turn()
        times.append(1e6 * (time.perf_counter() - start))
    return times


def take_turns(turns: Sequence[Turn], method: Method, on_gpu: bool) -> list[list[float]]:
    """Each contender's microseconds in each round. The order rotates from round to round."""
    clock = _time_on_gpu if on_gpu else _time_on_cpu
    count = len(turns)
    warm_rounds = int(method.warm_up_us / max(sum(clock(turns)), method.turn_us))
    order = [(lap + place) % count for lap in range(warm_rounds + method.rounds) for place in range(count)]
    times: list[list[float]] = [[] for _ in turns]
    for contender, elapsed in zip(order, clock([turns[contender] for contender in order]), strict=True):
        times[contender].append(elapsed)
    return [each[warm_rounds:] for each in times]
