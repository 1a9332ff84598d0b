"""The kernels of attention, wb.gram and experts take their own defaults, and compile for their chips. Needs no GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.backends import binary
from workbench.backends.torch_private import tree_leaves
from workbench.core import Candidate
from workbench.core.machine import chip_machine
from workbench.ops import gram, moe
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
@pytest.mark.sampled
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


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("attention", "gluon_attention"),
        ("attention_backward", "gluon_attention_backward"),
        ("attention_backward", "gluon_attention_fused_backward"),
    ],
)
def test_the_hopper_kernels_use_tma_and_wgmma_and_have_the_registers_that_they_hand_over(op, kernel):
    binaries = compile_all(wb.Problem(2048, 2048, 128, op=op), catalog()[kernel], HOPPER)
    *_, made = (each for each in binaries if "hopper" in each.name)
    sass = binary.dump(made.code, "-sass")
    assert all(instruction in sass for instruction in ("HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG"))
    assert ("UTMAREDG" in sass) == ("fused" in kernel)
    assert made.registers * made.threads >= 128 * (2 * 240 + 24)


TOKEN = [
    wb.Problem(32, 4096, 128, op="decode_attention", options={"group": 4, "normed": True}),
    wb.Problem(32, 100, 128, op="fill_cache", options={"group": 4}),
    wb.Problem(2, 128, x="fp32", op="route", options={"chosen": 8}),
    wb.Problem(2, 128256, x="fp32", op="sample"),
    wb.Problem(2, k=4096, op="rms_norm", out="int8/row", residual=True),
]


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("problem", TOKEN, ids=lambda problem: problem.op)
@pytest.mark.sampled
def test_a_tokens_small_kernels_fit_each_chip_with_no_spill(problem, chip):
    machine = chip_machine(chip)
    made = compile_all(problem, applicable(problem, machine)[0], machine)
    assert made
    assert not any(each.spill_bytes for each in made)


def experts(tokens, x="bf16", weight=""):
    return wb.Problem(tokens, 768, 2048, x, weight, op="moe", batch=128, activation="silu", options={"chosen": 8})


@pytest.mark.parametrize(
    ("chip", "problem"),
    [
        ("sm_80", experts(4096)),
        ("sm_86", experts(100, weight="int4/g128")),
        ("sm_89", experts(4096, "e4m3/g128", "e4m3/128x128")),
        ("sm_120", experts(1, "int8/row")),
    ],
    ids=lambda value: getattr(value, "label", value),
)
def test_experts_fit_other_chips(chip, problem):
    assert compile_all(problem, catalog()["triton_moe"], chip_machine(chip))


@pytest.mark.parametrize(
    "problem",
    [experts(1), experts(300, "e4m3/g128", "e4m3/128x128"), experts(4096, weight="int4/g128")],
    ids=lambda each: each.label,
)
@pytest.mark.one_in(3)
def test_hopper_s_experts_keep_several_products_in_flight(problem):
    """With too few registers, ptxas waits after each wgmma."""
    products = [
        each for each in compile_all(problem, applicable(problem, HOPPER)[0], HOPPER) if each.name.endswith("gemm")
    ]
    assert len(products) == 2
    for sass in (binary.dump(each.code, "-sass") for each in products):
        assert sass.count("GMMA") >= 1.5 * sass.count("WARPGROUP.DEPBAR")


@given(
    sizes,
    sizes,
    sizes,
    st.integers(2, 300),
    st.sampled_from([("bf16", ""), ("fp16", "int3/g64"), ("e4m3/row", ""), ("int8/g128", "")]),
)
def test_the_experts_kernels_accept_their_defaults(m, n, k, count, formats):
    takes_its_defaults(wb.Problem(m, 4 * n, 4 * k, *formats, op="moe", batch=count, options={"chosen": 2}))
    takes_its_defaults(wb.Problem(m, n, 4 * k, *formats, op="grouped_linear", batch=count))


@pytest.mark.parametrize(
    "problem",
    [experts(1, weight="int4/g128"), experts(16), experts(4096, "e4m3/g128", "e4m3/128x128")],
    ids=lambda each: each.label,
)
def test_scratch_stays_within_twice_the_inner_values_and_the_slots_results(problem):
    args = moe.inputs(problem, HOPPER, "meta")
    given = {each.untyped_storage() for each in args if isinstance(each, torch.Tensor)}
    for kernel in (each for each in applicable(problem, HOPPER) if not each.peer):
        leaves = tree_leaves(
            [each.args for each in kernel.launches(problem, args, next(iter(kernel.space(problem, HOPPER))))]
        )
        used = {each.untyped_storage() for each in leaves if isinstance(each, torch.Tensor)} - given
        values_per_slot = sum(each.nbytes() for each in used) / (2 * moe.slots(problem))
        assert problem.n <= values_per_slot <= 2 * (problem.n + problem.k)
