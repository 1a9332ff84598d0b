"""The generated product, compiled and run, for every instruction set that this CPU has."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support.weight_only import VECTOR_BITS, WeightOnlyCase, drawn, ragged
from workbench.backends.cpp import compiler
from workbench.core import Machine
from workbench.core.machine import cache_sizes
from workbench.kernels.cpu import cache_model, isa, knobs
from workbench.kernels.cpu.generator import generate
from workbench.kernels.cpu.product import cpu_generated

WEIGHTS = {
    "fp32": ["int4/g128/asym", "int3/g64", "int2/g32/asym", "int8/g128/asym"],
    "bf16": ["int4/row", "int3/g96/asym", "int8/tensor", "int2/24x256"],
    "fp16": ["nf4/g64", "nvfp4", "mxfp4", "int3/g48/scale:e8m0", "codebook:-0.3:1/g16"],
    "int8/g128": ["int4/g128/asym", "int3/g32/asym", "int2/g256", "int8/g64"],
    "int8/row": ["int4/g32", "int3/row", "int2/row/asym", "int8/row/asym"],
}


def designs():
    """Each pair of formats on each instruction set, by turns decoded in registers and beforehand."""
    tiles = [(1, 1, 0), (4, 2, 1), (3, 2, 0), (6, 1, 1), (2, 1, 0)]
    pairs = [(x, weight) for x, weights in WEIGHTS.items() for weight in weights]
    for (turn, bits), (place, pair) in product(enumerate(VECTOR_BITS), enumerate(pairs)):
        rows, vectors, predecode = tiles[(place + 2 * turn) % len(tiles)]
        config = {"vector_bits": bits, "tile_m": rows, "tile_n": vectors * bits // 32, "predecode": predecode}
        yield pytest.param(*pair, config, id="-".join(map(str, (*pair, *config.values()))))


@pytest.mark.parametrize(("x", "weight", "config"), list(designs()))
@pytest.mark.one_in(3)
def test_ragged_shapes_layouts_epilogues_and_act_order(x, weight, config):
    for case in list(ragged(x, weight, config))[1:]:
        case.check()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 33), (70, 5, 200), (300, 40, 64)])
@pytest.mark.parametrize("x", ["fp16", "int8/row"])
@pytest.mark.sampled
def test_short_rows_with_the_default_configuration(shape, x):
    WeightOnlyCase(*shape, x, "int4/g64/asym", seed=sum(shape)).check()


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("size", [1.0, 1e-30, 1e37])
def test_float_sums_stay_under_1e_5_for_long_rows_of_one_sign(m, size):
    """Σ x · code - zero · Σ x would cancel here."""
    torch.manual_seed(0)
    x, weight = (torch.rand(m, 16384) + 10) * size, wb.quantize(torch.randn(64, 16384) / 1e4, "int4/g128/asym")
    right = x.double() @ weight.dequantize(torch.float64).T
    for kernel in (None, "cpu_generated"):
        assert (wb.linear(x, weight, kernel=kernel) - right).norm() / right.norm() < 1e-5
        assert wb.last_choice().ours


@pytest.mark.parametrize("vector_bits", VECTOR_BITS)
@pytest.mark.parametrize(("name", "m"), [("int8/row", 1), ("int8/row/asym", 5), ("int4/row/asym", 1), ("int2/row", 2)])
@pytest.mark.sampled
def test_integer_sums_are_exact_at_the_ends_of_both_ranges(vector_bits, name, m):
    """Without VNNI, x86 adds pairs of products in 16 bits, and saturates."""
    bits, asym = int(name[3]), name.endswith("asym")
    low = 0 if asym else -(2 ** (bits - 1))
    codes = torch.tensor([low, low + 2**bits - 1]).repeat(9)[:, None].repeat(1, 512)
    zeros = torch.tensor([0, 0, 2**bits - 1]).repeat(6) if asym else None
    weight, config = wb.QTensor.from_codes(codes, 1.0, name, zeros), {"vector_bits": vector_bits}
    for extreme in (-128, 127):
        x = torch.full((m, 512), extreme)
        out = wb.linear(wb.QTensor.from_codes(x, 1.0, "int8/row"), weight, kernel="cpu_generated", config=config)
        assert torch.equal(out.long(), x @ (codes - (zeros[:, None] if asym else 0)).T)


def test_a_row_too_long_for_int32_does_not_wrap():
    q = wb.QTensor.from_codes(torch.full((1, 140_000), -128), 1.0, "int8/row")
    assert wb.linear(q, q).item() == 140_000 * 128 * 128


def test_gated_and_batched_products():
    torch.manual_seed(0)
    x = torch.randn(2, 3, 1056)
    (gate, gate_values), (up, up_values) = (drawn((50, 1056), "int4/g128/asym") for _ in range(2))
    right = torch.nn.functional.silu(x.double() @ gate_values.T) * (x.double() @ up_values.T)
    assert (wb.gated_linear(x, gate, up) - right).norm() < 1e-5 * right.norm()
    assert wb.last_choice().kernel == "cpu_generated"
    experts, values = drawn((2, 50, 1056), "int4/g128/asym")
    right = x.double() @ values.mT
    assert (wb.linear(x, experts) - right).norm() < 1e-5 * right.norm()


def test_no_result_depends_on_the_number_of_threads():
    x, weight = torch.randn(3, 1024), drawn((300, 1024), "int4/g128/asym")[0]
    alone, together = (wb.linear(x, weight, kernel="cpu_generated", config={"threads": count}) for count in (1, 0))
    assert torch.equal(alone, together)


@pytest.mark.slow
def test_under_address_sanitizer():
    command = compiler._command()
    runtime = [
        subprocess.check_output([*command, f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    if not all(map(os.path.isabs, runtime)):
        pytest.skip("the compiler has no AddressSanitizer")
    # For use after return, GCC moves the stack to memory that is not aligned for 512-bit vectors, and then faults.
    options = "detect_leaks=0:protect_shadow_gap=0:detect_stack_use_after_return=0"
    environment = os.environ | {"LD_PRELOAD": " ".join(runtime), "ASAN_OPTIONS": options}

    def run(*arguments):
        command = [sys.executable, "-m", "tests.support.sanitized", *arguments]
        return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    done = run()
    assert done.stdout == "clean\n", done.stderr[-3000:]
    assert "heap-buffer-overflow" in run("overrun").stderr


def made_up_cpu(**facts):
    usual = {"sms": 8, "l1_bytes": 32 << 10, "l2_bytes": 1 << 20, "extensions": " ".join(isa.VNNI.needs) + " avx2"}
    return Machine("made up", 0, **usual | facts)


@pytest.mark.skipif(len(VECTOR_BITS) == 1, reason="needs a compiler for x86")
@pytest.mark.parametrize(("described", "instruction"), [(isa.VNNI, "vpdpbusd"), (isa.AVX512, "vpmaddubsw")])
def test_avx_512_compiles_with_and_without_vnni_on_any_x86(described, instruction):
    problem = wb.Problem(8, 64, 1024, "int8/row", "int4/g128", device="cpu")
    machine = made_up_cpu(extensions=" ".join(described.needs))
    chosen, values = knobs.checked(next(iter(cpu_generated.space(problem, machine))), machine)
    source = generate(chosen, knobs.design(problem, chosen, values))
    options = *compiler.OPTIONS, *chosen.flags, "-S", "-x", "c++", "-", "-o", "-"
    assert instruction in compiler._run(compiler._command(), *options, text=source)


@pytest.mark.parametrize(("extensions", "bits"), [("avx2 fma avx512f", 256), ("avx", 128), ("", 128)])
def test_the_instruction_set_follows_the_processor(extensions, bits):
    assert isa.widest(made_up_cpu(extensions=extensions)).vector_bits == bits


def test_the_blocks_follow_the_cache_sizes(tmp_path):
    for index, facts in enumerate([("1", "Data", "128K"), ("1", "Instruction", "192K"), ("2", "Unified", "4096K")]):
        (tmp_path / f"index{index}").mkdir()
        for name, fact in zip(("level", "type", "size"), facts, strict=True):
            (tmp_path / f"index{index}" / name).write_text(fact + "\n")
    assert cache_sizes(tmp_path) == {1: 128 << 10, 2: 4 << 20}
    problem = wb.Problem(512, 4096, 4096, "fp32", "int4/g128", device="cpu")
    small, large = made_up_cpu(l2_bytes=128 << 10), made_up_cpu(l1_bytes=256 << 10, l2_bytes=4 << 20)
    small, large = (next(iter(cache_model.space(problem, machine))) for machine in (small, large))
    assert small.block_k < large.block_k
    assert small.block_m < large.block_m


@given(st.tuples(*[st.integers(1, 20000)] * 3), st.sampled_from(list(WEIGHTS)), st.sampled_from(["", "avx2 fma"]))
def test_every_configuration_of_the_space_is_accepted(shape, x, extensions):
    problem, machine = wb.Problem(*shape, x, WEIGHTS[x][0], device="cpu"), made_up_cpu(extensions=extensions)
    assert all(cache_model.estimate(problem, machine, config) > 0 for config in cache_model.space(problem, machine))


def test_the_source_is_what_a_configuration_compiles():
    problem = wb.Problem(8, 64, 1024, "fp32", "int3/g64", device="cpu")
    assert "tile_7(" in wb.source(problem, "cpu_generated", {"tile_m": 7})
    assert "BITS = 3" in wb.source(problem)
    with pytest.raises(ValueError, match="cpu_generated has only source"):
        wb.source(problem, "cpu_generated", stage="sass")
    with pytest.raises(ValueError, match="tile_n is 5"):
        wb.source(problem, "cpu_generated", {"tile_n": 5})
