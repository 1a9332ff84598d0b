"""Finds the finals that were held on problems like a given one. Of a large store, it reads only those that it must."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ..core import Machine, Problem, Trial
from ..core.problem import PRODUCTS
from ..core.signature import signatures
from ..formats import parse
from ..measure.recordings import shipped
from ..measure.store import user_store

FARTHEST = 2.0  # doublings of the sizes, all told
NEAREST = 16  # where so many will not do, a next one is no likelier to
OTHER_TRAIT = 0.1  # the distance of a different layout, epilogue or output
TRAITS = ("x", "weight", "out", "layout", "bias", "residual", "activation", "accumulate")
KEY = re.compile(r"m=(\d+), n=(\d+), k=(\d+), (.*?)(?:, batch=(\d+)(.*))?")


class Neighbour(NamedTuple):
    distance: float
    same_size: bool
    source: str
    finalists: list[Trial]  # the fastest first


def _family(problem: Problem) -> tuple[object, ...]:
    """Problems of one family run the same main loop, so the same tiles suit them."""
    x = parse(problem.x)
    if problem.op not in PRODUCTS:
        shaping = (getattr(problem, name) for name in problem.signature.shaping)
        return problem.op, problem.x, problem.out, problem.options, *shaping
    widths = x.bits, parse(problem.weight).bits, parse(problem.weight).quantized
    return problem.op, *widths, x.element == "tf32", x.is_integer, problem.promoted, problem.scaled_along_k


@lru_cache(maxsize=4096)
def _problem_of(key: str) -> Problem | None:
    """None if the key comes from a later release."""
    with suppress(ValueError, TypeError, SyntaxError):
        call = ast.parse(f"Problem({key})", mode="eval").body
        assert isinstance(call, ast.Call)
        return Problem(device="cpu", **{str(each.arg): ast.literal_eval(each.value) for each in call.keywords})
    return None


@cache
def _shaping_groups(rest: str) -> list[int]:
    """Of a key that goes on so."""
    named = (each for op, each in signatures().items() if f"op={op!r}" in rest)
    return ["mnk".index(size) + 1 for each in named for size in each.shaping]


def _kind(key: re.Match[str]) -> tuple[str, ...]:
    """All of a key but the sizes along which winners carry over."""
    return key[4], key[6] or "", *(key[group] for group in _shaping_groups(key[4]))


def _kind_distance(problem: Problem, key: str) -> float:
    kind = _problem_of(key)
    if kind is None or _family(kind) != _family(problem):
        return math.inf
    return OTHER_TRAIT * sum(getattr(kind, trait) != getattr(problem, trait) for trait in TRAITS)


class Finals:
    """Of one machine. The user's own replace the recorded ones."""

    def __init__(self, machine: Machine) -> None:
        self._card, self._store = machine.name, user_store()
        self._recorded: dict[str, list[Trial]] = {}
        for trial in shipped("final"):
            if (trial.machine.arch, trial.machine.sms) == (machine.arch, machine.sms):
                self._recorded.setdefault(trial.problem.key, []).append(trial)
        self._own = dict.fromkeys(self._store.problems(machine.name, "final"))
        parsed = [found for key in self._own | self._recorded if (found := KEY.fullmatch(key))]
        self._keys = [found[0] for found in parsed]
        sizes = np.array([(*found.group(1, 2, 3), found[5] or "1") for found in parsed], float).reshape(-1, 4)
        self._doublings = np.log2(sizes.clip(1))
        kinds = [_kind(found) for found in parsed]
        examples = dict(zip(kinds, self._keys, strict=True))
        places = {kind: place for place, kind in enumerate(examples)}
        self._kinds, self._kind_of = list(examples.values()), [places[kind] for kind in kinds]

    def _finalists(self, key: str) -> tuple[str, list[Trial]]:
        own = self._store.latest(self._card, "final", key) if key in self._own else []
        for source, trials in (("tuned here", own), ("recorded", self._recorded.get(key, []))):
            if fit := sorted((t for t in trials if t.ok and t.ours), key=lambda trial: trial.time_us or 0):
                return source, fit
        return "", []

    def near(self, problem: Problem) -> Iterator[Neighbour]:
        """The nearest first."""
        by_size = np.abs(self._doublings - np.log2([size or 1 for size in (*problem.mnk, problem.batch)])).sum(1)
        distances = by_size + np.array([_kind_distance(problem, each) for each in self._kinds])[self._kind_of]
        within = np.flatnonzero(distances <= FARTHEST + 1e-9)
        for place in within[np.argsort(distances[within].round(9), kind="stable")[:NEAREST]]:
            source, finalists = self._finalists(self._keys[place])
            if finalists:
                yield Neighbour(float(distances[place]), not by_size[place], source, finalists)
