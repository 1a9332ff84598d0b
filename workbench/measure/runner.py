"""A Runner turns candidates into trials. Search, benchmarks and widgets see only this."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from statistics import median
from typing import Any, Protocol

from ..backends import compiler
from ..backends.binary import digest
from ..core import Candidate, CompileError, Config, Launch, Machine, Problem, Refusal, Trial
from ..ops import OPS
from . import bench
from .bench import Outcome
from .catalog import find, rivals
from .compilers import Compilers
from .timer import SWEEP, Method
from .worker import Worker, WorkerLost

PREPARE_SECONDS = 600.0
TRIAL_SECONDS = 20.0
FIRST_TRIAL_SECONDS = 120.0  # more, since a peer may have to compile, or convert its weights
SLOWEST_FLOPS = {True: 2e12, False: 2e9}  # by on_gpu: slower than this counts as hung


class Runner(Protocol):
    machine: Machine

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """Says what will be asked for later, so that it can compile meanwhile."""

    def screen(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        """Times each alone against the peers, in the order in which they become ready."""

    def race(self, problem: Problem, candidates: Sequence[Candidate], method: Method, peer: str = "") -> list[Trial]:
        """Times them all and the peers, or just the named one, in turns, as one heat. The peers' trials come last."""

    def inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        """Compiles each, and runs none."""

    def close(self) -> None: ...


def describe(problem: Problem, candidate: Candidate, machine: Machine) -> tuple[str, list[Launch] | Outcome]:
    """The fingerprint, and the launches or why there are none."""
    try:
        launches = bench.launches_of(problem, candidate, machine)
        return compiler.fingerprint(launches, machine), launches
    except (Refusal, CompileError) as error:
        return digest(str(error))[:16], Outcome(error.status, str(error))


