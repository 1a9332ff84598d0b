"""One run of measurements: it resumes from the store, stores as it goes, and can be cancelled."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from ..backends import compiler
from ..core import Candidate, Kernel, Key, Machine, Problem, Task, Trial
from ..core.machine import chip_machine, gpus_for, machine_of
from ..core.trial import rank
from ..measure import idle_workers
from ..measure.runner import LocalRunner, Runner
from ..measure.timer import COMPARE, FINAL, SWEEP
from ..measure.tracing import Track
from ..measure.worker import Cancelled
from ..selection import choice
from ..selection.candidates import launches_of
from ..selection.choice import current_choice
from ..store.trials import user_store
from .results import Results

if TYPE_CHECKING:
    from .cluster import Cluster

Made = TypeVar("Made")

FINALISTS = 6
USUAL_CHIP = "sm_90"
# A full disk or memory gives these too, so they are tried again.
PASSING_TROUBLES = ("compile_error", "out_of_resources")


def _compiling_choice(problem: Problem, machine: Machine) -> Candidate:
    def accept(candidate: Candidate) -> Candidate:
        compiler.resources(launches_of(problem, candidate, machine), machine)
        return candidate

    return choice.choose(problem, machine, accept, as_measured=lambda: True)[1]


class Session:
    """Methods that take a `machine` mean this computer's by default. On a cluster, `machines` lists the others."""

    def __init__(
        self,
        on_progress: Callable[[], None] | None = None,
        *,
        fresh: bool = False,
        retime_noisy: bool = False,
        timeout: float | None = None,
        address: str | None = None,
        local: Callable[..., LocalRunner] = LocalRunner,
    ) -> None:
        if address is not None and (not isinstance(address, str) or address in ("", "local")):
            raise ValueError(
                f"address is {address!r}; it must name a running Ray cluster, such as 'auto' or 'host:6379', "
                "or be None for this machine"
            )
        self.trials: list[Trial] = []
        self.total = 0  # configurations that it has set out to screen
        self.before: dict[tuple[Machine, Key], Candidate] = {}  # what a call would have run when a final began
        self._on_progress, self._fresh, self._timeout = on_progress, fresh, timeout
        self._address, self._local, self._retime_noisy = address, local, retime_noisy
        self._stop = threading.Event()
        self._runners: dict[str, Sequence[Runner]] = {}  # by device, or by chip
        self._cluster: Cluster | None = None

    def cancel(self) -> None:
        """May be called from any thread."""
        self._stop.set()

    def run(self, work: Callable[["Session"], object]) -> Results:
        """Returns what is finished, also after an interrupt, which leaves no process behind."""
        finished = False
        try:
            work(self)
            finished = True
            return Results(self.trials)
        except (KeyboardInterrupt, Cancelled):
            return Results(self.trials, interrupted=True)
        finally:
            with ExitStack() as closing:  # in reverse, and all of them whatever one raises
                if self._cluster:
                    closing.callback(self._cluster.close)
                if not finished:
                    closing.callback(idle_workers.dismiss)
                for runner in (runner for runners in self._runners.values() for runner in runners):
                    closing.callback(runner.close, finished)

    def finish(self, work: Callable[["Session"], Made]) -> Made:
        """As `run`, where a part is of no use: it gives the work's own result, and passes an interrupt on."""
        made: list[Made] = []
        if self.run(lambda session: made.append(work(session))).interrupted:
            raise KeyboardInterrupt
        return made[0]

    def _start(self, device: str) -> Sequence[Runner]:
        if not self._address:
            return [self._local(machine_of(device), self._stop, self._timeout, gpus_for(device))]
        from .cluster import Cluster

        self._cluster = self._cluster or Cluster(self._address, self._stop, self._timeout)
        return self._cluster.runners(device)

    def _runners_for(self, problem: Problem) -> Sequence[Runner]:
        device = problem.device.partition(":")[0] if self._address else problem.device
        if device not in self._runners:
            self._runners[device] = self._start(device)
        return self._runners[device]

    def machines(self, problem: Problem) -> list[Machine]:
        return [runner.machine for runner in self._runners_for(problem)]

    def _runner(self, problem: Problem, machine: Machine | None = None) -> Runner:
        return next(runner for runner in self._runners_for(problem) if machine in (None, runner.machine))

    def _report(self, trials: Sequence[Trial]) -> None:
        self.trials += trials
        if self._on_progress:
            self._on_progress()

    def _current(
        self, runner: Runner, problem: Problem, stored: Sequence[Trial], wanted: Sequence[Candidate]
    ) -> dict[Candidate, Trial]:
        """The stored trials that still speak for these candidates: the same code, on the same software."""
        latest = {(trial.kernel, trial.config): trial for trial in stored if trial.machine == runner.machine}
        latest = {key: trial for key, trial in latest.items() if trial.status not in PASSING_TROUBLES}
        latest = {key: trial for key, trial in latest.items() if not (self._retime_noisy and trial.noisy)}
        found = {each: latest.get((each.kernel.name, each.config)) for each in ([] if self._fresh else wanted)}
        return {
            each: replace(trial, problem=problem)
            for each, trial in found.items()
            if trial and trial.fingerprint == runner.fingerprint(problem, each)
        }

    def _screened(self, runner: Runner, problem: Problem, candidates: Sequence[Candidate]) -> dict[Candidate, Trial]:
        return self._current(runner, problem, user_store().trials(runner.machine.name, SWEEP.name, problem), candidates)

    def expect(self, problem: Problem, candidates: Sequence[Candidate], machine: Machine | None = None) -> None:
        """Starts compiling for a later `search`."""
        runner = self._runner(problem, machine)
        done = self._screened(runner, problem, candidates)
        runner.expect(problem, [each for each in candidates if each not in done])

    def preview(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """Where a `search` would take seconds to give its first trial, reports one at once, which that replaces."""
        runner = self._runner(problem)
        if isinstance(runner, LocalRunner) and not (problem.on_gpu or self._screened(runner, problem, candidates)):
            self._report([runner.preview(problem, candidates[0])])

    def search(
        self,
        problem: Problem,
        candidates: Sequence[Candidate],
        machine: Machine | None = None,
        deadline: float | None = None,
    ) -> None:
        """Times each alone, then holds a final among the best. Its winner is what calls use from then on."""
        self.total += len(candidates)
        runner = self._runner(problem, machine)
        done = self._screened(runner, problem, candidates)
        self._report(list(done.values()))
        by_name = {(each.kernel.name, each.config): each for each in candidates}
        present = None
        with user_store().adding() as add:
            for trial in runner.screen(problem, [each for each in candidates if each not in done]):
                add(trial)
                done[by_name[trial.kernel, trial.config]] = trial
                self._report([trial])
                if deadline and time.monotonic() > deadline:
                    break
                if trial.ok and not (present or isinstance(problem, Task)):
                    runner.expect(problem, [present := current_choice(problem, runner.machine)])  # for the final
        fit = sorted((each for each, trial in done.items() if trial.ok and trial.ours), key=lambda c: rank(done[c]))
        if fit:
            self._report([t for t in self._final(runner, problem, fit[:FINALISTS]) if (t.kernel, t.config) in by_name])

    def _final(self, runner: Runner, problem: Problem, entrants: list[Candidate]) -> list[Trial]:
        """The present choice takes part too, so that a narrow sweep cannot make calls slower."""
        if not isinstance(problem, Task):
            self.before[runner.machine, problem.key] = present = current_choice(problem, runner.machine)
            entrants = list(dict.fromkeys([*entrants, present]))
        stored = user_store().latest(runner.machine.name, FINAL.name, problem.key)
        if len(held := self._current(runner, problem, stored, entrants)) == len(entrants):
            return list(held.values())
        final = runner.time_together(problem, entrants, FINAL)
        user_store().add(final)
        choice.forget()
        return final

    def check(self, problem: Problem, candidate: Candidate) -> Trial:
        """Runs it in the worker against float64, unless a stored trial speaks for it. No choice changes."""
        runner = self._runner(problem)
        if not (trial := self._screened(runner, problem, [candidate]).get(candidate)):
            user_store().add([trial := next(runner.screen(problem, [candidate]))])
        return trial

    def replay(self, trials: Sequence[Trial]) -> None:
        """Reports recorded trials as if they ran now."""
        self.total += len(Results(trials))
        self._report(trials)

    def inspect(
        self, problem: Problem, candidates: Sequence[Candidate], machine: Machine, interpret: bool = False
    ) -> None:
        """Compiles, for a chip that need not be present. These trials have no times, and are not stored."""
        self.total += len(candidates)
        runner = self._local(machine, self._stop, self._timeout, [""])
        self._runners[machine.name] = [*self._runners.get(machine.name, ()), runner]
        for trial in runner.inspect(problem, candidates, interpret):
            self._report([trial])

    def interpret(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """What can be done for GPU code on a CPU: it is compiled, and Triton's is checked in the interpreter."""
        self.inspect(problem, candidates, chip_machine(USUAL_CHIP), interpret=True)

    def side_by_side(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """Times them in the same rounds. Nothing is stored, since two may be versions of one kernel."""
        self.total += len(candidates)
        self._report(self._runner(problem).time_together(problem, candidates, COMPARE)[: len(candidates)])

    def trace(self, problem: Problem, candidate: Candidate) -> tuple[list[Trial], list[Track]]:
        runner = self._runner(problem)
        assert isinstance(runner, LocalRunner)
        return runner.trace(problem, candidate)

    def compare(self, problems: Sequence[Problem], kernel: str | Kernel | None, peer: str = "") -> list[list[Trial]]:
        """Always measures: a ratio means something only within one run. Gives each comparison: ours, then the peers."""
        pairs = [(problem, runner) for problem in problems for runner in self._runners_for(problem)]
        self.total += len(pairs)
        chosen = {pair: [current_choice(pair[0], pair[1].machine, kernel)] for pair in pairs}
        for (problem, runner), ours in chosen.items():
            runner.expect(problem, ours)
        comparisons = []
        for (problem, runner), ours in chosen.items():
            comparison = runner.time_together(problem, ours, COMPARE, peer)
            if comparison[0].status == "compile_error" and kernel is None:  # a call would go on to the next kernel
                comparison = runner.time_together(problem, [_compiling_choice(problem, runner.machine)], COMPARE, peer)
            comparisons.append(comparison)
            user_store().add(comparison)
            self._report(comparison[:1])
        return comparisons
