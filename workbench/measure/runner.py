"""A Runner turns candidates into trials. Search, benchmarks and widgets see only this."""

import itertools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import median
from typing import Any, Protocol

from ..core import Candidate, Config, CudaFunction, Kernel, Machine, Problem, Trial
from ..ops import OPS
from ..selection.candidates import Launches, describe
from ..selection.catalog import find, timed_peers
from . import idle_workers, op_harness, tracing
from .compilers import Compilers, finished
from .device_worker import PREPARE_SECONDS, DeviceWorker
from .harness import Outcome
from .pool import Pool
from .timer import COMPARE, SWEEP, Method
from .worker import Role, WorkerLost

TRIAL_SECONDS = 20.0  # for one step of a trial: a check, or a turn
FIRST_TRIAL_SECONDS = 120.0  # more, since a peer may have to compile, or convert its weights
INTERPRETER_SECONDS = 60.0
SLOWEST_FLOPS = {True: 4e10, False: 1e8}  # by on_gpu: a naive kernel is faster, even at a few calls a turn
MOST_INTERPRETED_FLOPS = 2 * 512**3


class Runner(Protocol):
    machine: Machine

    def fingerprint(self, problem: Problem, candidate: Candidate) -> str:
        """What its trial would carry."""

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """Says what will be asked for later, so that it can compile meanwhile."""

    def screen(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        """Times each alone against the peers, in the order in which they become ready."""

    def time_together(
        self, problem: Problem, candidates: Sequence[Candidate], method: Method, peer: str = ""
    ) -> list[Trial]:
        """Times them all and the peers, or just the named one, in turns. The peers' trials come last."""

    def close(self, keep: bool = False) -> None:
        """With `keep`, sound workers may wait for the next runner."""


def measuring_role(machine: Machine, gpu: str) -> Role:
    return Role(threads=0 if machine.arch else machine.sms, gpu=gpu)


class Snapshots:
    """Keeps each kernel as it was when first seen, so that a cell run meanwhile cannot mix two versions."""

    def __init__(self) -> None:
        self._snapshot = cache(lambda kernel: kernel.snapshot())

    def __call__(self, candidate: Candidate) -> Candidate:
        return candidate._replace(kernel=self._snapshot(candidate.kernel))


class LocalRunner:
    """Measures on this machine, in one worker for each of `gpus`, which is replaced whenever a configuration harms it.

    Setting `stop` makes whatever is running raise Cancelled.
    """

    def __init__(
        self, machine: Machine, stop: threading.Event, timeout: float | None = None, gpus: Sequence[str] = ("",)
    ) -> None:
        self.machine, self._stop, self._timeout = machine, stop, timeout
        self._compilers = Compilers(machine, stop)
        self._devices = Pool([DeviceWorker(*idle_workers.take(stop, measuring_role(machine, gpu))) for gpu in gpus])
        self._snapshot = Snapshots()
        self._cpu_floors: dict[Problem, tuple[float, float]] = {}  # the worker measures them
        self._best_us: dict[Problem, float] = {}
        self._described: dict[tuple[Problem, Candidate], tuple[str, Launches]] = {}
        self._jobs: dict[tuple[Problem, Candidate], Future[Outcome]] = {}
        self._timed_peers, self._shortage = cache(timed_peers), cache(op_harness.shortage)

    def _describe(self, problem: Problem, candidate: Candidate) -> tuple[str, Launches]:
        if (problem, candidate) not in self._described:
            self._described[problem, candidate] = describe(problem, self._snapshot(candidate), self.machine)
        return self._described[problem, candidate]

    def fingerprint(self, problem: Problem, candidate: Candidate) -> str:
        return self._describe(problem, candidate)[0]

    def _compile(self, problem: Problem, candidate: Candidate) -> Future[Outcome]:
        is_here = bool(self.machine.software)  # and no chip that is only compiled for
        on_any_card = replace(problem, device=problem.device.partition(":")[0])
        if is_here and (reason := self._shortage(on_any_card, self.machine)):
            return finished(Outcome("out_of_resources", reason))
        if not (job := self._jobs.get((problem, candidate))) or job.cancelled():
            job = self._compilers.submit(problem, self._snapshot(candidate), self._describe(problem, candidate)[1])
            self._jobs[problem, candidate] = job
        return job

    def _peers(self, problem: Problem, name: str) -> list[Kernel]:
        return [find(name)] if name else self._timed_peers(problem, self.machine)

    def _recipe(self, problem: Problem) -> tuple[Any, ...]:
        return op_harness.OpHarness, problem

    def _prepare(self, device: DeviceWorker, problem: Problem) -> bool:
        # A worker sees only its own card.
        return device.prepare(problem, *self._recipe(replace(problem, device=problem.device.partition(":")[0])))

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        for device in self._devices.members[: len(candidates)]:
            device.start()
        for candidate in candidates if self.machine.arch else ():
            self._compile(problem, candidate)

    def screen(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        if not self.machine.arch:
            self.expect(problem, candidates[:1])
            return self._screen_in_waves(problem, candidates)
        self.expect(problem, candidates)
        return self._screen_when_ready(problem, candidates)

    def _alone(self, problem: Problem, candidate: Candidate) -> Trial:
        trial = self.time_together(problem, [candidate], SWEEP)[0]
        if trial.time_us and trial.ours:
            self._best_us[problem] = min(trial.time_us, self._best_us.get(problem, math.inf))
        return trial

    def preview(self, problem: Problem, candidate: Candidate) -> Trial:
        """Without the peers, which take seconds to set up. The operands are made while it compiles."""
        self.expect(problem, [candidate])
        job = self._compile(problem, candidate)
        with self._devices.acquire() as device:
            if not job.done():
                with suppress(WorkerLost):  # the trial will meet it again
                    self._prepare(device, problem)
            self._measure(device, problem, outcomes := {candidate: job.result()}, [], SWEEP)
        return self._trial(problem, candidate, outcomes[candidate], method=SWEEP.name)

    def _screen_in_waves(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        """On the CPU, nothing is timed while a compiler has a core."""
        wave: dict[Candidate, Future[Outcome]] = {}
        for place, candidate in enumerate(candidates, 1):
            wave[candidate] = self._compile(problem, candidate)
            compiling = {job for job in wave.values() if not job.done()}
            if place == len(candidates) or not 0 < len(compiling) < self._compilers.count:
                wait(compiling)
                yield from [self._alone(problem, each) for each in wave]  # drawn while the next compiles
                wave = {}

    def _screen_when_ready(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        waiting: dict[Future[Outcome], list[Candidate]] = {}
        for candidate in candidates:
            waiting.setdefault(self._compile(problem, candidate), []).append(candidate)
        self._compilers.hurry(waiting)
        try:
            # as_completed would shuffle those that are already done, and the likeliest should go first.
            ready = [job for job in waiting if job.done()]
            jobs = itertools.chain(ready, as_completed(waiting.keys() - ready))
            in_order = (candidate for job in jobs for candidate in waiting[job])
            yield from self._devices.map(lambda candidate: self._alone(problem, candidate), in_order)
        finally:
            for job in waiting:
                job.cancel()

    def time_together(
        self, problem: Problem, candidates: Sequence[Candidate], method: Method, peer: str = ""
    ) -> list[Trial]:
        peers = [Candidate(kernel, Config()) for kernel in self._peers(problem, peer)]
        self.expect(problem, candidates)
        jobs = {each: self._compile(problem, each) for each in (*candidates, *peers)}
        self._compilers.hurry(jobs.values())
        outcomes = {each: job.result() for each, job in jobs.items()}
        with self._devices.acquire() as device:
            self._measure(device, problem, outcomes, peers, method)
        timed = [(median(outcomes[each].times_us), each.kernel.name) for each in peers if outcomes[each].times_us]
        peer_us, peer_name = min(timed) if timed else (None, "")
        shared = {"method": method.name, "peer": peer_name, "peer_us": peer_us, "measured_at": time.time()}
        return [self._trial(problem, candidate, outcome, **shared) for candidate, outcome in outcomes.items()]

    def trace(self, problem: Problem, candidate: Candidate) -> tuple[list[Trial], list[tracing.Track]]:
        """The trials of its plain build and of its marked one, and what the warps of that noted."""
        outcomes, tracks = [self._compile(problem, candidate).result()] * 2, []
        with self._devices.acquire() as device:
            device.invalidate()  # it may hold another kind of harness
            try:
                if outcomes[0].status == "ok":
                    device.prepare(problem, tracing.TracingHarness, replace(problem, device="cuda"))
                    outcomes, tracks = device.ask(
                        self._timeout or FIRST_TRIAL_SECONDS, "trace", self._snapshot(candidate)
                    )
            except WorkerLost as lost:
                outcomes = [Outcome(lost.status, str(lost))] * 2
            device.invalidate()
        return [self._trial(problem, candidate, each, method=COMPARE.name) for each in outcomes], tracks

    def inspect(self, problem: Problem, candidates: Sequence[Candidate], interpret: bool = False) -> Iterator[Trial]:
        """Compiles each, and times none. With `interpret`, Triton code is also checked in the interpreter."""
        if interpret:
            self.expect(problem, candidates)
        for candidate, job in [(candidate, self._compile(problem, candidate)) for candidate in candidates]:
            outcome, method = job.result(), "compile"
            if outcome.status == "ok":
                outcome = self._compiled(problem, candidate)
            if outcome.status == "ok" and interpret:
                checked = self._interpret(
                    replace(problem, device="cpu"), candidate, self._describe(problem, candidate)[1]
                )
                if checked.status == "refused":
                    outcome = replace(outcome, reason=checked.reason)
                else:
                    outcome, method = replace(checked, resources=outcome.resources), "interpret"
            yield self._trial(problem, candidate, outcome, method=method)

    def _compiled(self, problem: Problem, candidate: Candidate) -> Outcome:
        # Its job may have been another candidate's, with the same binary and other resources.
        return op_harness.build(problem, self._snapshot(candidate), self.machine)

    def _interpret(self, problem: Problem, candidate: Candidate, launches: Any) -> Outcome:
        if any(isinstance(launch.function, CudaFunction) for launch in launches):
            return Outcome("refused", "CUDA has no interpreter.")
        if self._flops(problem) > MOST_INTERPRETED_FLOPS:
            return Outcome("refused", "The interpreter checks products of up to 512³.")
        with self._devices.acquire() as device:
            self._prepare(device, problem)
            try:
                seconds = self._timeout or INTERPRETER_SECONDS
                outcome: Outcome = device.ask(seconds, "interpret", self._snapshot(candidate), self.machine)
            except WorkerLost as lost:
                return Outcome(lost.status, str(lost))
            if outcome.status == "wrong":
                device.invalidate()
        if outcome.status == "refused":
            return replace(outcome, reason=f"The interpreter cannot run it: {outcome.reason}")
        return outcome

    def _flops(self, problem: Problem) -> int:
        return OPS[problem.op].flops(problem)

    def _floors_us(self, problem: Problem) -> tuple[float, float]:
        return (
            op_harness.floors_us(problem, self.machine)
            if self.machine.clock_mhz
            else self._cpu_floors.get(problem, (0, 0))
        )

    def _trial(self, problem: Problem, candidate: Candidate, outcome: Outcome, **more: Any) -> Trial:
        floors = self._floors_us(problem)
        return Trial(
            kernel=candidate.kernel.name,
            fingerprint=self.fingerprint(problem, candidate),
            problem=problem,
            config=candidate.config,
            machine=self.machine,
            ours=not candidate.kernel.peer,
            compute_floor_us=round(floors[0], 3),
            memory_floor_us=round(floors[1], 3),
            flops=self._flops(problem),
            **vars(outcome),
            **more,
        )

    def _measure(
        self,
        device: DeviceWorker,
        problem: Problem,
        outcomes: dict[Candidate, Outcome],
        peers: list[Candidate],
        method: Method,
    ) -> None:
        """Replaces the outcome of each that compiled."""
        fit = [each for each, outcome in outcomes.items() if outcome.status == "ok"]
        suspects = [each for each in fit if each not in peers]
        if not fit or (not suspects and next(iter(outcomes)) not in peers):
            outcomes.update(dict.fromkeys(fit, Outcome("refused", "there was nothing to time it against")))
            return
        try:
            outcomes.update(zip(fit, self._ask(device, problem, fit, method), strict=True))
        except WorkerLost as lost:
            if len(suspects) > 1:
                # Try each alone, to learn whose fault it was, and go on with the rest.
                for suspect in suspects:
                    try:
                        self._ask(device, problem, [suspect], SWEEP)
                    except WorkerLost as alone:
                        outcomes[suspect] = Outcome(alone.status, str(alone))
                if any(outcomes[suspect].status != "ok" for suspect in suspects):
                    return self._measure(device, problem, outcomes, peers, method)
            outcomes.update(dict.fromkeys(fit, Outcome(lost.status, str(lost))))

    def _ask(
        self, device: DeviceWorker, problem: Problem, candidates: list[Candidate], method: Method
    ) -> list[Outcome]:
        first = self._prepare(device, problem)
        if not self.machine.arch and problem not in self._cpu_floors:
            self._cpu_floors[problem] = device.ask(PREPARE_SECONDS, "floors_us")
        seconds = self._timeout or TRIAL_SECONDS + self._flops(problem) / SLOWEST_FLOPS[problem.on_gpu]
        peers_are_ready = problem.op == "linear" and problem.on_gpu and not problem.weight_only
        seconds += FIRST_TRIAL_SECONDS * (first and not peers_are_ready and not self._timeout)
        may_drop = method == SWEEP and not candidates[0].kernel.peer
        best_us = self._best_us.get(problem, 0.0) if may_drop else 0.0
        outcomes: list[Outcome] = device.ask(
            seconds, "time_together", [*map(self._snapshot, candidates)], method, best_us
        )
        if any(outcome.status == "wrong" for outcome in outcomes):
            device.invalidate()
        return outcomes

    def close(self, keep: bool = False) -> None:
        self._stop.set()
        self._devices.finish()
        self._compilers.finish()
        measuring = [device.worker for device in self._devices.members]
        workers = [*self._compilers.workers, *measuring]
        try:
            while keep and workers:
                idle_workers.keep(workers[-1], holds_operands=workers[-1] in measuring)
                workers.pop()
        finally:
            for worker in workers:
                worker.close()
