"""Compiles in parallel, each binary once, in processes that a compiler may take down with it."""

import os
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from ..backends import compiler
from ..core import Candidate, Machine, Problem
from ..selection.candidates import Launches
from . import idle_workers, op_harness
from .harness import Outcome
from .worker import Role, Worker, WorkerLost

MAX_COMPILERS = 16
COMPILE_SECONDS = 180.0


def finished(outcome: Outcome) -> Future[Outcome]:
    done: Future[Outcome] = Future()
    done.set_result(outcome)
    return done


class Compilers:
    def __init__(self, machine: Machine, stop: threading.Event) -> None:
        # A GPU's worker needs a core meanwhile. A CPU's waits.
        self.count = max(1, min(MAX_COMPILERS, len(os.sched_getaffinity(0)) - bool(machine.arch)))
        self._machine = machine
        self.workers = idle_workers.take(stop, Role(niceness=10), self.count * bool(machine.arch))
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(self.workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.count)
        self._jobs: dict[tuple[str, ...], Future[Outcome]] = {}
        self._waiting: dict[Future[Outcome], Callable[[], Outcome]] = {}  # the next one first
        self._lock = threading.Lock()

    def submit(self, problem: Problem, candidate: Candidate, launches: Launches) -> Future[Outcome]:
        if isinstance(launches, Exception):
            return finished(Outcome(launches.status, str(launches)))
        keys = tuple(compiler.cache_key(launch, self._machine) for launch in launches if compiler.is_native(launch))
        if all(map(compiler.cached, keys)):
            return finished(Outcome("ok"))
        return self.once(keys, op_harness.build, problem, candidate, self._machine)

    def once(self, keys: tuple[str, ...], build: Callable[..., Outcome], *args: Any) -> Future[Outcome]:
        if keys not in self._jobs or self._jobs[keys].cancelled():
            with self._lock:
                self._jobs[keys] = Future()
                self._waiting[self._jobs[keys]] = partial(self._build, build, *args)
            self._threads.submit(self._run_next)
        return self._jobs[keys]

    def hurry(self, jobs: Iterable[Future[Outcome]]) -> None:
        """Puts them ahead of what is being compiled for later problems."""
        with self._lock:
            if first := {job: self._waiting[job] for job in jobs if job in self._waiting}:
                self._waiting = first | self._waiting

    def _run_next(self) -> None:
        with self._lock:
            work = self._waiting.pop(job := next(iter(self._waiting)))
        if job.set_running_or_notify_cancel():
            try:
                job.set_result(work())
            except BaseException as error:
                job.set_exception(error)

    def _build(self, build: Callable[..., Outcome], *args: Any) -> Outcome:
        if not self._machine.arch:
            return build(*args)  # its compiler is already a process apart
        worker = self._idle.get()
        try:
            outcome: Outcome = worker.call(COMPILE_SECONDS, build, *args)
            return outcome
        except WorkerLost as lost:
            return Outcome("timed_out" if lost.status == "timed_out" else "compile_error", f"while compiling, {lost}")
        finally:
            self._idle.put(worker)

    def finish(self) -> None:
        """`stop` must be set, or this waits for the compiles under way."""
        self._threads.shutdown(cancel_futures=True)
