"""wb.sweep, wb.tune and wb.compare."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

from ..core import Candidate, Config, Kernel, Machine, Problem, Refusal, Space
from ..core.machine import machine_of
from ..measure.catalog import applicable, find, rivals
from ..measure.worker import Cancelled
from .choice import tiers
from .results import Results
from .session import Session, current_choice

TUNED_WITHOUT_BUDGET = 32  # configurations of each problem
UNDERDOG_STEP = 10  # the other kernels each get one try for this many of the favourite's


def check_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem is {problem!r}; it must be a wb.Problem")
    return problem


def _problems(problems: Problem | Iterable[Problem]) -> list[Problem]:
    listed = problems if isinstance(problems, Iterable) and not isinstance(problems, str) else [problems]
    return list(dict.fromkeys(map(check_problem, listed)))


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
    end = time.monotonic() + (seconds or 0)
    lists = {problem: likeliest_first(problem)[: None if seconds else breadth] for problem in problems}
    for problem, candidates in () if seconds else lists.items():
        session.expect(problem, candidates)
    for place, (problem, candidates) in enumerate(lists.items()):
        now = time.monotonic()
        if seconds and place and now > end:
            raise Cancelled
        session.search(problem, candidates, now + (end - now) / (len(lists) - place) if seconds else None)


def tune(problems: Problem | Iterable[Problem], seconds: float | None = None) -> Results:
    """Searches the likeliest configurations of each problem, and remembers the winners.

    With `seconds`, the search goes on down the list until each problem's share of that time is used.
    """
    _check_seconds("seconds", seconds)
    listed = _problems(problems)
    return Session().run(lambda session: tune_in(session, listed, seconds))


def compare(problems: Problem | Iterable[Problem], *, kernel: str | Kernel | None = None) -> Results:
    """Times what a call would run now, in turns with the peers: one trial for each problem. It tunes nothing."""
    listed = _problems(problems)
    return Session().run(lambda session: session.compare(listed, kernel))
