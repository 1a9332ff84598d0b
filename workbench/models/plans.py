"""A Plan, and the exact choice of one from what each option costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .outputs import KL
from .quiet import without_lines
from .recipes import Formats, Spec

if TYPE_CHECKING:
    import pandas as pd

ORIGINAL = "original"


class Option(NamedTuple):
    formats: Formats | None
    kl: float
    time_us: float
    token_us: float = 0.0  # its share of the decoder's token
    emulated: bool = False

    @property
    def label(self) -> str:
        return self.formats.label + " (emulated)" * self.emulated if self.formats else ORIGINAL


class Unit(NamedTuple):
    """Layers that must share a format."""

    layers: tuple[str, ...]
    weights: int
    options: tuple[Option, ...]  # the first leaves them alone
    obstacle: str = ""  # why there is no other
    m: int = 0  # the rows that it was timed at; 0 if it never ran

    @property
    def name(self) -> str:
        return "+".join([self.layers[0], *(each.rpartition(".")[2] for each in self.layers[1:])])


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """A format for each layer, for `wb.convert`. Times are of all the linear layers, in one pass."""

    _units: Sequence[Unit]
    _chosen: Sequence[Option]
    model: str  # the name or folder that it was loaded by, or else its class
    m: int
    timing: str  # where the times come from
    measured_kl: float | None = field(default=None)  # on the calibration, if the plan was run on it
    _other_us: float | None = None  # of the decoder's token, outside the linear layers
    loss: str = KL  # what its figures of KL are, for a model that gives no logits

    @property
    def _rows(self) -> str:
        least, *more = sorted({unit.m for unit in self._units if unit.m} or {self.m})
        return f"M = {least}" + (f" to {more[-1]}" if more else "")

    @property
    def recipe(self) -> dict[str, Spec]:
        """Plain enough for JSON."""
        pairs = zip(self._units, self._chosen, strict=True)
        return {name: option.formats and option.formats.spec for unit, option in pairs for name in unit.layers}

    @property
    def predicted_kl(self) -> float:
        return sum(option.kl for option in self._chosen)

    @property
    def time_us(self) -> float:
        return sum(option.time_us for option in self._chosen)

    @property
    def original_time_us(self) -> float:
        return sum(unit.options[0].time_us for unit in self._units)

    @property
    def token_us(self) -> float | None:
        """Predicted, of one whole step of `wb.decoder` at a batch of `m`. None where that was not timed."""
        return None if self._other_us is None else self._other_us + sum(option.token_us for option in self._chosen)

    @property
    def original_token_us(self) -> float | None:
        return replace(self, _chosen=[unit.options[0] for unit in self._units]).token_us

    @property
    def bits(self) -> float:
        """Mean code bits over the converted layers; NaN if there are none."""
        pairs = [(u.weights, o.formats.bits) for u, o in zip(self._units, self._chosen, strict=True) if o.formats]
        return sum(count * bits for count, bits in pairs) / sum(count for count, _ in pairs) if pairs else math.nan

    def frame(self) -> "pd.DataFrame":
        """A row for each option of each set of layers that share a format."""
        import pandas as pd

        rows = [
            (unit.name, unit.weights, option.label, option.kl, option.time_us, option is chosen, unit.obstacle, unit.m)
            for unit, chosen in zip(self._units, self._chosen, strict=True)
            for option in unit.options
        ]
        return pd.DataFrame(rows, columns=["layers", "weights", "format", "kl", "time_us", "chosen", "skipped", "m"])

    def __repr__(self) -> str:
        measured = "" if self.measured_kl is None else f", measured {self.measured_kl:.4f}"
        token = (
            f"; a whole token {self.token_us:,.0f} µs against {self.original_token_us:,.0f}" if self.token_us else ""
        )
        return (
            f"Plan({self.model}: {self.bits:.2f} bits; {self.loss} predicted {self.predicted_kl:.4f}{measured}; "
            f"linear layers {self.time_us:,.1f} µs against {self.original_time_us:,.1f} at {self._rows}, "
            f"{self.timing}{token})"
        )

    def _repr_html_(self) -> str:
        import html

        chosen = self.frame().query("chosen")
        totals = chosen.groupby("format").agg(
            sets=("kl", "size"), **{c: (c, "sum") for c in ("weights", "kl", "time_us")}
        )
        return f"<p>{html.escape(repr(self)[5:-1])}</p>{totals.round({'kl': 4, 'time_us': 0}).to_html()}"


class _Offer(NamedTuple):
    option: Option
    loss: float  # to be minimized
    cost: float  # to be kept within the budget


def _solve(offers: Sequence[Sequence[_Offer]], budget: float) -> list[Option] | None:
    """One of each unit's offers: a multiple-choice knapsack."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import csr_array

    flat = [offer for each in offers for offer in each]
    losses, costs = np.array([offer.loss for offer in flat]), np.array([offer.cost for offer in flat])
    owners = np.repeat(np.arange(len(offers)), [len(each) for each in offers])
    # The solver's tolerances are absolute.
    loss_unit, cost_unit = (1e-6 * (size or 1.0) for size in (abs(losses).max(), abs(budget) or abs(costs).max()))
    with without_lines(b"HighsMipSolverData::"):
        solution = milp(
            losses / loss_unit,
            constraints=[
                LinearConstraint(csr_array((np.ones(len(flat)), (owners, np.arange(len(flat))))), 1, 1),
                LinearConstraint(costs / cost_unit, ub=budget / cost_unit),
            ],
            integrality=np.ones(len(flat)),
            bounds=Bounds(0, 1),
            options={"mip_rel_gap": 0, "presolve": False},
        )
    return None if solution.x is None else [flat[place].option for place in np.flatnonzero(solution.x > 0.5)]


