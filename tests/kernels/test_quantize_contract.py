"""Every quantize kernel equals the reference, bit for bit."""

import random
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

import workbench as wb
from tests.support.cases import LAYOUTS
from tests.support.scaled import fenced
from tests.support.targets import targets_by_case
from workbench.formats import DTYPES, parse, reference
from workbench.ops import quantize
from workbench.selection import choice
from workbench.selection.catalog import applicable

BLOCKS = ("tensor", "row", "column", "g128", "g24", "128x128", "7x200")
ELEMENTS = ("e4m3", "e5m2", "int8")


def same_bits(found, wanted):
    """NaN has many patterns, and any will do as a wide value."""
    if found.element_size() > 1:
        found, wanted = (tensor.cpu().float().nan_to_num(1234.5, torch.inf, -torch.inf) for tensor in (found, wanted))
    return found.shape == wanted.shape and torch.equal(found.cpu().view(torch.uint8), wanted.cpu().view(torch.uint8))


def assert_equals_reference(target, values, name, scale=None):
    def only_this(problem, machine):
        return [target[0]] if problem.op in target[0].ops else applicable(problem, machine)

    with patch.object(choice, "applicable", only_this):
        q = wb.quantize(values, name, scale)
        assert wb.last_choice().kernel == target[0].name
        back = q.dequantize()
    form = parse(name)
    right = reference.quantize(values.cpu(), form, None if scale is None else torch.full(q.scales.shape, scale))
    assert same_bits(q.codes, right.codes)
    assert same_bits(q.scales, right.scales)
    assert same_bits(back, reference.dequantize(right, form, values.dtype))


@dataclass(frozen=True)
class Case:
    problem: wb.Problem
    layout: str = "plain"
    scale: float | None = None

    def __str__(self):
        return f"{self.problem.label}-{self.layout}-{self.scale}".replace(" ", "-").replace("×", "x")


def awkward_cases():
    chance = random.Random(0)
    for shape in quantize.awkward_shapes():
        for block in BLOCKS:
            formats = {"x": chance.choice(["bf16", "fp16", "fp32"]), "out": f"{chance.choice(ELEMENTS)}/{block}"}
            yield Case(
                wb.Problem(**shape, **formats, op="quantize"), chance.choice(LAYOUTS), chance.choice([None, None, 0.01])
            )


def of_bytes(cases):
    """triton_any_format has a file of its own."""
    return [each for each in targets_by_case(cases) if "any_format" not in each.id]


@pytest.mark.parametrize(("target", "case"), of_bytes(awkward_cases()))
def test_awkward_shapes_blocks_and_layouts(target, case):
    problem, generator = case.problem, torch.Generator().manual_seed(0)
    values = torch.randn(problem.batch, problem.m, problem.k, generator=generator).squeeze(0) * 3
    values[..., 1:2, :], values[..., 2:3, 5:6], values[..., 4:5, -1:] = 0, torch.nan, -torch.inf
    layout = "plain" if target[0].name.startswith("cuda") else case.layout  # these refuse the others
    values = fenced(values.to(target[1], DTYPES[problem.x]), layout)
    assert_equals_reference(target, values, problem.out, case.scale)


def exhaustive_cases():
    for wide in ("fp16", "bf16"):
        for element in ELEMENTS:
            for block, scale in (("g128", None), ("row", None), ("row", 1.0), ("tensor", None)):
                yield Case(wb.Problem(m=64, k=2048, x=wide, out=f"{element}/{block}", op="quantize"), scale=scale)


@pytest.mark.parametrize(("target", "case"), [p for p in of_bytes(exhaustive_cases()) if p.values[0][1] == "cuda"])
def test_all_65536_values_in_order_and_shuffled(target, case):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    # Shuffled within windows, so that each meets scales near enough to give it a code other than zero.
    nearby = (torch.arange(2**16) + 1500 * torch.rand(2**16, generator=torch.Generator().manual_seed(0))).argsort()
    values = torch.cat([patterns, patterns[nearby]]).view(DTYPES[case.problem.x]).view(64, 2048).cuda()
    assert_equals_reference(target, values, case.problem.out, case.scale)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["e4m3/row", "e4m3/tensor", "int8/column", "e4m3/g128", "int8/128x128"])
def test_only_the_output_is_allocated_and_many_rows_fit_the_grid(name):
    values = torch.randn(4, 256, 70, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    q = wb.quantize(values, name)
    assert torch.cuda.max_memory_allocated() - before < q.nbytes + values.nbytes / 10
    assert wb.last_choice().ours
    right = reference.quantize(values, parse(name))
    assert same_bits(q.codes, right.codes)
    assert same_bits(q.scales, right.scales)


@pytest.mark.parametrize("name", ["int4/g24/asym", "int3/row", "int2/7x200", "int4/tensor"])
def test_the_plain_path_gives_the_same_a_few_rows_at_a_time(name, device, monkeypatch):
    monkeypatch.setattr(quantize, "QUANTIZED_AT_ONCE", 1500)
    monkeypatch.setattr(choice, "applicable", lambda *args: applicable(*args)[-1:])
    values = torch.randn(37, 3, 100).transpose(0, 1)
    found, right = wb.quantize(values.to(device), name), reference.quantize(values, parse(name))
    assert wb.last_choice().kernel == "pytorch"
    assert same_bits(found.codes, right.codes)
    assert same_bits(found.scales, right.scales)
    assert right.zeros is None or same_bits(found.zeros, right.zeros)
