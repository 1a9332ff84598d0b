"""Chooses a kernel and configuration for a problem, from what is already known. It never measures."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain, groupby
from operator import itemgetter
from typing import TypeVar

from ..core import Candidate, CompileError, Config, Kernel, Machine, Problem, Refusal, Trial
from ..core.errors import gist
from ..ops.definition import on_define
from ..store.trials import latest_trials, user_store
from .candidates import describe, launches_of
from .catalog import applicable, catalog, find, user_kernels
from .winners import Winners

Made = TypeVar("Made")
Option = tuple[Candidate, str]  # and the grounds for it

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


_winners = cache(Winners)


@cache
def revision() -> object:
    """Another object after each `forget`."""
    return object()


def forget() -> None:
    """Makes the next call look at the store again."""
    revision.cache_clear()
    _winners.cache_clear()
    _choices_of.cache_clear()
    for listener in on_change:
        listener()


on_define.append(forget)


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


def _carries_over(candidate: Candidate, problem: Problem, machine: Machine, of_buckets: Sequence[Option]) -> bool:
    """A tile that fills the card at one size can leave half of it idle at the next."""
    if candidate.kernel.estimate is None:
        return True
    equals = [k for k in applicable(problem, machine) if k.priority == candidate.kernel.priority and k.estimate]
    default = next((each for each, _ in of_buckets if each.kernel in equals), None)
    default = default or next(tiers(problem, machine, equals))[0]
    try:
        return _predicted_us(problem, machine, candidate) <= TOLERATED_LOSS * _predicted_us(problem, machine, default)
    except Refusal:
        return False


def _as_candidate(trial: Trial, kernel: Kernel, problem: Problem, machine: Machine) -> Candidate:
    """The kernel may have gained or lost a knob since."""
    problem = trial.problem if kernel.estimate else problem  # its space is slow to list, so not for each new size
    known = {knob: value for knob, value in trial.config.items() if knob in kernel.knobs(problem, machine)}
    return Candidate(kernel, next(kernel.completions(problem, machine, known)))


def _proven(trial: Trial, problem: Problem, machine: Machine) -> Candidate | None:
    """The user's kernel of this trial, if it is still the very code that was checked on this problem."""
    if trial.problem.key != problem.key or not (kernel := user_kernels.get(trial.kernel)):
        return None
    candidate = Candidate(kernel, trial.config)
    return candidate if describe(problem, candidate, machine)[0] == trial.fingerprint else None


def _callable_kernels(problem: Problem, machine: Machine) -> list[Kernel]:
    """A peer with a bare form would convert its operands anew in every call."""
    return [each for each in applicable(problem, machine) if not each.bare]


def _tuned(
    problem: Problem,
    machine: Machine,
    forced: Kernel | None = None,
    as_measured: Callable[[], bool] = bool,
    of_buckets: Sequence[Option] = (),
) -> Iterator[Option]:
    known = catalog() if forced is None else {forced.name: forced}
    for distance, same_size, source, final in _winners(machine).near(problem, recorded_sizes=not of_buckets):
        grounds = source if source != "recorded" else f"recorded on {final[0].machine.name}"
        for trial in final if same_size else [t for t in final if t.kernel in catalog() or t.kernel in known][:1]:
            if (kernel := known.get(trial.kernel)) and not kernel.refusal(problem, machine):
                candidate = _as_candidate(trial, kernel, problem, machine)
                if same_size or _carries_over(candidate, problem, machine, of_buckets):
                    yield candidate, f"{grounds}, for {trial.problem.label}" if distance else grounds
            elif trial.kernel in user_kernels and as_measured() and (own := _proven(trial, problem, machine)):
                yield own, grounds


def _defaults(problem: Problem, machine: Machine, forced: Kernel | None) -> Iterator[Option]:
    for tier in tiers(problem, machine, [forced] if forced else _callable_kernels(problem, machine)):
        for default in tier[:DEFAULTS_TRIED]:
            yield default, "default" if forced or not default.kernel.peer else "no kernel of ours applies"


