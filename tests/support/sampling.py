"""The `sampled` marker, for a cross product that is too slow to run whole every time."""

import random

import pytest


def spare_cases(cases):
    """All but a seeded few, which meet each value of each parameter. A case is a dict of those."""
    met, spare = set(), []
    left = {place: {(name, repr(value)) for name, value in case.items()} for place, case in enumerate(cases)}
    order = random.Random(0).sample(list(left), len(left))
    while order:
        order.remove(place := max(order, key=lambda place: len(left[place] - met)))
        spare += [place] * (left[place] <= met)
        met |= left[place]
    return spare


def mark_spare_cases_slow(items):
    """Those on a GPU all stay, since a card has the cores for them."""
    tests = {}
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks and not marks & {"gpu", "hopper", "slow"}:
            tests.setdefault(item.function, []).append(item)
    for cases in tests.values():
        for place in spare_cases([each.callspec.params for each in cases]):
            cases[place].add_marker(pytest.mark.slow)
