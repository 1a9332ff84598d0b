"""The `sampled` and `one_in` markers, for tests whose cases are too slow to run whole every time."""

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


def left_out(cases, stride):
    """All but one in `stride` of each kernel's cases. Kernels start at different ones, so that few go unmet."""
    by_kernel = {}
    for place, case in enumerate(cases):
        by_kernel.setdefault(repr(case.get("target")), []).append(place)
    kept = {
        place for turn, own in enumerate(by_kernel.values()) for place in own[turn % min(stride, len(own)) :: stride]
    }
    return [place for place in range(len(cases)) if place not in kept]


def mark_spare_cases_slow(items):
    """Those on a GPU are sampled apart, since only one kind may run here."""
    tests = {}
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"sampled", "one_in"} and "slow" not in marks:
            tests.setdefault((item.function, bool(marks & {"gpu", "hopper"})), []).append(item)
    for own in tests.values():
        cases, stride = [each.callspec.params for each in own], own[0].get_closest_marker("one_in")
        for place in left_out(cases, *stride.args) if stride else spare_cases(cases):
            own[place].add_marker(pytest.mark.slow)
