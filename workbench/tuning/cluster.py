"""Runners on a Ray cluster: one for each model of card, over an actor on each card, or on each node's CPU.

An actor holds a LocalRunner, so a bad configuration costs one trial there as it does here. A lost actor is not a
configuration's fault: its work is done again.
"""

import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ..core import Candidate, Machine, Problem, Trial, cdiv
from ..core.machine import machine_of
from ..measure.pool import Pool
from ..measure.runner import LocalRunner, Snapshots
from ..measure.timer import Method
from ..measure.worker import POLL_SECONDS, Cancelled
from ..selection.candidates import describe

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise ImportError("address= needs Ray. Install with: pip install ray") from None

START_SECONDS = 120.0
ATTEMPTS = 4
MOST_AT_ONCE = 16  # candidates in one job: they compile side by side, and are done again together


class _Host:
    """Runs on a node."""

    def __init__(self, device: str, threads: int, timeout: float | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._runner = LocalRunner(machine_of(device), threading.Event(), timeout)

    def machine(self) -> Machine:
        return self._runner.machine

    def screen(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Trial]:
        return list(self._runner.screen(problem, candidates))

    def time_together(self, *args: Any) -> list[Trial]:
        return self._runner.time_together(*args)


class _Seat:
    """A card or a CPU of one node, and the actor that is on it now."""

    def __init__(self, node: dict[str, Any], device: str, timeout: float | None) -> None:
        threads = 0 if device == "cuda" else int(node["Resources"]["CPU"])
        where = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._kind: Any = ray.remote(num_cpus=threads, num_gpus=int(not threads), scheduling_strategy=where)(_Host)
        self._args, self.node = (device, threads, timeout), node["NodeManagerHostname"]
        self.lost = False
        self.start()

    def start(self) -> None:
        self.actor = self._kind.remote(*self._args)
        self._greeting, self._deadline = self.actor.machine.remote(), time.monotonic() + START_SECONDS

    def machine(self, stop: threading.Event) -> Machine | None:
        """None, with a warning, if the actor does not come up."""
        try:
            found: Machine = _get(self._greeting, stop, self._deadline)
            return found
        except (ray.exceptions.RayError, TimeoutError) as error:
            warnings.warn(f"A worker on {self.node} is left out: {str(error).strip()[-300:]}", stacklevel=1)
            self.close()
            return None

    def close(self) -> None:
        self.lost = True
        ray.kill(self.actor)


def _get(reference: Any, stop: threading.Event, deadline: float = math.inf) -> Any:
    while not ray.wait([reference], timeout=POLL_SECONDS)[0]:
        if stop.is_set():
            raise Cancelled
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not start in {START_SECONDS:.0f} s; other jobs may hold its resources")
    return ray.get(reference)


class RayRunner:
    def __init__(self, machine: Machine, seats: Sequence[_Seat], stop: threading.Event) -> None:
        self.machine, self._stop = machine, stop
        self._seats, self._snapshot = Pool(seats), Snapshots()

    def fingerprint(self, problem: Problem, candidate: Candidate) -> str:
        return describe(problem, self._snapshot(candidate), self.machine)[0]

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """Nothing: which node will need them is not known."""

    def _ask(self, method: str, problem: Problem, candidates: Sequence[Candidate], *more: Any) -> list[Trial]:
        there = replace(problem, device=problem.device.partition(":")[0])
        for _ in range(ATTEMPTS + len(self._seats.members)):
            with self._seats.acquire(lambda seat: not seat.lost) as seat:
                if seat.lost:
                    break
                try:
                    job = getattr(seat.actor, method).remote(there, [*map(self._snapshot, candidates)], *more)
                    return [replace(trial, problem=problem) for trial in _get(job, self._stop)]
                except ray.exceptions.RayTaskError as error:
                    raise RuntimeError(f"On {seat.node}: {error.cause}") from error
                except ray.exceptions.RayError:
                    seat.start()
                    if seat.machine(self._stop) != self.machine:
                        seat.close()
        raise RuntimeError(f"The workers on {self.machine.name} keep being lost. Finished trials are stored.")

    def screen(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        size = max(1, min(MOST_AT_ONCE, cdiv(len(candidates), 2 * len(self._seats.members))))
        shares = (candidates[start : start + size] for start in range(0, len(candidates), size))
        for trials in self._seats.map(lambda share: self._ask("screen", problem, share), shares):
            yield from trials

    def time_together(
        self, problem: Problem, candidates: Sequence[Candidate], method: Method, peer: str = ""
    ) -> list[Trial]:
        return self._ask("time_together", problem, candidates, method, peer)

    def close(self, keep: bool = False) -> None:
        self._stop.set()
        self._seats.finish()


class Cluster:
    """It joins a cluster, and never starts one. A connection that the caller has made is used, and left open."""

    def __init__(self, address: str, stop: threading.Event, timeout: float | None) -> None:
        self._stop, self._timeout, self._connected_here = stop, timeout, not ray.is_initialized()
        self._seats: list[_Seat] = []
        if self._connected_here:
            ray.init(address=address, logging_level="ERROR", log_to_driver=False)

    def runners(self, device: str) -> list[RayRunner]:
        kind, seats = device.partition(":")[0], []
        for node in filter(lambda node: node["Alive"], ray.nodes()):
            count = int(node["Resources"].get("GPU", 0) if kind == "cuda" else node["Resources"].get("CPU", 0) >= 1)
            seats += [_Seat(node, kind, self._timeout) for _ in range(count)]
        self._seats += seats
        by_machine: dict[Machine, list[_Seat]] = {}
        for seat in seats:
            if machine := seat.machine(self._stop):
                by_machine.setdefault(machine, []).append(seat)
        if not by_machine:
            raise ValueError(f"device is {device!r}, but no node of the cluster has one free")
        return [RayRunner(machine, alike, self._stop) for machine, alike in by_machine.items()]

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):
            for seat in self._seats:
                seat.close()
        if self._connected_here:
            ray.shutdown()
