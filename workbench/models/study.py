"""All that is measured for a plan. Any number of plans can then be solved from it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from statistics import median
from typing import Any

import torch
from torch import nn

from ..core import Machine, Problem
from ..core.machine import machine_of
from ..core.problem import check_size
from ..functional.quantized_operands import emulation
from ..workloads.experts import experts_in
from .calibration import batches_of, device_of, evaluating, input_of, input_sharers, watching
from .clock import times_us, with_rows
from .conversion import replacement, swapped
from .decoding.decoder import decoder
from .decoding.pace import CONTEXT, usual_prompts
from .decoding.support import obstacle
from .expert_conversion import expert_sites, format_obstacle
from .fusion import fuse, gating_of
from .outputs import KL
from .plans import Option, Plan, Unit, fastest_within, most_faithful_within
from .quantized_experts import QuantizedExperts, problem_of
from .quantized_linear import QuantizedLinear, weight_of
from .recipes import Formats, formats_of, sites_of
from .recorded_times import margin_on, predicted_us, recorded_card
from .sensitivity import RUINOUS, Sensitivity, measured_kl
from .texts import is_causal

Group = tuple[str, ...]  # layers that share a format
Times = dict[tuple[Group, Formats | None], float]

LARGEST_BATCH = 16  # above this, m stands for a prompt's rows, and no token is timed
MOST_LAPS = 3
RUINED = 1.0  # a loss beyond which layers' effects no longer add up
CONVERTED = (QuantizedLinear, QuantizedExperts)


def _weights(layer: nn.Module) -> list[Any]:
    return [each.weights for each in experts_in(layer).values()] or [layer.weight]


def _asked(plan: Plan) -> dict[str, Formats | None]:
    return {name: formats_of(spec, "plan") for name, spec in plan.recipe.items()}


class Study:
    def __init__(
        self, model: nn.Module, calibration: object, options: Sequence[Formats], m: int, card: str | None = None
    ) -> None:
        self.model, self.m, self._options = model, check_size("m", m), options
        self.name: str = getattr(model, "name_or_path", "") or type(model).__name__
        self.sites = sites = sites_of(model) | (experts := expert_sites(model))
        if name := next((name for name, site in sites.items() if isinstance(site.layer, CONVERTED)), None):
            raise ValueError(f"{name} is already converted; call wb.restore before planning")
        self.card = None if card is None else recorded_card(card)
        self.timing = f"timed on {machine_of(str(device_of(model))).name}"
        if self.card:
            margin = f"9 in 10 within ±{margin_on(self.card):.0%}"
            self.timing = f"predicted from trials recorded on {self.card.name}, {margin}"
        self._obstacles = {name: site.obstacle or site.caution for name, site in sites.items()}
        for name in (name for name in experts if not self._obstacles[name]):
            reasons = (format_obstacle(experts[name].layer, each.weight) for each in options)
            self._obstacles[name] = next(filter(None, reasons), "")
        free = {name: site.layer for name, site in sites.items() if not self._obstacles[name]}
        with self._running():
            self.batches = batches_of(model, calibration)
            self._groups = [tuple(each) for each in input_sharers(model, free, self.batches[0])]
            is_encoder = hasattr(model, "config") and not is_causal(model) and m == 1  # it never sees one token alone
            self._timed = self.batches[0] if is_encoder else with_rows(self.batches[0], m)
            is_own = self._timed is self.batches[0] and (m == 1 or not self.card)
            self._rows = self._rows_met() if is_own else {name: [m] for name in sites}
        grouped = {name for group in self._groups for name in group}
        self._choices: dict[Group, Sequence[Formats | None]] = dict.fromkeys(self._groups, (None, *options))
        self._choices |= {(name,): (None,) for name in sites if name not in grouped}
        self.units: list[Unit] = []
        self.decodes = self.card is None and m <= LARGEST_BATCH and not obstacle(model)
        self._other_us: list[float] = []
        self._loss_name = KL

    def _rows_met(self) -> dict[str, list[int]]:
        """Of each call of each layer."""
        found: dict[nn.Module, list[int]] = {site.layer: [] for site in self.sites.values()}
        with watching(found, lambda layer, call: found[layer].append(input_of(call).shape[:-1].numel())):
            self._timed.run(self.model)
        return {name: [each for each in found[site.layer] if each] for name, site in self.sites.items()}

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.model):
            yield

    def _replacements(self, asked: Mapping[str, Formats | None]) -> dict[str, nn.Module]:
        return {name: replacement(self.sites[name].layer, each) for name, each in asked.items() if each}

    @contextmanager
    def _trying(self, asked: Mapping[str, Formats | None]) -> Iterator[list[Any]]:
        """Gives the layers that now stand at the asked sites."""
        try:
            with self._running(), swapped(self.sites, others := self._replacements(asked)):
                fuse(self.model)
                yield [others.get(name, self.sites[name].layer) for name in asked]
        finally:
            fuse(self.model)

    @contextmanager
    def applied(self, plan: Plan) -> Iterator[None]:
        with self._trying(_asked(plan)):
            yield

    def _kind(self, group: Group) -> tuple[object, ...]:
        """Groups of one kind take the same time."""
        layers = [(name.rpartition(".")[2].strip("0123456789"), self.sites[name].layer) for name in group]
        return *self._rows[group[0]], *(
            (leaf, each.shape, each.dtype, getattr(layer, "bias", None) is None)
            for leaf, layer in layers
            for each in _weights(layer)
        )

    def _time_here(self, times: Times) -> Iterator[bool]:
        """A CPU's pace drifts, so there the formats take turns from block to block, within each pass.

        Each step says whether it was foreseen. One bad moment must not rule a format out, so then there are more laps.
        """
        kinds, seen, places = {group: self._kind(group) for group in self._choices}, Counter[object](), {}
        lap, on_cpu = len(self._options) + 1, device_of(self.model).type == "cpu"
        for group, kind in kinds.items():
            places[group] = seen[kind] * on_cpu
            seen[kind] += 1
        samples: dict[tuple[object, Formats | None], list[float]] = {}
        for turn in range(lap * (MOST_LAPS if on_cpu else 1)):
            if turn and turn % lap == 0 and not self._seems_slower(samples):
                break
            keys = {g: (kinds[g], each[(turn + places[g]) % len(each)]) for g, each in self._choices.items()}
            asked = {name: key for group, key in keys.items() for name in group}
            with self._trying({name: key[1] for name, key in asked.items()}) as layers:
                by_layer = dict(zip(layers, asked.values(), strict=True))
                totals = times_us(self.model, by_layer, self._timed)
            for key, count in Counter(keys.values()).items():
                samples.setdefault(key, []).append(totals[key] / count)
            yield turn < lap
        times |= {(g, each): min(samples[kinds[g], each]) for g, options in self._choices.items() for each in options}

    def _seems_slower(self, samples: dict[tuple[object, Formats | None], list[float]]) -> bool:
        native = [(kind, each) for kind, each in samples if each and not self.is_emulated(each)]
        return any(min(samples[kind, each]) >= min(samples[kind, None]) > 0 for kind, each in native)

    def _time_tokens(self, times: Times) -> Iterator[bool]:
        """The decoder's steps, with each format in all layers at once. They add up, so any mix can be predicted."""
        for formats in (None, *self._options):
            taken = {group: formats if formats in choices else None for group, choices in self._choices.items()}
            groups = {name: group for group in taken for name in group}
            with self._trying({name: taken[group] for name, group in groups.items()}) as layers:
                group_of = dict(zip(layers, groups.values(), strict=True))
                made = decoder(self.model, batch=self.m, length=CONTEXT + 1)
                made.prefill(usual_prompts(self.model, self.m))
                totals: dict[Group | None, float] = dict.fromkeys((None, *taken), 0.0)
                for step, time_us in made.timed_steps():
                    for layer in step.part.layers or (None,):
                        totals[group_of.get(layer)] += time_us / (len(step.part.layers) or 1)
                del made, step
            times |= {(group, each): totals[group] for group, each in taken.items()}
            self._other_us.append(totals[None])
            yield True

    def _time_on(self, card: Machine, group: Group, formats: Formats | None, m: int) -> float:
        """With the model in bf16, as it would be there."""
        x, weight = formats or (None, "bf16")
        if experts_in(layer := self.sites[group[0]].layer):
            if self._obstacles[group[0]] or not (problem := problem_of(layer, m)):
                return 0.0
            return predicted_us(replace(problem, x=x or "bf16", weight=weight, out="bf16", device="cuda"), card)
        shapes = [weight_of(self.sites[name].layer).shape for name in group]
        problems = [Problem(m, n, k, x or "bf16", weight, device="cuda") for n, k in shapes]
        if formats and len(group) == 2 and (gating := gating_of(self.sites[group[0]].places[0][0])):
            problems = [replace(problems[0], op="gated_linear", activation=gating.activation)]
        return sum(predicted_us(problem, card) for problem in problems)

    def is_emulated(self, formats: Formats | None) -> bool:
        return bool(formats and emulation(*formats, self.card is None and device_of(self.model).type == "cpu"))

    def _in_steps(self, steps: Iterator[None]) -> Iterator[None]:
        """Between them, the model and torch's modes are as they were."""
        while True:
            with self._running():
                if next(steps, True):
                    return
            yield

    def measure(self) -> Iterator[tuple[int, int]]:
        """Fills `units`. After each step, it gives the work done and the whole, and the model is as it was."""
        times: Times = {}
        in_token: Times = {}
        whole_pass, done = max(1, len(self._groups)), 0  # a pass takes about as long as a step for each group
        total = whole_pass * (3 * len(self.batches) + (0 if self.card else len(self._options) + 1) * (1 + self.decodes))
        yield done, total
        if self.card:
            times = {
                (group, each): sum(self._time_on(self.card, group, each, m) for m in self._rows[group[0]])
                for group, choices in self._choices.items()
                for each in choices
            }
        else:
            for foreseen in chain(self._time_here(times), self._time_tokens(in_token) if self.decodes else ()):
                yield (done := done + whole_pass * foreseen), total
        layers = [[self.sites[name].layer for name in group] for group in self._groups]
        sensitivity = Sensitivity(self.model, layers, self._options)
        for batch in self.batches if layers else ():
            for step, _ in enumerate(self._in_steps(sensitivity.add(batch))):
                yield (done := done + (1 if step else whole_pass)), total
        losses, self._loss_name = self._calibrated(sensitivity.kl()), sensitivity.loss_name
        yield total, total
        for group, choices in self._choices.items():
            pairs = zip(choices, [0.0, *losses.get(group, ())], strict=True)
            options = tuple(
                Option(each, kl, times[group, each], in_token.get((group, each), 0.0), self.is_emulated(each))
                for each, kl in pairs
            )
            why = "" if group in losses else self._obstacles[group[0]] or "the calibration never runs it"
            weights = sum(each.numel() for name in group for each in _weights(self.sites[name].layer))
            self.units.append(Unit(group, weights, options, why, max(self._rows[group[0]], default=0)))

    def _calibrated(self, predicted: list[list[float]]) -> dict[Group, list[float]]:
        """Scaled by one run, with all layers in the format that loses most, short of ruin."""
        totals = {sum(column): each for column, each in zip(zip(*predicted, strict=True), self._options, strict=False)}
        total = max((each for each in totals if each < RUINED), default=min(totals, default=0.0))
        gain = 1.0
        if 0 < total < RUINOUS:
            with self._running():
                others = self._replacements({name: totals[total] for group in self._groups for name in group})
                measured = measured_kl(self.model, self.sites, others, self.batches)
            gain = measured / total if 0 < measured < RUINOUS else gain
        return {group: [gain * each for each in row] for group, row in zip(self._groups, predicted, strict=True)}

    def _plan(self, chosen: Sequence[Option]) -> Plan:
        return Plan(
            self.units,
            chosen,
            self.name,
            self.m,
            self.timing,
            _other_us=median(self._other_us) if self._other_us else None,
            loss=self._loss_name,
        )

    def within_bits(self, bits: float) -> Plan:
        return self._plan(most_faithful_within(self.units, bits))

    def within_kl(self, max_kl: float) -> Plan:
        return self._plan(fastest_within(self.units, max_kl))

    def untouched(self) -> Plan:
        return replace(self._plan([unit.options[0] for unit in self.units]), measured_kl=0.0)

    def checked(self, plan: Plan) -> Plan:
        """With its KL measured."""
        with self._running():
            others = self._replacements(_asked(plan))
            return replace(plan, measured_kl=measured_kl(self.model, self.sites, others, self.batches) if others else 0)

    def measured_us(self, plan: Plan) -> float:
        """Of all the linear layers, here."""
        with self._trying(_asked(plan)) as layers:
            return min(
                times_us(self.model, dict.fromkeys(layers, 0), self._timed)[0] for _ in range(len(self._options) + 1)
            )
