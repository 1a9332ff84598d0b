"""wb.sweep, wb.tune and wb.compare."""

import math
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from ..core import Candidate, Config, Kernel, Machine, Problem, Refusal, Space
from ..core.machine import machine_of
from ..measure.catalog import applicable, find, rivals
from ..measure.worker import Cancelled
from .choice import tiers
from .gains import Gains
from .results import Results
from .session import Session, current_choice
from .shapes import Workload, read_shapes

TUNED_WITHOUT_BUDGET = 32  # configurations of each problem
UNDERDOG_STEP = 10  # the other kernels each get one try for this many of the favourite's
GRACE_SECONDS = 7  # past a budget, for the final under way

Problems = Problem | Iterable[Problem] | str | os.PathLike[str]


def check_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem is {problem!r}; it must be a wb.Problem")
    return problem


def check_problems(problems: Problems) -> Workload:
    if isinstance(problems, (str, os.PathLike)):
        return read_shapes(problems)
    if isinstance(problems, Workload):
        return problems
    return Workload(map(check_problem, problems if isinstance(problems, Iterable) else [problems]))


def _check_seconds(argument: str, seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"{argument} is {seconds!r}; it must be a positive number of seconds, or None")


def candidates_of(
    problem: Problem, machine: Machine, kernel: str | Kernel | None, space: Space | Mapping[str, Iterable[int]] | None
) -> list[Candidate]:
    """A given space applies to the kernels that have all its knobs."""
    ours = [each for each in applicable(problem, machine) if not each.peer]
    kernels = ours + rivals(problem, machine) if kernel is None else [find(kernel)]
    if isinstance(space, Mapping):
        space = Space(**space)
    if space is not None and not isinstance(space, Space):
        raise TypeError(f"space is {space!r}; it must be a wb.Space, such as wb.Space(block_m=[64, 128])")
    if kernels[0].refusal(problem, machine):
        return [Candidate(kernels[0], Config())]  # its trial will say why
    if space is None:
        return [Candidate(each, config) for each in kernels for config in each.space(problem, machine)]
    knobs = {each: each.knobs(problem, machine) for each in kernels}
    if not (fitting := [each for each in kernels if set(space.knobs) <= set(knobs[each])]):
        offered = "; ".join(f"{each.name} has {', '.join(names) or 'none'}" for each, names in knobs.items())
        raise ValueError(f"space has the knobs {', '.join(space.knobs)}, but no kernel has them all: {offered}")
    return list(dict.fromkeys(_completed(problem, machine, each, config) for each in fitting for config in space))


def _completed(problem: Problem, machine: Machine, kernel: Kernel, config: Config) -> Candidate:
    """What forcing this configuration would run; if nothing, the closest, whose trial will say why."""
    try:
        return current_choice(problem, machine, kernel, config)
    except Refusal:
        return Candidate(kernel, next(kernel.completions(problem, machine, config)))


def sweep(
    problem: Problem,
    kernel: str | Kernel | None = None,
    space: Space | Mapping[str, Iterable[int]] | None = None,
    *,
    fresh: bool = False,
    timeout: float | None = None,
) -> Results:
    """Checks and times every configuration. From then on, calls of this shape use the winner.

    Stored trials are reused unless `fresh`. `timeout` is the seconds after which a trial counts as hung.
    An interrupt returns what is finished.
    """
    _check_seconds("timeout", timeout)
    candidates = candidates_of(check_problem(problem), machine_of(problem.device), kernel, space)
    return Session(fresh=fresh, timeout=timeout).run(lambda session: session.search(problem, candidates))


def likeliest_first(problem: Problem) -> list[Candidate]:
    """The present choice, then every kernel's space from its head, mostly the favourite's."""
    machine = machine_of(problem.device)
    ours = [kernel for kernel in applicable(problem, machine) if not kernel.peer]
    placed = [
        ((place + 1) * (UNDERDOG_STEP * order or 1), candidate)
        for order, tier in enumerate(tiers(problem, machine, ours))
        for place, candidate in enumerate(tier)
    ]
    placed.sort(key=lambda entry: entry[0])
    return list(dict.fromkeys([current_choice(problem, machine), *(candidate for _, candidate in placed)]))


def tune_in(
    session: Session, problems: Sequence[Problem], seconds: float | None = None, breadth: int = TUNED_WITHOUT_BUDGET
) -> None:
    end, overrun = time.monotonic() + (seconds or 0), 0.0
    lists = {problem: likeliest_first(problem)[: None if seconds else breadth] for problem in problems}
    for problem, candidates in () if seconds else lists.items():
        session.expect(problem, candidates)
    for place, (problem, candidates) in enumerate(lists.items()):
        now = time.monotonic()
        if seconds and place and now > end:
            raise Cancelled
        # A final comes after its deadline, and takes about as long as the last one did.
        deadline = now + max(0, (end - now) / (len(lists) - place) - overrun)
        session.search(problem, candidates, deadline if seconds else None)
        overrun = max(0, time.monotonic() - deadline)


def tune(problems: Problems, seconds: float | None = None, *, m: Any = None, progress: bool | None = None) -> Gains:
    """Searches the likeliest configurations of each problem, remembers the winners, and shows what was gained.

    `problems` may also be anything that `read_shapes` takes, and `m` is as it is there. With `seconds`, the search goes
    on down the list until each problem's share of that time is used. Progress shows in a terminal or a notebook.
    """
    from tqdm.auto import tqdm

    _check_seconds("seconds", seconds)
    is_source = isinstance(problems, (str, os.PathLike))
    workload = read_shapes(problems, m=m) if is_source else check_problems(problems).varied(m)  # type: ignore[arg-type]
    for problem in workload:
        applicable(problem, machine_of(problem.device))  # fails now, not an hour in

    def show() -> None:
        bar.set_postfix(trials=len(session.trials), refresh=False)
        bar.update(len(session.before) - bar.n)

    session = Session(show)
    alarm = threading.Timer((seconds or 0) + GRACE_SECONDS, session.cancel)
    disable = None if progress is None else not progress
    with tqdm(total=len(workload), desc="Tuning", unit="problem", miniters=0, disable=disable) as bar:
        try:
            if seconds:
                alarm.start()
            results = session.run(lambda session: tune_in(session, workload, seconds))
        finally:
            alarm.cancel()
    return Gains(results, session.before, workload)


def compare(problems: Problems, *, kernel: str | Kernel | None = None) -> Results:
    """Times what a call would run now, in turns with the peers: one trial for each problem. It tunes nothing."""
    listed = check_problems(problems)
    return Session().run(lambda session: session.compare(listed, kernel))
