"""What chips without wgmma get, and how a newer card stands in for one. Needs no GPU."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.trials import H100
from workbench.backends import binary, compiler
from workbench.backends.triton import private
from workbench.core import Candidate
from workbench.core.machine import chip_machine
from workbench.kernels.common.triton_parts import to_fp8
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import applicable
from workbench.selection.choice import choose, current_choice

from .test_compile import compile_all
from .test_spaces import KINDS, sizes

CHIPS = ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")


@triton.jit
def before_the_cast(values, out):
    places = 256 * tl.program_id(0) + tl.arange(0, 256)
    tl.store(out + places, to_fp8(tl.load(values + places), tl.float32))


def layer(m, *formats):
    return wb.Problem(m, 768, 2048, *formats, op="moe", batch=128, activation="silu", options={"chosen": 8})


@pytest.mark.parametrize(
    ("chip", "problem", "kernel", "instruction"),
    [
        ("sm_80", wb.Problem(1, 4096, 4096, "bf16", "e4m3/row"), "cuda_decode", "HMMA"),
        ("sm_86", wb.Problem(4096, 4096, 4096, "bf16", "int4/g128"), "cuda_ampere_mixed", "HMMA"),
        ("sm_80", wb.Problem(4096, 14336, 4096, "bf16", "int8/row", op="gated_linear"), "cuda_ampere_mixed", "HMMA"),
        ("sm_89", wb.Problem(64, 4096, 4096, "e4m3/row", "int4/g128"), "cuda_ampere_mixed", "QMMA"),
        ("sm_120", layer(1024, "int8/row"), "cuda_ampere_moe", "IMMA"),
    ],
    ids=str,
)
def test_the_default_copies_asynchronously_and_does_not_spill(chip, problem, kernel, instruction):
    machine = chip_machine(chip)
    assert current_choice(problem, machine).kernel.name == kernel
    products = [each for each in compile_all(problem, None, machine) if each.name.endswith("gemm")]
    assert products
    for made in products:
        assert {"LDGSTS", instruction} <= set(binary.dump(made.code, "-sass").replace(".", " ").split())
        assert made.spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "problem"),
    [
        ("sm_80", wb.Problem(1000, 1001, 1003)),
        ("sm_80", wb.Problem(4096, 4096, x="fp32", op="gram")),
        ("sm_86", wb.Problem(4096, 14336, 4096, "int8/row", op="gated_linear", activation="silu")),
        ("sm_120", wb.Problem(4096, 4096, x="fp64", op="gram")),
    ],
    ids=str,
)
def test_a_crowded_triton_default_does_not_spill(chip, problem):
    assert wb.resources(problem, chip=chip).spill_bytes == 0


@settings(max_examples=40)
@given(sizes, sizes, sizes, st.sampled_from(KINDS), st.sampled_from(CHIPS))
def test_every_kernel_accepts_its_own_default(m, n, k, kind, chip):
    problem, machine = wb.Problem(m, n, k, **kind), chip_machine(chip)
    for kernel in applicable(problem, machine):
        launches = launches_of(problem, Candidate(kernel, next(iter(kernel.space(problem, machine)))), machine)
        assert max(each.shared_bytes for each in launches) <= machine.shared_bytes_per_block()


def test_fp8_codes_survive_the_truncation_to_fp16_that_triton_adds_on_sm_89():
    halves = torch.arange(0x7B00, dtype=torch.int16).view(torch.float16).float()  # every tie is among them
    values = torch.cat([halves, halves.nextafter(halves + 1), halves.nextafter(0 * halves)])
    odd = torch.empty_like(values)
    with private.interpreting():
        before_the_cast[(len(values) // 256,)](values, odd)
    nearest = odd.half()
    truncated = (nearest.view(torch.int16) - (nearest.float() > odd).short()).view(torch.float16)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        assert torch.equal(truncated.to(dtype).view(torch.uint8), values.to(dtype).view(torch.uint8))


def test_a_card_held_to_an_older_chip_has_its_own_rates_and_that_chip_s_room():
    held = H100.as_chip("sm_86")
    assert (held.name, held.arch, held.shared_bytes_per_block()) == (f"{H100.name} as sm_86", 86, 99 * 1024)
    assert held.peak_tflops("bf16") == H100.peak_tflops("bf16")
    assert H100.as_chip("") == H100.as_chip("sm_90") == H100
    trial = wb.Trial.from_record(next(iter(wb.recorded())).to_record() | {"machine": vars(held)})
    assert wb.Trial.from_record(trial.to_record()).machine == held
    sources = [choose(trial.problem, machine, lambda _: None)[0].source for machine in (H100, held)]
    assert sources == [f"recorded on {H100.name}", "default"]


@pytest.mark.parametrize("chip", ["sm_120", "86", "ampere"])
def test_a_chip_that_the_card_cannot_stand_in_for_is_named(chip):
    with pytest.raises(ValueError, match=f"WORKBENCH_CHIP is '{chip}'; .* sm_75, sm_80, sm_86, sm_87, sm_89, sm_90"):
        H100.as_chip(chip)


@pytest.mark.parametrize("kernel", ["cuda_ampere", "triton_portable"])
def test_it_then_runs_that_chip_s_instructions_from_a_binary_of_its_own(kernel):
    problem, held = wb.Problem(16, 256, 256, "e4m3/row"), H100.as_chip("sm_89")
    launch = launches_of(problem, current_choice(problem, held, kernel), held)[0]
    sass = binary.dump(compiler.compiled(launch, held).code, "-sass")
    assert "code for sm_90" in sass
    assert "HMMA" in sass
    assert "GMMA" not in sass
    assert compiler.cache_key(launch, held) != compiler.cache_key(launch, chip_machine("sm_89"))
