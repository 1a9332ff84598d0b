"""Chooses a kernel and configuration for a problem, from what is already known. It never measures."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import TypeVar

from ..core import Candidate, CompileError, Config, Kernel, Machine, Problem, Refusal, Trial
from ..core.errors import gist
from ..measure.catalog import applicable, catalog, find, own_kernels
from ..measure.runner import describe
from ..measure.store import latest_heats, user_store
from .finals import Finals

Made = TypeVar("Made")

TOLERATED_LOSS = 1.02  # a neighbour's winner must be predicted this close to the default
DEFAULTS_TRIED = 24

on_change: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Choice:
    """What ran, and on what grounds."""

    kernel: str
    config: Config
    source: str
    ours: bool


_finals = cache(Finals)


def forget() -> None:
    """Makes the next call look at the store again."""
    _finals.cache_clear()
    for listener in on_change:
        listener()


def tiers(problem: Problem, machine: Machine, kernels: Sequence[Kernel]) -> Iterator[list[Candidate]]:
    """Each kernel's space in turn. Kernels of one priority that all predict their times share a list, in that order."""
    for _, group in groupby(kernels, key=lambda kernel: kernel.priority):
        equals = list(group)
        spaces = ([Candidate(each, config) for config in each.space(problem, machine)] for each in equals)
        if len(equals) > 1 and all(each.estimate for each in equals):
            yield list(heapq.merge(*spaces, key=partial(_predicted_us, problem, machine)))
        else:
            yield from spaces


def _predicted_us(problem: Problem, machine: Machine, candidate: Candidate) -> float:
    assert candidate.kernel.estimate
    return candidate.kernel.estimate(problem, machine, candidate.config)


def _carries_over(candidate: Candidate, problem: Problem, machine: Machine, kernels: list[Kernel]) -> bool:
    """A tile that fills the card at one size can leave half of it idle at the next."""
    if candidate.kernel.estimate is None:
        return True
    equals = [each for each in kernels if each.priority == candidate.kernel.priority and each.estimate]
    default = next(tiers(problem, machine, equals))[0]
    try:
        return _predicted_us(problem, machine, candidate) <= TOLERATED_LOSS * _predicted_us(problem, machine, default)
    except Refusal:
        return False


def _as_candidate(trial: Trial, kernel: Kernel, problem: Problem, machine: Machine) -> Candidate:
    """The kernel may have gained or lost a knob since."""
    known = {knob: value for knob, value in trial.config.items() if knob in kernel.knobs(problem, machine)}
    return Candidate(kernel, next(kernel.completions(problem, machine, known)))


def _proven(trial: Trial, problem: Problem, machine: Machine) -> Candidate | None:
    """The user's kernel of this trial, if it is still the very code that was checked on this problem."""
    if trial.problem.key != problem.key or not (kernel := own_kernels.get(trial.kernel)):
        return None
    candidate = Candidate(kernel, trial.config)
    return candidate if describe(problem, candidate, machine)[0] == trial.fingerprint else None


def _tuned(
    problem: Problem, machine: Machine, kernels: list[Kernel], as_measured: Callable[[], bool]
) -> Iterator[tuple[Candidate, str]]:
    by_name = {each.name: each for each in kernels}
    for distance, same_size, source, heat in _finals(machine).near(problem):
        tuned = heat[0].problem
        grounds = source if source != "recorded" else f"recorded on {heat[0].machine.name}"
        for trial in heat if same_size else [t for t in heat if t.kernel in catalog() or t.kernel in by_name][:1]:
            if trial.kernel in by_name:
                candidate = _as_candidate(trial, by_name[trial.kernel], problem, machine)
                if same_size or _carries_over(candidate, problem, machine, kernels):
                    yield candidate, grounds + f", for {tuned.label}" * (distance > 0)
            elif trial.kernel in own_kernels and as_measured() and (own := _proven(trial, problem, machine)):
                yield own, grounds


def _best_of(kernel: Kernel, problem: Problem, machine: Machine) -> Iterator[tuple[Candidate, str]]:
    """From the latest final that it ran in, which another kernel's may have followed."""
    ran = [
        t for t in user_store().trials(machine.name, "final", problem) if t.kernel == kernel.name and t.ok and t.ours
    ]
    for trial in sorted(latest_heats(ran), key=lambda trial: trial.time_us or 0):
        yield _as_candidate(trial, kernel, problem, machine), "tuned here"


def neighbours_winners(problem: Problem, machine: Machine) -> Iterator[Candidate]:
    """The nearest first, however slow a cost model thinks them, unless it rules them out."""
    by_name = {each.name: each for each in applicable(problem, machine)}
    for neighbour in _finals(machine).near(problem):
        if neighbour.distance and (winner := neighbour.finalists[0]).kernel in by_name:
            candidate = _as_candidate(winner, by_name[winner.kernel], problem, machine)
            with suppress(Refusal):
                if not candidate.kernel.estimate or _predicted_us(problem, machine, candidate) < math.inf:
                    yield candidate


def _options(
    problem: Problem,
    machine: Machine,
    kernel: str | Kernel | None,
    config: Mapping[str, int] | None,
    as_measured: Callable[[], bool],
) -> Iterator[tuple[Candidate, str]]:
    # A peer with a bare form would convert its operands anew in every call.
    kernels = [each for each in applicable(problem, machine) if not each.bare] if kernel is None else [find(kernel)]
    if config is not None:
        if kernel is None:
            raise ValueError(f"config is {config!r}, but kernel is None; name one of {', '.join(catalog())}")
        for completed in kernels[0].completions(problem, machine, Config(config)):
            yield Candidate(kernels[0], completed), "forced"
        return
    if reason := kernels[0].refusal(problem, machine):
        raise Refusal(reason)
    if kernel is not None:
        yield from _best_of(kernels[0], problem, machine)
    yield from _tuned(problem, machine, kernels, lambda: kernel is None and as_measured())
    for tier in tiers(problem, machine, kernels):
        for default in tier[:DEFAULTS_TRIED]:
            yield default, "default" if kernel or not default.kernel.peer else "no kernel of ours applies"


def choose(
    problem: Problem,
    machine: Machine,
    make: Callable[[Candidate], Made],
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
    as_measured: Callable[[], bool] = bool,
) -> tuple[Choice, Made]:
    """The first that `make` does not refuse, of: the stored best, the nearest tuned shape's, the defaults.

    Unless it is forced, a kernel that does not compile is passed over, and the choice's `source` says so.
    A kernel of the user's may ignore strides or alpha. So it runs unasked only if the operands are `as_measured`.
    """
    refusals: list[Exception] = []
    broken: dict[str, str] = {}
    for candidate, source in _options(problem, machine, kernel, config, as_measured):
        if (name := candidate.kernel.name) in broken:
            continue
        try:
            grounds = "; ".join([source, *broken.values()])
            return Choice(name, candidate.config, grounds, not candidate.kernel.peer), make(candidate)
        except Refusal as refusal:
            # A kept traceback would keep the caller's frame, and its tensors, until the next collection.
            refusals.append(refusal.with_traceback(None))
        except CompileError as error:
            if kernel is not None:
                raise
            broken[name] = f"{name} did not compile: {gist(str(error))}"
            refusals.append(error.with_traceback(None))
    raise refusals[0]
