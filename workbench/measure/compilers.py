"""Compiles in parallel, each binary once, in processes that a compiler may take down with it."""

import os
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from ..backends import compiler
from ..core import Candidate, Launch, Machine, Problem
from . import bench
from .bench import Outcome
from .worker import Worker, WorkerLost

MAX_COMPILERS = 16
COMPILE_SECONDS = 180.0


class Compilers:
    def __init__(self, machine: Machine, stop: threading.Event) -> None:
        # A GPU's worker needs a core meanwhile. A CPU's waits.
        self.count = max(1, min(MAX_COMPILERS, len(os.sched_getaffinity(0)) - bool(machine.arch)))
        self._machine = machine
        self._workers = [Worker(stop, niceness=10) for _ in range(self.count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.count)
        self._jobs: dict[tuple[str, ...], Future[Outcome]] = {}

    def submit(self, problem: Problem, candidate: Candidate, launches: list[Launch] | Outcome) -> Future[Outcome]:
        done: Future[Outcome] = Future()
        if isinstance(launches, Outcome):
            done.set_result(launches)
            return done
        keys = tuple(compiler.cache_key(launch, self._machine) for launch in launches if compiler.is_native(launch))
        if all(map(compiler.cached, keys)):
            done.set_result(Outcome("ok"))
            return done
        if keys not in self._jobs or self._jobs[keys].cancelled():
            self._jobs[keys] = self._threads.submit(self._build, problem, candidate)
        return self._jobs[keys]

    def _build(self, problem: Problem, candidate: Candidate) -> Outcome:
        if not self._machine.arch:
            return bench.build(problem, candidate, self._machine)  # its compiler is already a process apart
        worker = self._idle.get()
        try:
            outcome: Outcome = worker.call(COMPILE_SECONDS, bench.build, problem, candidate, self._machine)
            return outcome
        except WorkerLost as lost:
            return Outcome("timed_out" if lost.status == "timed_out" else "compile_error", f"while compiling, {lost}")
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        """`stop` must be set, or this waits for the compiles under way."""
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
