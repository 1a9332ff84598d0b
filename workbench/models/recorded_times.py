"""A layer's time on a card that is not here: the nearest recorded problem's, scaled by the kernels' cost models."""

import math
from dataclasses import replace
from functools import cache

from ..core import Machine, Problem, Trial
from ..core.problem import PRODUCTS
from ..formats import parse
from ..formats.names import WHOLE_FORMATS
from ..measure.bench import floors_us
from ..measure.recordings import shipped
from ..tuning.session import current_choice

LAUNCH_US = 2.0


def recorded_card(name: object) -> Machine:
    cards = {trial.machine.name: trial.machine for trial in shipped("compare")}
    found = [card for each, card in cards.items() if isinstance(name, str) and name and name.lower() in each.lower()]
    if len(found) != 1:
        raise ValueError(f"card is {name!r}; it must name one of the recorded cards: {', '.join(cards)}")
    return found[0]


def _kind(problem: Problem) -> tuple[object, ...]:
    forms = parse(problem.x), parse(problem.weight)
    return *((form.bits, form.is_integer) for form in forms), problem.scaled_along_k and not problem.weight_only


def _modelled_us(problem: Problem, card: Machine) -> float:
    kernel, config = current_choice(problem, card)
    return kernel.estimate(problem, card, config) if kernel.estimate else LAUNCH_US + max(floors_us(problem, card))


def _nearest(problem: Problem, card: Machine) -> Trial:
    def distance(trial: Trial) -> float:
        sizes = zip(trial.problem.mnk, problem.mnk, strict=True)
        return sum(abs(math.log2(a / b)) for a, b in sizes) + (trial.problem.weight != problem.weight) / 2

    products = (t for t in shipped("compare") if t.machine == card and t.speedup and t.problem.op in PRODUCTS)
    alike = [t for t in products if _kind(t.problem) == _kind(problem)]
    if not alike or problem.weight in WHOLE_FORMATS:
        raise ValueError(f"formats has {problem.x} × {problem.weight}, and nothing like it was recorded on {card.name}")
    return min(alike, key=distance)


@cache
def predicted_us(problem: Problem, card: Machine) -> float:
    """An unquantized problem's is cuBLAS's. Quantizing x counts, as a launch and its memory traffic."""
    nearest, quantized = _nearest(problem, card), parse(problem.weight).quantized
    recorded_us = (nearest.time_us if quantized else nearest.peer_us) or math.nan
    total = recorded_us * _modelled_us(problem, card) / _modelled_us(replace(nearest.problem, device="cuda"), card)
    total = max(total, LAUNCH_US)  # the models were fitted on larger shapes
    if parse(problem.x).quantized:
        step = Problem(problem.m, k=problem.k, x=problem.out, out=problem.x, op="quantize", device="cuda")
        total += LAUNCH_US + max(floors_us(step, card))
    return total