def _worthwhile(unit: Unit) -> list[Option]:
    return [each for each in unit.options[1:] if each.time_us < unit.options[0].time_us and not each.emulated]


def fastest_within(units: Sequence[Unit], max_kl: float) -> list[Option]:
    offers = [
        [_Offer(each, each.time_us, each.kl) for each in (unit.options[0], *_worthwhile(unit)) if each.kl <= max_kl]
        for unit in units
    ]
    chosen = _solve(offers, max_kl)
    assert chosen is not None  # the originals cost nothing
    # Layers of one shape take the same time, so many plans tie. Those of least loss get the faster format.
    return _exchanged(units, chosen)


def _exchanged(units: Sequence[Unit], chosen: list[Option]) -> list[Option]:
    from scipy.optimize import linear_sum_assignment

    alike: dict[tuple[float, ...], list[int]] = {}
    for place, unit in enumerate(units):
        alike.setdefault(tuple(option.time_us for option in unit.options), []).append(place)
    for places in alike.values():
        picks = [units[place].options.index(chosen[place]) for place in places]
        losses = [[units[place].options[pick].kl for pick in picks] for place in places]
        for row, column in zip(*linear_sum_assignment(losses), strict=True):
            chosen[places[row]] = units[places[row]].options[picks[column]]
    return chosen


def _bit_offers(unit: Unit, bits: float) -> list[_Offer]:
    """The original stands in for a format that is slower than it, and is charged that format's bits, or the mean."""
    faster = _worthwhile(unit)
    offers = [_Offer(each, each.kl, unit.weights * (each.formats.bits - bits)) for each in faster if each.formats]
    slower = [each.formats.bits for each in unit.options if each.formats and each not in faster]
    if not faster:
        return [_Offer(unit.options[0], 0.0, 0.0)]
    return offers + [_Offer(unit.options[0], 0.0, unit.weights * (each - bits)) for each in slower if each > bits]


def most_faithful_within(units: Sequence[Unit], bits: float) -> list[Option]:
    chosen = _solve([_bit_offers(unit, bits) for unit in units], 0.0)
    if chosen is None:
        narrowest = [(u.weights, min(o.formats.bits for o in w if o.formats)) for u in units if (w := _worthwhile(u))]
        least = sum(count * each for count, each in narrowest) / sum(count for count, _ in narrowest)
        raise ValueError(
            f"bits is {bits}; of formats that are faster than the originals, the least mean is {least:.2f}"
        )
    return chosen
