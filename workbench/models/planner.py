"""wb.plan."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import nn

from ..core.progress import progress_bar
from .plans import Plan
from .recipes import Formats, Spec, check_model, formats_of
from .study import Study
from .texts import inputs_in

USUAL_FORMATS = ("int8/row", "int4/g64/asym")
PLANNED_WINDOWS = 4  # of a calibration that is given as text
MARGIN = 0.98  # of max_kl, compounded with each try
CLOSE_ENOUGH, TRIES, MOST_TRIES = 0.85, 3, 8


def options_of(formats: object) -> list[Formats]:
    given = [formats] if isinstance(formats, str) else formats
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"formats is {formats!r}; it must be a list of weight formats, or of pairs with x's first")
    if not (found := list(dict.fromkeys(filter(None, (formats_of(each, "formats") for each in given))))):
        raise ValueError(f"formats is {formats!r}; it must have a quantized format, such as 'int4/g128'")
    return found


def check_budget(bits: object, max_kl: object, options: Sequence[Formats]) -> None:
    if (bits is None) == (max_kl is None):
        raise ValueError(f"bits is {bits!r} and max_kl is {max_kl!r}; give just one, such as bits=5 or max_kl=0.05")
    name, given, least = ("max_kl", max_kl, 0) if bits is None else ("bits", bits, min(each.bits for each in options))
    if not isinstance(given, Real) or isinstance(given, bool) or not least <= float(given) < math.inf:
        raise ValueError(f"{name} is {given!r}; it must be a finite number, {least} or more")


def _proven_within(study: Study, max_kl: float) -> Plan:
    """Layers' effects do not quite add up, so each solution is run, and the budget corrected by what it shows."""
    budget, tried, kept = max_kl, list[Any](), list[Plan]()
    while len(tried) < (TRIES if kept else MOST_TRIES) and (solved := study.within_kl(budget)).recipe not in tried:
        tried.append(solved.recipe)
        checked = study.checked(solved)
        kl = checked.measured_kl or 0.0
        kept += [checked] * (kl <= max_kl)
        if CLOSE_ENOUGH * max_kl <= kl <= max_kl or kl <= 0:
            break
        budget = solved.predicted_kl * MARGIN ** len(tried) * (max_kl / kl if math.isfinite(kl) else 0.5)
    return min(kept, key=lambda each: each.time_us, default=study.untouched())


def plan(
    model: nn.Module,
    calibration: Any,
    *,
    formats: Sequence[Spec] = USUAL_FORMATS,
    m: int = 1,
    bits: float | None = None,
    max_kl: float | None = None,
    card: str | None = None,
    tokenizer: Any = None,
) -> Plan:
    """The fastest choice of formats within `max_kl`, or the most faithful within a mean of `bits`, for `wb.convert`.

    `calibration` is as for `wb.convert`. Times are measured on the model's device, or predicted for a recorded `card`,
    such as "H100": a language model's at `m` rows, and another's at the rows that the calibration gives each layer. The
    model is left as it was. Text is read by `tokenizer`, or else by the one that the model's name finds.
    """
    options = options_of(formats)
    check_budget(bits, max_kl, options)
    model = check_model(model)
    study = Study(model, inputs_in(model, calibration, tokenizer, PLANNED_WINDOWS), options, m, card)
    with progress_bar("Planning", "step", leave=False) as bar:
        for done, bar.total in study.measure():
            bar.update(done - bar.n)
    return _proven_within(study, max_kl or 0.0) if bits is None else study.checked(study.within_bits(bits))
