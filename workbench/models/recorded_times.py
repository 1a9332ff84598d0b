"""A layer's time on a card that is not here: its kernel's cost model, corrected by the nearest recorded problems."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from statistics import fmean, quantiles
from typing import NamedTuple

from ..core import Kernel, Machine, Problem, Trial
from ..core.problem import PRODUCTS
from ..formats import parse
from ..functional.quantized_operands import emulation
from ..measure.op_harness import floors_us
from ..selection.catalog import find
from ..selection.choice import current_choice
from ..store.recordings import shipped

LAUNCH_US = 2.0
NEIGHBOURS = 4


def recorded_card(name: object) -> Machine:
    cards = {trial.machine.name: trial.machine for trial in shipped("compare")}
    found = [card for each, card in cards.items() if isinstance(name, str) and name and name.lower() in each.lower()]
    if len(found) != 1:
        raise ValueError(f"card is {name!r}; it must name one of the recorded cards: {', '.join(cards)}")
    return found[0]


@cache
def _kind(problem: Problem) -> tuple[object, ...]:
    forms = parse(problem.x), parse(problem.weight)
    return (
        problem.op == "moe",
        *((form.bits, form.is_integer) for form in forms),
        problem.scaled_along_k and not problem.weight_only,
    )


def _is_aligned(problem: Problem) -> bool:
    """Otherwise cuBLAS takes a kernel that is several times slower, and ours copy or store by halves."""
    return problem.n % 8 == problem.k % 8 == 0


def _modelled_us(problem: Problem, card: Machine, kernel: Kernel) -> float:
    """Of the cost model's own favourite. Its error on a winner that it thought slower would not carry over."""
    if kernel.estimate is None:
        return LAUNCH_US + max(floors_us(problem, card))
    return kernel.estimate(problem, card, next(iter(kernel.space(problem, card))))


class Sample(NamedTuple):
    problem: Problem
    modelled_us: float
    time_us: float  # of an unquantized product, cuBLAS's


@cache
def samples_on(card: Machine) -> tuple[Sample, ...]:
    def sample(trial: Trial) -> Sample:
        problem = replace(trial.problem, device="cuda")
        time_us = trial.time_us if parse(problem.weight).quantized or problem.op == "moe" else trial.peer_us
        return Sample(problem, _modelled_us(problem, card, find(trial.kernel)), time_us or 0)

    return tuple(
        sample(t) for t in shipped("compare") if t.machine == card and t.speedup and t.problem.op in (*PRODUCTS, "moe")
    )


def _correction(problem: Problem, samples: Iterable[Sample]) -> float | None:
    """Measured over modelled time: the mean of the nearest like problems', weighted by nearness."""

    def distance(sample: Sample) -> float:
        other = sample.problem
        sizes = zip((*other.mnk, other.batch), (*problem.mnk, problem.batch), strict=True)
        others = (other.weight != problem.weight) + (other.op != problem.op)
        return sum(abs(math.log2(a / b)) for a, b in sizes) + others / 2

    alike = [each for each in samples if _kind(each.problem) == _kind(problem)]
    alike = [each for each in alike if _is_aligned(each.problem) == _is_aligned(problem)] or alike
    if not (nearest := sorted(alike, key=distance)[:NEIGHBOURS]):
        return None
    weights = [(distance(each) + 1e-6) ** -2 for each in nearest]
    return math.exp(fmean([math.log(each.time_us / each.modelled_us) for each in nearest], weights))


@cache
def margin_on(card: Machine) -> float:
    """The relative error that nine predictions in ten stay within, when each recorded problem is left out in turn."""
    samples, errors = samples_on(card), []
    for left_out in samples:
        if correction := _correction(left_out.problem, (each for each in samples if each is not left_out)):
            errors.append(abs(correction * left_out.modelled_us / left_out.time_us - 1))
    return quantiles(errors, n=10)[-1]


@cache
def predicted_us(problem: Problem, card: Machine) -> float:
    """An unquantized product's is cuBLAS's. Quantizing x counts, as a launch and its memory traffic."""
    is_emulated = parse(problem.weight).quantized and emulation(problem.x, problem.weight, on_cpu=False)
    correction = None if is_emulated else _correction(problem, samples_on(card))
    if correction is None:
        raise ValueError(f"formats has {problem.x} × {problem.weight}, and nothing like it was recorded on {card.name}")
    total = max(LAUNCH_US, correction * _modelled_us(problem, card, current_choice(problem, card).kernel))
    if parse(problem.x).quantized and problem.op in PRODUCTS:
        step = Problem(problem.m, k=problem.k, x=problem.out, out=problem.x, op="quantize", device="cuda")
        total += LAUNCH_US + max(floors_us(step, card))
    return total
