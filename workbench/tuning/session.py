"""One run of measurements: it resumes from the store, stores as it goes, and can be cancelled."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core import Candidate, Config, Kernel, Machine, Problem, Trial
from ..core.machine import machine_of
from ..measure.bench import launches_of
from ..measure.runner import LocalRunner, Runner, describe
from ..measure.store import user_store
from ..measure.timer import COMPARE, FINAL, SWEEP
from ..measure.worker import Cancelled
from . import choice
from .results import Results, rank

FINALISTS = 6


def current_choice(
    problem: Problem, machine: Machine, kernel: str | Kernel | None = None, config: Config | None = None
) -> Candidate:
    """What a call would run now."""

    def accept(candidate: Candidate) -> Candidate:
        launches_of(problem, candidate, machine)
        return candidate

    return choice.choose(problem, machine, accept, kernel, config)[1]


class Session:
    def __init__(
        self, on_progress: Callable[[], None] | None = None, *, fresh: bool = False, timeout: float | None = None
    ) -> None:
        self.trials: list[Trial] = []
        self.total = 0  # configurations that it has set out to screen
        self.before: dict[str, Candidate] = {}  # by problem: what a call would have run when its final began
        self._on_progress, self._fresh, self._timeout = on_progress, fresh, timeout
        self._stop = threading.Event()
        self._runners: dict[Machine, Runner] = {}

    def cancel(self) -> None:
        """May be called from any thread."""
        self._stop.set()

    def run(self, work: Callable[["Session"], None]) -> Results:
        """Returns what is finished, also after an interrupt, and leaves no process behind."""
        try:
            work(self)
            return Results(self.trials)
        except (KeyboardInterrupt, Cancelled):
            return Results(self.trials, interrupted=True)
        finally:
            for runner in self._runners.values():
                runner.close()

    def _runner(self, problem: Problem) -> Runner:
        machine = machine_of(problem.device)
        if machine not in self._runners:
            self._runners[machine] = LocalRunner(machine, self._stop, self._timeout)
        return self._runners[machine]

    def _report(self, trials: Sequence[Trial]) -> None:
        self.trials += trials
        if self._on_progress:
            self._on_progress()

    def _current(
        self, problem: Problem, stored: Sequence[Trial], wanted: Sequence[Candidate]
    ) -> dict[Candidate, Trial]:
        """The stored trials that still speak for these candidates: the same code, on the same software."""
        machine = machine_of(problem.device)
        latest = {(trial.kernel, trial.config): trial for trial in stored if trial.machine == machine}
        found = {each: latest.get((each.kernel.name, each.config)) for each in ([] if self._fresh else wanted)}
        return {
            each: replace(trial, problem=problem)
            for each, trial in found.items()
            if trial and trial.fingerprint == describe(problem, each, machine)[0]
        }

    def _screened(self, problem: Problem, candidates: Sequence[Candidate]) -> dict[Candidate, Trial]:
        stored = user_store().trials(machine_of(problem.device).name, SWEEP.name, problem)
        return self._current(problem, stored, candidates)

    def expect(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """Starts compiling for a later `search`."""
        done = self._screened(problem, candidates)
        self._runner(problem).expect(problem, [each for each in candidates if each not in done])

    def search(self, problem: Problem, candidates: Sequence[Candidate], deadline: float | None = None) -> None:
        """Times each alone, then holds a final among the best. Its winner is what calls use from then on."""
        self.total += len(candidates)
        done = self._screened(problem, candidates)
        self._report(list(done.values()))
        by_name = {(each.kernel.name, each.config): each for each in candidates}
        for trial in self._runner(problem).screen(problem, [each for each in candidates if each not in done]):
            user_store().add([trial])
            done[by_name[trial.kernel, trial.config]] = trial
            self._report([trial])
            if deadline and time.monotonic() > deadline:
                break
        fit = sorted((each for each, trial in done.items() if trial.ok and trial.ours), key=lambda c: rank(done[c]))
        if fit:
            self._report([t for t in self._final(problem, fit[:FINALISTS]) if (t.kernel, t.config) in by_name])

    def _final(self, problem: Problem, finalists: list[Candidate]) -> list[Trial]:
        """The present choice takes part too, so that a narrow sweep cannot make calls slower."""
        runner = self._runner(problem)
        self.before[problem.key] = current_choice(problem, runner.machine)
        entrants = list(dict.fromkeys([*finalists, self.before[problem.key]]))
        stored = user_store().latest(runner.machine.name, FINAL.name, problem.key)
        if len(held := self._current(problem, stored, entrants)) == len(entrants):
            return list(held.values())
        heat = runner.race(problem, entrants, FINAL)
        user_store().add(heat)
        choice.forget()
        return heat

    def check(self, problem: Problem, candidate: Candidate) -> Trial:
        """Runs it in the worker against float64, unless a stored trial speaks for it. No choice changes."""
        if not (trial := self._screened(problem, [candidate]).get(candidate)):
            user_store().add([trial := next(self._runner(problem).screen(problem, [candidate]))])
        return trial

    def replay(self, trials: Sequence[Trial]) -> None:
        """Reports recorded trials as if they ran now."""
        self.total += len(Results(trials))
        self._report(trials)

    def inspect(self, problem: Problem, candidates: Sequence[Candidate], machine: Machine) -> None:
        """Only compiles, for a chip that need not be present. These trials have no times, and are not stored."""
        self.total += len(candidates)
        runner = self._runners.setdefault(machine, LocalRunner(machine, self._stop))
        for trial in runner.inspect(problem, candidates):
            self._report([trial])

    def compare(self, problems: Sequence[Problem], kernel: str | Kernel | None, peer: str = "") -> None:
        """Always measures: a ratio means something only within one run."""
        self.total += len(problems)
        chosen = {problem: [current_choice(problem, machine_of(problem.device), kernel)] for problem in problems}
        for problem, ours in chosen.items():
            self._runner(problem).expect(problem, ours)
        for problem, ours in chosen.items():
            heat = self._runner(problem).race(problem, ours, COMPARE, peer)
            user_store().add(heat)
            self._report(heat[:1])