class LocalRunner:
    """Measures on this machine, in one worker that is replaced whenever a configuration harms it.

    Setting `stop` makes whatever is running raise Cancelled.
    """

    def __init__(self, machine: Machine, stop: threading.Event, timeout: float | None = None) -> None:
        self.machine, self._stop, self._timeout = machine, stop, timeout
        self._compilers = Compilers(machine, stop)
        self._worker = Worker(stop, threads=0 if machine.arch else machine.sms)
        self._prepared: Problem | None = None
        self._cpu_floors: dict[Problem, tuple[float, float]] = {}  # the worker measures them
        self._described: dict[tuple[Problem, Candidate], tuple[str, list[Launch] | Outcome]] = {}

    def _describe(self, problem: Problem, candidate: Candidate) -> tuple[str, list[Launch] | Outcome]:
        if (problem, candidate) not in self._described:
            self._described[problem, candidate] = describe(problem, candidate, self.machine)
        return self._described[problem, candidate]

    def _compile(self, problem: Problem, candidate: Candidate) -> Future[Outcome]:
        return self._compilers.submit(problem, candidate, self._describe(problem, candidate)[1])

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        if candidates:
            self._worker.start()
        for candidate in candidates if self.machine.arch else ():
            self._compile(problem, candidate)

    def screen(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        self.expect(problem, candidates[:1])
        return (self._screen_when_ready if self.machine.arch else self._screen_in_waves)(problem, candidates)

    def _screen_in_waves(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        """On the CPU, nothing is timed while a compiler has a core."""
        wave: dict[Candidate, Future[Outcome]] = {}
        for place, candidate in enumerate(candidates, 1):
            wave[candidate] = self._compile(problem, candidate)
            compiling = {job for job in wave.values() if not job.done()}
            if place == len(candidates) or not 0 < len(compiling) < self._compilers.count:
                wait(compiling)
                yield from [self.race(problem, [each], SWEEP)[0] for each in wave]  # drawn while the next compiles
                wave = {}

    def _screen_when_ready(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        waiting: dict[Future[Outcome], list[Candidate]] = {}
        for candidate in candidates:
            waiting.setdefault(self._compile(problem, candidate), []).append(candidate)
        try:
            # as_completed would shuffle those that are already done, and the likeliest should go first.
            ready = [job for job in waiting if job.done()]
            for job in itertools.chain(ready, as_completed(waiting.keys() - ready)):
                for candidate in waiting[job]:
                    yield self.race(problem, [candidate], SWEEP)[0]
        finally:
            for job in waiting:
                job.cancel()

    def race(self, problem: Problem, candidates: Sequence[Candidate], method: Method, peer: str = "") -> list[Trial]:
        peers = [Candidate(kernel, Config()) for kernel in ([find(peer)] if peer else rivals(problem, self.machine))]
        self.expect(problem, candidates)
        jobs = {each: self._compile(problem, each) for each in (*candidates, *peers)}
        outcomes = {each: job.result() for each, job in jobs.items()}
        self._measure(problem, outcomes, peers, method)
        timed = [(median(outcomes[each].times_us), each.kernel.name) for each in peers if outcomes[each].times_us]
        peer_us, peer_name = min(timed) if timed else (None, "")
        shared = {"method": method.name, "peer": peer_name, "peer_us": peer_us, "heat": time.time()}
        return [self._trial(problem, candidate, outcome, **shared) for candidate, outcome in outcomes.items()]

    def inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        for candidate, job in [(candidate, self._compile(problem, candidate)) for candidate in candidates]:
            # A job may have been another candidate's, with the same binary and other resources.
            outcome = bench.build(problem, candidate, self.machine) if job.result().status == "ok" else job.result()
            yield self._trial(problem, candidate, outcome, method="compile")

    def _trial(self, problem: Problem, candidate: Candidate, outcome: Outcome, **more: Any) -> Trial:
        floors = bench.floors_us(problem, self.machine) if self.machine.arch else self._cpu_floors.get(problem, (0, 0))
        return Trial(
            kernel=candidate.kernel.name,
            fingerprint=self._describe(problem, candidate)[0],
            problem=problem,
            config=candidate.config,
            machine=self.machine,
            ours=not candidate.kernel.peer,
            compute_floor_us=round(floors[0], 3),
            memory_floor_us=round(floors[1], 3),
            flops=OPS[problem.op].flops(problem),
            **vars(outcome),
            **more,
        )

    def _measure(
        self, problem: Problem, outcomes: dict[Candidate, Outcome], peers: list[Candidate], method: Method
    ) -> None:
        """Replaces the outcome of each that compiled."""
        fit = [each for each, outcome in outcomes.items() if outcome.status == "ok"]
        suspects = [each for each in fit if each not in peers]
        if not suspects and next(iter(outcomes)) not in peers:
            outcomes.update(dict.fromkeys(fit, Outcome("refused", "there was nothing to time it against")))
            return
        try:
            outcomes.update(zip(fit, self._ask(problem, fit, method), strict=True))
        except WorkerLost as lost:
            if len(suspects) > 1:
                # Try each alone, to learn whose fault it was, and go on with the rest.
                for suspect in suspects:
                    try:
                        self._ask(problem, [suspect], SWEEP)
                    except WorkerLost as alone:
                        outcomes[suspect] = Outcome(alone.status, str(alone))
                if any(outcomes[suspect].status != "ok" for suspect in suspects):
                    return self._measure(problem, outcomes, peers, method)
            outcomes.update(dict.fromkeys(fit, Outcome(lost.status, str(lost))))

    def _ask(self, problem: Problem, candidates: list[Candidate], method: Method) -> list[Outcome]:
        first = self._prepared != problem or not self._worker.alive
        if first:
            self._prepared = None
            try:
                self._cpu_floors[problem] = self._worker.call(PREPARE_SECONDS, bench.prepare, problem)
            except WorkerLost as lost:
                raise RuntimeError(f"The inputs and reference of {problem.label} could not be made: {lost}") from None
            self._prepared = problem
        calls = 2 * (method.rounds + 4) * len(candidates)
        seconds = (
            self._timeout or TRIAL_SECONDS + calls * OPS[problem.op].flops(problem) / SLOWEST_FLOPS[problem.on_gpu]
        )
        peers_are_ready = problem.op == "linear" and problem.on_gpu and not problem.weight_only
        seconds += FIRST_TRIAL_SECONDS * (first and not peers_are_ready and not self._timeout)
        outcomes: list[Outcome] = self._worker.call(seconds, bench.race, problem, candidates, method)
        if any(outcome.status == "wrong" for outcome in outcomes):
            self._prepared = None  # it may have damaged the inputs too
        return outcomes

    def close(self) -> None:
        self._stop.set()
        self._worker.close()
        self._compilers.close()
