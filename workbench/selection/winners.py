"""Finds the finals that were held on problems like a given one. Of a large store, it reads only those that it must."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..core import Key, Machine, Problem, Trial
from ..core.problem import PRODUCTS
from ..core.signature import SIGNATURES
from ..formats import parse
from ..store.recordings import shipped
from ..store.trials import user_store

FARTHEST = 2.0  # doublings of the sizes, all told
NEAREST = 16  # where so many will not do, a next one is no likelier to
OTHER_TRAIT = 0.1  # the distance of a different layout, epilogue or output
TRAITS = ("x", "weight", "out", "layout", "bias", "residual", "activation", "accumulate")


class Neighbour(NamedTuple):
    distance: float
    same_size: bool
    source: str
    finalists: list[Trial]  # the fastest first


class _Relatives(NamedTuple):
    """The problems of one family that have had a final."""

    keys: list[Key]
    sizes: set[object]
    has_own: bool
    doublings: Any  # [problems, sizes]
    trait_distances: Any
    is_own: Any


def _kind(key: Key) -> Key:
    """Without the sizes along which winners carry over."""
    shaping = SIGNATURES[key.op].shaping
    return Key(key.op, tuple(pair for pair in key.sizes if pair[0] in shaping), key.traits, key.options)


def _family(problem: Problem) -> tuple[object, ...]:
    """Problems of one family run the same main loop, so the same tiles suit them."""
    if problem.op not in PRODUCTS:
        options = tuple(pair for pair in problem.options if pair[0] not in problem.signature.unseen)
        return problem.op, problem.x, problem.weight, problem.out, options, _kind(problem.key).sizes
    x, weight = parse(problem.x), parse(problem.weight)
    widths = x.bits, weight.bits, weight.quantized
    return (
        problem.op,
        *widths,
        x.name == "tf32",
        x.is_integer,
        problem.promoted,
        problem.scaled_along_k,
        problem.options,
    )


class Winners:
    """Of one machine. The user's own replace the recorded ones."""

    def __init__(self, machine: Machine) -> None:
        self._card, self._store = machine.name, user_store()
        self._recorded: dict[Key, list[Trial]] = {}
        for trial in shipped("final") if machine.arch else ():
            if (trial.machine.arch, trial.machine.sms) == (machine.arch, machine.sms):
                self._recorded.setdefault(trial.problem.key, []).append(trial)
        self._own = dict.fromkeys(self._store.problems(machine.name, "final"))
        kinds: dict[Key, list[Key]] = {}
        for key in self._own | self._recorded:
            if key.op in SIGNATURES:
                kinds.setdefault(_kind(key), []).append(key)
        self._kinds: list[tuple[Problem, list[Key]]] = []
        for keys in kinds.values():
            with suppress(ValueError, TypeError):  # from a later release
                self._kinds.append((Problem(**keys[0].to_record(), device="cpu"), keys))
        self._relatives: dict[Key, _Relatives] = {}
        self._finalists = cache(self._read_finalists)

    def _read_finalists(self, key: Key) -> tuple[str, list[Trial]]:
        own = self._store.latest(self._card, "final", key) if key in self._own else []
        for source, trials in (("tuned here", own), ("recorded", self._recorded.get(key, []))):
            if fit := sorted((t for t in trials if t.ok and t.ours), key=lambda trial: trial.time_us or 0):
                return source, fit
        return "", []

    def _relatives_of(self, problem: Problem) -> _Relatives:
        if (kind := _kind(problem.key)) not in self._relatives:
            distances = {
                key: OTHER_TRAIT * sum(getattr(example, trait) != getattr(problem, trait) for trait in TRAITS)
                for example, keys in self._kinds
                if _family(example) == _family(problem)
                for key in keys
            }
            self._relatives[kind] = _Relatives(
                list(distances),
                {key.sizes for key in distances},
                any(key in self._own for key in distances),
                np.log2([[size for _, size in key.sizes] for key in distances]),
                np.array(list(distances.values())),
                np.array([key in self._own for key in distances]),
            )
        return self._relatives[kind]

    def near(self, problem: Problem, recorded_sizes: bool = True) -> Iterator[Neighbour]:
        """The nearest first. Without `recorded_sizes`, other sizes count only where the user has tuned them."""
        keys, sizes, has_own, doublings, trait_distances, is_own = self._relatives_of(problem)
        if not keys or not (recorded_sizes or has_own or problem.key.sizes in sizes):
            return
        by_size = np.abs(doublings - [math.log2(size) for _, size in problem.key.sizes]).sum(1).round(9)
        distances = by_size + trait_distances
        (within,) = ((distances <= FARTHEST + 1e-9) & (recorded_sizes | is_own | (by_size == 0))).nonzero()

        def rank(place: int) -> tuple[float, bool, bool]:
            return round(distances[place], 9), not is_own[place], keys[place].options != problem.key.options

        for place in sorted(within, key=rank)[:NEAREST]:
            source, finalists = self._finalists(keys[place])
            if finalists:
                yield Neighbour(float(distances[place]), not by_size[place], source, finalists)
