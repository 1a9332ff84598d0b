"""What every kernel of a token's small ops must get right. A new one joins with no edit here."""

import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import workbench as wb
from tests.support.cases import LAYOUTS
from tests.support.ops import check_op, space_of
from tests.support.targets import targets, targets_by_case
from workbench.ops import cached_attention, rms_norm, route, sample

FLOATS = ("bf16", "fp32", "fp16")


class Case(NamedTuple):
    problem: wb.Problem
    layout: str = "plain"

    def __str__(self):
        return f"{self.problem.label} {self.layout}"


def on_the_card(cases):
    return [each for each in targets_by_case(cases) if each.marks]


def check(target, case, config=None, **options):
    kernel, device = target
    return check_op(replace(case.problem, device=device), kernel, config, repeats=2, **options)


NORMS = [
    Case(wb.Problem(**shape, x=FLOATS[index % 3], op="rms_norm", out=out), LAYOUTS[(index + 2 * draw) % len(LAYOUTS)])
    for index, shape in enumerate(rms_norm.awkward_shapes())
    for draw, out in enumerate(("", "int8/row", "e4m3/g128"))
]


@pytest.mark.parametrize(("target", "case"), targets_by_case(NORMS))
def test_norms(target, case):
    check(target, case, layouts={"x": case.layout, "residual": case.layout})


CACHES = [
    Case(wb.Problem(**shape, x=FLOATS[index % 3], op=op))
    for op in cached_attention.SIGNATURES
    for index, shape in enumerate(cached_attention.awkward_shapes())
]


@pytest.mark.parametrize(("target", "case"), targets_by_case(CACHES))
def test_the_caches_ops_on_awkward_shapes(target, case):
    check(target, case)


def decoding(length=300, size=64, x="bf16", batch=7, **options):
    return Case(wb.Problem(8, length, size, x, op="decode_attention", batch=batch, options={"group": 4} | options))


def at_positions(*positions):
    """Rows from each position on have never been written."""

    def prepare(args):
        args.positions.copy_(torch.tensor(positions))
        for sequence, position in enumerate(positions):
            for cache in (args.keys, args.values, args.key_scales, args.value_scales):
                if cache is not None:
                    cache.view(torch.uint8)[sequence, :, position:] = 0xFF

    return prepare


@pytest.mark.parametrize(
    ("target", "case"), targets_by_case([decoding(), decoding(window=17, sinks=True), decoding(cache="e4m3", window=1)])
)
def test_each_sequence_sees_its_own_tokens_alone(target, case):
    check(target, case, prepare=at_positions(0, 1, 15, 16, 17, 200, 299))


@pytest.mark.parametrize(
    ("target", "case"),
    on_the_card([decoding(5000, 128, batch=2), decoding(5000, 64, "fp16", batch=2, cache="e4m3", normed=True)]),
)
def test_long_caches_in_a_sample_of_the_configurations(target, case):
    for config in space_of(replace(case.problem, device="cuda"), target[0])[::4]:
        check(target, case, config, prepare=at_positions(4999, 2100))


ROUTES = [Case(wb.Problem(**shape, x="fp32", op="route")) for shape in route.awkward_shapes()]


@pytest.mark.parametrize(("target", "case"), targets_by_case(ROUTES))
def test_routing(target, case):
    check(target, case)


@pytest.mark.parametrize("target", targets(ROUTES[0].problem))
def test_of_equal_logits_the_first_is_chosen_first(target):
    logits = torch.tensor([-math.inf, -0.0, -3.0, 0.0, -math.inf])
    found = check(target, ROUTES[2], prepare=lambda args: args.logits.copy_(logits))
    assert found.ids[0].tolist() == [1, 3, 2, 0, 4]


SAMPLES = [
    Case(wb.Problem(**shape, x="fp32", op="sample", options={"rule": rule}))
    for shape in sample.awkward_shapes()
    for rule in sample.RULES
]


@pytest.mark.parametrize(("target", "case"), targets_by_case(SAMPLES))
def test_sampling(target, case):
    check(target, case)


@pytest.mark.parametrize("target", targets(SAMPLES[0].problem))
@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ((0, 0, 1), {1}),
        ((1, 1, 1), {1, 4}),
        ((1, 3, 1), {1, 2, 4}),
        ((1, 0, 0), {1, 4}),
        ((9, 99, 1), {0, 1, 2, 4}),
        ((1e-30, 0, 1), {1, 4}),
    ],
)
def test_ties_are_kept_together_and_minus_infinity_is_never_drawn(target, settings, tokens):
    def prepare(args):
        args.logits.copy_(torch.tensor([-1.0, 0.0, -0.5, -math.inf, -0.0]))
        args.settings.copy_(torch.tensor(settings))

    assert set(check(target, Case(wb.Problem(120, 5, x="fp32", op="sample")), prepare=prepare).out.tolist()) == tokens


@pytest.mark.parametrize(
    ("target", "case"), on_the_card([Case(wb.Problem(3, 128256, x="fp32", op="sample", options={"rule": "both"}))])
)
def test_sampling_in_every_configuration(target, case):
    for config in space_of(replace(case.problem, device="cuda"), target[0]):
        check(target, case, config)


def product(m, n, k, x, weight="", normed=True, chained=True, **traits):
    return Case(wb.Problem(m, n, k, x, weight, options={"normed": normed, "chained": chained}, **traits))


GATED = {"op": "gated_linear", "activation": "silu", "bias": True}
FEW_ROWS = [
    product(1, 91, 4096, "bf16", "int4/g128", bias=True),
    product(3, 300, 1003, "fp16", "int3/g64/asym", chained=False, **GATED),
    product(2, 4500, 576, "bf16", "e4m3/row", out="fp32"),
    product(1, 70001, 200, "bf16", out="fp32"),
    product(4, 136, 2056, "fp16", **GATED),
    product(7, 33, 77, "fp32", residual=True),
    product(13, 300, 1024, "bf16", "int4/g128", normed=False, **GATED),
    product(1, 1, 8, "bf16", normed=False, chained=False),
    product(2, 1000, 1160, "bf16", normed=False, residual=True, bias=True),
]


@pytest.mark.parametrize(
    ("target", "case"), [each for each in targets_by_case(FEW_ROWS) if each.values[0][0].takes_options]
)
def test_products_that_are_normed_or_chained(target, case):
    check(target, case, layouts={"x": "padded"})
