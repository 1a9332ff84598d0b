"""Checks and times contenders. This runs in a worker, where a fault costs only that process."""

import gc
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any

import torch

from ..core import Candidate, Machine, Problem, Resources
from ..core.machine import machine_of
from .heartbeat import beat
from .timer import SWEEP, Method, Turn, captured, take_turns

MAX_COPIES = 512
SHORTEST_CALL_US = 4.0
OUTCLASSED = 1.1  # times the fastest peer
HOPELESS = {True: 1.25, False: 2.0}  # by on_gpu: times the best so far


@dataclass(frozen=True)
class Outcome:
    status: str
    reason: str = ""
    times_us: tuple[float, ...] = ()
    error: float | None = None
    resources: Resources | None = None
    cold: bool = True


def verdict(error: float, fault: str) -> Outcome:
    return Outcome("wrong" if fault else "ok", fault, error=error if math.isfinite(error) else None)


def copies_wanted(nbytes: int, machine: Machine) -> int:
    """To cycle through three times the cache."""
    return max(2, math.ceil(3 * machine.cache_bytes / nbytes))


def in_turn(calls: Sequence[Callable[[], object]], laps: int) -> Turn:
    def turn() -> None:
        for call in [*calls] * laps:
            call()

    return turn


def graph_of(calls: Sequence[Callable[[], object]], laps: int) -> Turn:
    return captured(in_turn(calls, laps))


@cache
def side_stream(device: int) -> torch.cuda.Stream:
    """The default stream cannot be captured. cuBLAS keeps 32 MB for each that it meets, so there is just one."""
    return torch.cuda.Stream(device)


class Harness(ABC):
    """One problem's operands, in enough copies to cycle through three times the cache, and its reference."""

    copies: Sequence[Any]

    def __init__(self, problem: Problem) -> None:
        self.problem, self.machine = problem, machine_of(problem.device)
        self._peers: dict[tuple[Candidate, int], tuple[Outcome, Turn]] = {}  # checked and captured once
        self._timed_once: dict[Candidate, Outcome] = {}
        if problem.on_gpu:
            torch.cuda.set_stream(side_stream(torch.cuda.current_device()))
            torch.cuda.empty_cache()

    def floors_us(self) -> tuple[float, float]:
        return 0.0, 0.0

    @abstractmethod
    def _enter(self, candidate: Candidate, laps: int) -> tuple[Outcome, Turn | None]:
        """Checks it, and gives its turn if it is right."""

    @abstractmethod
    def _recheck(self, candidate: Candidate, turn: Turn) -> Outcome: ...

    @abstractmethod
    def interpret(self, candidate: Candidate, chip: Machine) -> Outcome:
        """Checks Triton code in the interpreter."""

    def time_together(self, candidates: Sequence[Candidate], method: Method, best_us: float = 0.0) -> list[Outcome]:
        """Checks each, times the right ones in turns, then checks what was timed.

        The rounds are cut short if the first candidate is far slower than `best_us`, the best so far.
        """
        on_gpu, laps = self.problem.on_gpu, 1
        if on_gpu:
            call_us = max(SHORTEST_CALL_US, best_us, *self.floors_us())
            laps = math.ceil(method.turn_us / call_us / len(self.copies))
        outcomes, turns = [], {}
        for index, candidate in enumerate(candidates):
            if method == SWEEP and candidate in self._timed_once:
                outcome = self._timed_once[candidate]
            elif (candidate, laps) in self._peers:
                outcome, turns[index] = self._peers[candidate, laps]
            else:
                outcome, turn = self._enter(candidate, laps)
                if turn:
                    turns[index] = turn
                    if candidate.kernel.peer:
                        self._peers[candidate, laps] = outcome, turn
            outcomes.append(outcome)
            beat()
        if not turns:
            return outcomes
        calls = laps * len(self.copies) if on_gpu else 1
        hopeless_us = calls * HOPELESS[on_gpu] * best_us if best_us and 0 in turns else math.inf
        rounds = take_turns(list(turns.values()), method, on_gpu, hopeless_us)
        for index, times in zip(turns, rounds, strict=True):
            beat()
            candidate = candidates[index]
            again = outcomes[index] if candidate.kernel.peer else self._recheck(candidate, turns[index])
            if again.status == "ok":
                outcomes[index] = replace(outcomes[index], times_us=tuple(round(each / calls, 2) for each in times))
            else:
                outcomes[index] = replace(outcomes[index], status="wrong", reason=f"on a repeat, {again.reason}")
        self._retire_peers(dict(zip(candidates, outcomes, strict=True)))
        return outcomes

    def _retire_peers(self, outcomes: dict[Candidate, Outcome]) -> None:
        """They would take most of a sweep's time. On a GPU the fastest stays, to show the drift of the clock."""
        timed = {
            each: median(found.times_us) for each, found in outcomes.items() if each.kernel.peer and found.times_us
        }
        kept_us = OUTCLASSED * min(timed.values(), default=0) * self.problem.on_gpu
        self._timed_once |= {each: outcomes[each] for each, time_us in timed.items() if time_us > kept_us}


_held: list[Harness] = []


def prepare(kind: Callable[..., Harness], *args: Any) -> None:
    _held.clear()  # before the next one is built, so that two never hold memory at once
    _held.append(kind(*args))


def ask(method: str, *args: Any) -> Any:
    """Calls a method of the prepared harness."""
    return getattr(_held[0], method)(*args)


def release() -> None:
    _held.clear()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a worker whose card has faulted is not worth keeping
        torch.cuda.empty_cache()
