"""Times each scheme's public call. Converting x is in the time; converting the weight is not."""

import copy
import math
import statistics
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ..core import Problem
from ..core.machine import machine_of
from ..measure.harness import MAX_COPIES, SHORTEST_CALL_US, copies_wanted
from ..measure.op_harness import floors_us
from ..measure.timer import Method, Rotation, Turn, captured, take_turns
from .schemes import Scheme, convert

METHOD = Method("precision", rounds=10, turn_us=500, warm_up_us=20_000, tries=2)


class Timing(NamedTuple):
    time_us: float
    timing: str  # how it was taken


class _Contender(NamedTuple):
    turn: Turn
    calls: int
    timing: str


def _on_gpu(scheme: Scheme, x: torch.Tensor, weight: Any, emulated: bool, options: dict[str, Any]) -> _Contender:
    machine = machine_of(str(x.device))
    wanted = copies_wanted(x.nbytes + weight.nbytes, machine)
    copies = [(x.clone(), copy.deepcopy(weight)) for _ in range(min(wanted, MAX_COPIES))]
    problem = Problem(x.shape[0], weight.shape[0], x.shape[1], scheme.x.name, scheme.weight.name)
    call_us = max(SHORTEST_CALL_US, *floors_us(problem, machine))
    calls = copies * (1 if emulated else math.ceil(METHOD.turn_us / call_us / len(copies)))

    def turn() -> None:
        for operands in calls:
            scheme.call(*operands, **options)

    scheme.call(*copies[0], **options)  # whatever it compiles must be done before the capture
    cache = "cold" if wanted <= MAX_COPIES else "warm"
    try:
        return _Contender(captured(turn), len(calls), f"CUDA graph, {cache} cache")
    except RuntimeError:
        if not emulated:
            raise
        return _Contender(turn, len(calls), f"no graph, so with the host's time, {cache} cache")


def _on_cpu(scheme: Scheme, x: torch.Tensor, weight: Any, options: dict[str, Any]) -> _Contender:
    wanted = copies_wanted(weight.nbytes, machine_of("cpu"))
    cold = wanted <= MAX_COPIES
    calls = [partial(scheme.call, x, copy.deepcopy(weight), **options) for _ in range(wanted if cold else 1)]
    return _Contender(Rotation(calls), 1, f"CPU, {'cold' if cold else 'warm'} cache")


def _race(contenders: list[_Contender], on_gpu: bool) -> list[Timing]:
    rounds = take_turns([each.turn for each in contenders], METHOD, on_gpu)
    return [
        Timing(statistics.median(times) / each.calls, each.timing)
        for each, times in zip(contenders, rounds, strict=True)
    ]


def time_calls(
    emulated: Mapping[Scheme, bool], x: torch.Tensor, weight: torch.Tensor, options: dict[str, Any]
) -> list[Timing]:
    """One for each key of `emulated`. They take turns."""
    converted = partial(convert, weight)
    if not x.is_cuda:
        return _race([_on_cpu(each, x, converted(each.weight), options) for each in emulated], False)
    torch.cuda.synchronize(x.device)
    # The default stream cannot be captured.
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream(x.device)):
        times = _race([_on_gpu(each, x, converted(each.weight), emulated[each], options) for each in emulated], True)
    torch.cuda.empty_cache()  # nothing else could reuse the memory of the graphs, or of the side stream
    return times
