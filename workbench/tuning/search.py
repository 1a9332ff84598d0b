"""wb.sweep, wb.tune and wb.compare."""

import itertools
import math
import os
import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from ..core import Candidate, CompileError, Config, Kernel, Machine, Problem, Refusal
from ..core.machine import chip_machine
from ..core.progress import progress_bar
from ..measure.worker import Cancelled
from ..selection.catalog import applicable, catalog, contenders, find, timed_peers
from ..selection.choice import current_choice, neighbours_winners, tiers
from ..selection.definition import Spaces, check_space
from ..workloads import Workload, read_shapes
from .gains import Gains
from .results import Results
from .session import USUAL_CHIP, Session

TUNED_WITHOUT_BUDGET = 32  # configurations of each problem
UNDERDOG_STEP = 10  # the other kernels each get one try for this many of the favourite's
SEEDS = 3  # neighbouring problems whose winners are tried first
LEAST_SECONDS = 1e-3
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


def check_seconds(argument: str, seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"{argument} is {seconds!r}; it must be a positive number of seconds, or None")


def candidates_of(problem: Problem, machine: Machine, kernel: str | Kernel | None, space: Spaces) -> list[Candidate]:
    """A given space applies to the kernels that have all its knobs."""
    kernels = contenders(problem, machine) + timed_peers(problem, machine) if kernel is None else [find(kernel)]
    space = check_space(space)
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
    except (Refusal, CompileError):
        return Candidate(kernel, next(kernel.completions(problem, machine, config)))


def sweep(
    problem: Problem,
    kernel: str | Kernel | None = None,
    space: Spaces = None,
    *,
    fresh: bool = False,
    timeout: float | None = None,
    address: str | None = None,
) -> Results:
    """Checks and times every configuration. From then on, calls of this shape use the winner.

    Stored trials are reused unless `fresh`. A trial counts as hung when its check, or one timed turn, takes `timeout`
    seconds. `address` is a Ray cluster's. An interrupt returns what is finished. A kernel of the user's that needs a
    GPU, on a problem for the CPU, is compiled, and checked in Triton's interpreter. `kernel` narrows it to one, and a
    `space` of knobs to the kernels that have them all.
    """
    check_problem(problem)
    check_seconds("timeout", timeout)

    def work(session: Session) -> None:
        if (
            kernel is not None
            and not problem.on_gpu
            and find(kernel).needs_gpu(problem, chip := chip_machine(USUAL_CHIP))
        ):
            return session.interpret(problem, candidates_of(problem, chip, kernel, space))
        for machine in session.machines(problem):
            session.search(problem, candidates_of(problem, machine, kernel, space), machine)

    return Session(fresh=fresh, timeout=timeout, address=address).run(work)


def by_estimate(problem: Problem, machine: Machine, breadth: int | None = None) -> list[Candidate]:
    """Every kernel's space from its head, mostly the favourite's. Each of the user's has a `breadth` of its own."""
    kernels = contenders(problem, machine)
    placed = [
        (place * (UNDERDOG_STEP * order or 1), candidate)
        for order, tier in enumerate(tiers(problem, machine, [each for each in kernels if each.name in catalog()]))
        for place, candidate in enumerate(tier, 1)
    ]
    ours = [candidate for _, candidate in sorted(placed, key=lambda entry: entry[0])]
    own = tiers(problem, machine, [each for each in kernels if each.name not in catalog()])
    in_turn = itertools.zip_longest(*(each[:breadth] for each in (ours, *own)))
    return [candidate for turn in in_turn for candidate in turn if candidate]


def likeliest_first(problem: Problem, machine: Machine, estimated: Sequence[Candidate]) -> list[Candidate]:
    """The present choice and the neighbours' winners, ahead of the rest."""
    seeds = itertools.islice(neighbours_winners(problem, machine), SEEDS)
    return list(dict.fromkeys([current_choice(problem, machine), *seeds, *estimated]))


def tune_in(
    session: Session, problems: Sequence[Problem], seconds: float | None = None, breadth: int = TUNED_WITHOUT_BUDGET
) -> None:
    end, overrun = time.monotonic() + (seconds or 0), 0.0
    pairs = [(problem, machine) for problem in problems for machine in session.machines(problem)]
    for pair in pairs:
        applicable(*pair)  # fails now, not an hour in
    heads = {pair: by_estimate(*pair, breadth) for pair in ([] if seconds else pairs)}
    for (problem, machine), head in heads.items():
        session.expect(problem, head, machine)
    for place, (problem, machine) in enumerate(pairs):
        now = time.monotonic()
        if seconds and place and now > end:
            raise Cancelled
        # A final comes after its deadline, and takes about as long as the last one did.
        deadline = now + max(0, (end - now) / (len(pairs) - place) - overrun)
        estimated = by_estimate(problem, machine) if seconds else heads[problem, machine]
        session.search(problem, likeliest_first(problem, machine, estimated), machine, deadline if seconds else None)
        overrun = max(0, time.monotonic() - deadline)


def tune(
    problems: Problems,
    seconds: float | None = None,
    *,
    m: Any = None,
    progress: bool | None = None,
    address: str | None = None,
) -> Gains:
    """Searches the likeliest configurations of each problem, remembers the winners, and shows what was gained.

    `problems` may also be anything that `read_shapes` takes, and `m` is as it is there. With `seconds`, the search goes
    on down the list until each problem's share of that time is used. Progress shows in a terminal or a notebook.
    `address` is a Ray cluster's: each model of card there is tuned apart. `progress` turns the bar on or off.
    """
    check_seconds("seconds", seconds)
    is_source = isinstance(problems, (str, os.PathLike))
    workload = read_shapes(problems, m=m) if is_source else check_problems(problems).varied(m)  # type: ignore[arg-type]
    machines: dict[Problem, list[Machine]] = {}

    def show() -> None:
        bar.set_postfix(trials=len(session.trials), refresh=False)
        bar.update(len(session.before) - bar.n)

    def work(session: Session) -> None:
        machines.update({problem: session.machines(problem) for problem in workload})
        bar.total = sum(map(len, machines.values()))
        tune_in(session, workload, seconds and max(seconds - (time.monotonic() - start), LEAST_SECONDS))

    session, start = Session(show, address=address), time.monotonic()
    alarm = threading.Timer((seconds or 0) + GRACE_SECONDS, session.cancel)
    disable = None if progress is None else not progress
    with progress_bar("Tuning", "problem", len(workload), disable=disable) as bar:
        try:
            if seconds:
                alarm.start()
            results = session.run(work)
        finally:
            alarm.cancel()
    tuned = {trial.problem for trial in results if trial.ok}
    for problem, trial in {t.problem: t for t in reversed(results.trials) if t.problem not in tuned}.items():
        if trial.status == "out_of_resources":
            warnings.warn(f"{problem.label} was not tuned: {trial.reason}", stacklevel=2)
    return Gains(results, session.before, workload, machines)


def compare(problems: Problems, *, kernel: str | Kernel | None = None, address: str | None = None) -> Results:
    """Times what a call would run now, in turns with the peers: one trial for each problem. It tunes nothing.

    `problems` are as for `wb.tune`. `kernel` forces one, and `address` is a Ray cluster's.
    """
    listed = check_problems(problems)
    return Session(address=address).run(lambda session: session.compare(listed, kernel))