@lru_cache(maxsize=4096)
def _choices_of(buckets: tuple[Problem, ...], machine: Machine) -> dict[Candidate, str]:
    choices: dict[Candidate, str] = {}
    for bucket in buckets:
        candidate, _ = next(chain(_tuned(bucket, machine), _defaults(bucket, machine, None)))
        if not candidate.kernel.peer:
            choices.setdefault(candidate, f"shared with {bucket.label}")
    return choices


def _of_buckets(problem: Problem, machine: Machine, buckets: tuple[Problem, ...]) -> list[Option]:
    """Their choices, the one that is predicted fastest for this problem first."""
    ranked = []
    for candidate, grounds in _choices_of(buckets, machine).items():
        if not candidate.kernel.refusal(problem, machine):
            with suppress(Refusal):
                predicted = _predicted_us(problem, machine, candidate) if candidate.kernel.estimate else 0
                ranked.append(((-candidate.kernel.priority, predicted), (candidate, grounds)))
    return [option for rank, option in sorted(ranked, key=itemgetter(0)) if rank[1] < math.inf]


def _best_of(kernel: Kernel, problem: Problem, machine: Machine) -> Iterator[Option]:
    """From the latest final that it ran in, which another kernel's may have followed."""
    ran = [
        t for t in user_store().trials(machine.name, "final", problem) if t.kernel == kernel.name and t.ok and t.ours
    ]
    for trial in sorted(latest_trials(ran), key=lambda trial: trial.time_us or 0):
        yield _as_candidate(trial, kernel, problem, machine), "tuned here"


def is_untuned(problem: Problem, machine: Machine) -> bool:
    """Whether no winner goes before the buckets' choices."""
    return next(_winners(machine).near(problem, recorded_sizes=False), None) is None


def neighbours_winners(problem: Problem, machine: Machine) -> Iterator[Candidate]:
    """The nearest first, however slow a cost model thinks them, unless it rules them out."""
    by_name = {each.name: each for each in applicable(problem, machine)}
    for neighbour in _winners(machine).near(problem):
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
    buckets: tuple[Problem, ...],
) -> Iterator[Option]:
    if kernel is None:
        if config is not None:
            raise ValueError(f"config is {config!r}, but kernel is None; name one of {', '.join(catalog())}")
        of_buckets = _of_buckets(problem, machine, buckets)
        yield from _tuned(problem, machine, None, as_measured, of_buckets)
        yield from of_buckets
        yield from _defaults(problem, machine, None)
        return
    forced = find(kernel)
    if config is not None:
        for completed in forced.completions(problem, machine, Config(config)):
            yield Candidate(forced, completed), "forced"
        return
    if reason := forced.refusal(problem, machine):
        raise Refusal(reason)
    yield from _best_of(forced, problem, machine)
    yield from _tuned(problem, machine, forced)
    yield from _defaults(problem, machine, forced)


def choose(
    problem: Problem,
    machine: Machine,
    make: Callable[[Candidate], Made],
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
    as_measured: Callable[[], bool] = bool,
    buckets: tuple[Problem, ...] = (),
) -> tuple[Choice, Made]:
    """The first that `make` takes, of: the stored best, the nearest tuned shape's, the buckets', the defaults.

    Unless it is forced, a kernel that does not compile is passed over, and the choice's `source` says so.
    A kernel of the user's may ignore strides or alpha. So it runs unasked only if the operands are `as_measured`.
    """
    refusals: list[Exception] = []
    broken: dict[str, str] = {}
    for candidate, source in _options(problem, machine, kernel, config, as_measured, buckets):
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


def current_choice(
    problem: Problem, machine: Machine, kernel: str | Kernel | None = None, config: Mapping[str, int] | None = None
) -> Candidate:
    """What a call would run now."""

    def accept(candidate: Candidate) -> Candidate:
        launches_of(problem, candidate, machine)
        return candidate

    return choose(problem, machine, accept, kernel, config, as_measured=lambda: True)[1]
