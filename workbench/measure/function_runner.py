"""The runner of a user's function."""

import pickle
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ..backends.binary import digest
from ..backends.python_code import packed
from ..backends.reach import code_digest
from ..core import Candidate, Config, Kernel, Machine, Problem, Trial
from ..selection.candidates import Launches
from . import function_harness
from .compilers import finished
from .function_harness import Case
from .harness import Outcome
from .runner import FIRST_TRIAL_SECONDS, LocalRunner
from .worker import WorkerLost


class FunctionRunner(LocalRunner):
    """Its launches are not known as data. So the worker notes what each would compile, and that is done in parallel."""

    def __init__(
        self, case: Case, machine: Machine, stop: threading.Event, timeout: float | None, gpus: Sequence[str]
    ) -> None:
        self._pickled = packed(replace(case), "the function")
        self._code = digest(code_digest(case.function, case.inputs, case.reference), case.tolerance)
        self._uses_triton = case.uses_triton
        self._requests: dict[Config, bytes] = {}
        super().__init__(machine, stop, timeout, gpus)

    def _describe(self, problem: Problem, candidate: Candidate) -> tuple[str, Launches]:
        return digest(self._code, sorted(candidate.config.items()))[:16], []

    def _peers(self, problem: Problem, name: str) -> list[Kernel]:
        return [function_harness.reference]

    def _recipe(self, problem: Problem) -> tuple[Any, ...]:
        return function_harness.FunctionHarness, problem, self._pickled

    def _flops(self, problem: Problem) -> int:
        return 0

    def _floors_us(self, problem: Problem) -> tuple[float, float]:
        return 0.0, 0.0

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        configs = [each.config for each in candidates if each.config not in self._requests]
        if self._uses_triton and configs:
            for worker in self._compilers.workers[: len(configs)] if not self._requests else ():
                worker.start()  # while the inputs are being made
            with self._devices.acquire() as device:
                self._prepare(device, problem)
                try:
                    pickles = device.ask(self._timeout or FIRST_TRIAL_SECONDS, "requests", configs, self.machine)
                except WorkerLost:  # each then compiles in its own trial, where the culprit shows
                    pickles = [pickle.dumps([])] * len(configs)
            self._requests.update(zip(configs, pickles, strict=True))
        super().expect(problem, candidates)

    def _compile(self, problem: Problem, candidate: Candidate) -> Future[Outcome]:
        if candidate.kernel.peer or not (pickled := self._requests.get(candidate.config)):
            return finished(Outcome("ok"))
        key = self.fingerprint(problem, candidate)
        return self._compilers.once((key,), function_harness.precompile, pickled, self.machine)

    def _compiled(self, problem: Problem, candidate: Candidate) -> Outcome:
        return self._compile(problem, candidate).result()

    def _trial(self, problem: Problem, candidate: Candidate, outcome: Outcome, **more: Any) -> Trial:
        resources = self._compiled(problem, candidate).resources
        return super()._trial(problem, candidate, replace(outcome, resources=resources), **more)
