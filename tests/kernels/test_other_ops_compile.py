"""The kernels of attention and wb.gram take their own defaults, and compile for their chips. Needs no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.backends import binary
from workbench.core import Candidate
from workbench.core.machine import chip_machine
from workbench.ops import gram
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import applicable, catalog, timed_peers

from .test_compile import HOPPER, compile_all

PASSES = "attention", "attention_backward"
sizes = st.one_of(st.integers(1, 300), st.integers(1, 2000).map(lambda size: 8 * size))


def takes_its_defaults(problem):
    for kernel in applicable(problem, HOPPER):
        assert launches_of(problem, Candidate(kernel, next(iter(kernel.space(problem, HOPPER)))), HOPPER)


@given(sizes, sizes, st.integers(1, 128), st.sampled_from(PASSES), st.booleans(), st.sampled_from([1, 3]))
def test_attention_kernels_accept_their_defaults(m, n, size, op, causal, group):
    takes_its_defaults(wb.Problem(m, n, size, op=op, batch=6, options={"causal": causal, "group": group}))


@given(sizes, sizes, st.sampled_from(gram.SIGNATURES["gram"].formats), st.sampled_from(gram.TRIANGLES))
def test_gram_kernels_accept_their_defaults(m, n, element, triangular):
    takes_its_defaults(wb.Problem(n if triangular else m, n, x=element, op="gram", options={"triangular": triangular}))


@pytest.mark.parametrize(("keys", "peers"), [(1, {"torch_flash"}), (2, {"torch_flash", "cudnn"})])
def test_cudnn_is_not_asked_to_attend_to_a_single_key(keys, peers):
    assert {each.name for each in timed_peers(wb.Problem(1, keys, 128, op="attention"), HOPPER)} == peers


@pytest.mark.parametrize("chip", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("op", [*PASSES, "gram"])
def test_the_default_fits_each_chip(op, chip):
    problem = wb.Problem(2048, 2048, 128 * (op != "gram"), op=op)
    assert compile_all(problem, catalog()[f"triton_{op}"], chip_machine(chip))


@pytest.mark.parametrize("element", ["fp32", "fp64"])
def test_wide_triangles_compile(element):
    problem = wb.Problem(999, 999, x=element, op="gram", options={"triangular": "upper"})
    assert compile_all(problem, catalog()["triton_gram"], HOPPER)


@pytest.mark.parametrize(("side", "n"), [(256, 4096), (256, 1001), (192, 4096), (128, 4096)])
def test_the_cuda_triangle_does_not_spill(side, n):
    assert wb.resources(wb.Problem(2048, n, op="gram"), "cuda_gram", {"block_n": side}).spill_bytes == 0


@pytest.mark.parametrize("op", PASSES)
def test_the_hopper_kernels_use_tma_and_wgmma_and_have_the_registers_that_they_hand_over(op):
    made = compile_all(wb.Problem(2048, 2048, 128, op=op), catalog()[f"gluon_{op}"], HOPPER)[-1]
    sass = binary.dump(made.code, "-sass")
    assert all(instruction in sass for instruction in ("HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG"))
    assert made.registers * made.threads >= 128 * (2 * 240 + 24)


TOKEN = [
    wb.Problem(32, 4096, 128, op="decode_attention", options={"group": 4, "normed": True}),
    wb.Problem(32, 100, 128, op="fill_cache", options={"group": 4}),
    wb.Problem(2, 128256, x="fp32", op="sample"),
    wb.Problem(2, k=4096, op="rms_norm", out="int8/row", residual=True),
]


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("problem", TOKEN, ids=lambda problem: problem.op)
def test_a_tokens_small_kernels_fit_each_chip_with_no_spill(problem, chip):
    machine = chip_machine(chip)
    made = compile_all(problem, applicable(problem, machine)[0], machine)
    assert made
    assert not any(each.spill_bytes for each in made)
