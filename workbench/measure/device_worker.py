"""A DeviceWorker: the worker that measures on one device, and what it has been prepared for."""

from typing import Any

from ..core import Problem
from . import harness
from .worker import Worker, WorkerLost

PREPARE_SECONDS = 600.0


class DeviceWorker:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._prepared: Problem | None = None
        self._too_large: dict[Problem, str] = {}
        self.begun = False

    def start(self) -> None:
        """Ahead of its first job. After that, only the thread that holds it may touch the worker."""
        if not self.begun:
            self.begun = True
            self.worker.start()

    def prepare(self, problem: Problem, *recipe: Any) -> bool:
        """Whether it had to. The recipe is a kind of harness, and its arguments."""
        if self._prepared == problem and self.worker.alive:
            return False
        if problem in self._too_large:
            raise WorkerLost("out_of_resources", self._too_large[problem])
        self._prepared, self.begun = None, True
        try:
            self.worker.call(PREPARE_SECONDS, harness.prepare, *recipe)
        except WorkerLost as lost:
            reason = f"The inputs and reference of {problem.label} could not be made: {lost}"
            if lost.status != "out_of_resources":
                raise RuntimeError(reason) from None
            self._too_large[problem] = reason
            raise WorkerLost(lost.status, reason) from None
        self._prepared = problem
        return True

    def ask(self, seconds: float, method: str, *args: Any) -> Any:
        return self.worker.call(seconds, harness.ask, method, *args)

    def invalidate(self) -> None:
        """A wrong kernel may have damaged the inputs too."""
        self._prepared = None
