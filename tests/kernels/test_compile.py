"""Every GPU kernel compiles for its chips, into the instructions that it is meant to use. Needs no GPU."""

import re

import pytest

import workbench as wb
from workbench.backends import binary, compiler
from workbench.core import Candidate, Config
from workbench.core.machine import ARCHITECTURES, chip_machine
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import catalog
from workbench.selection.choice import current_choice

from .test_hopper import CONFIGS
from .test_weight_only_contract import MIXED_CONFIGS

HOPPER = chip_machine("sm_90")
PRODUCTS = [each for each in catalog().values() if not each.peer and "linear" in each.ops and 90 in each.archs]
OURS, WEIGHT_ONLY = ([each for each in PRODUCTS if each.any_integers == mixed] for mixed in (False, True))
RAGGED = {"m": 130, "n": 77, "k": 4099, "bias": True, "residual": True, "activation": "gelu_tanh"}


def compile_all(problem, kernel, machine):
    launches = launches_of(problem, current_choice(problem, machine, kernel), machine)
    binaries = [compiler.compiled(launch, machine) for launch in launches]
    for launch, made in zip(launches, binaries, strict=True):
        compiler.check_fits(made, machine)
        assert len(compiler.compiler_of(launch).driver_args(launch, made)) == len(made.parameter_sizes)
    return binaries


@pytest.mark.parametrize(
    ("kernel", "arch"), [(kernel, arch) for kernel in OURS for arch in ARCHITECTURES if arch in kernel.archs], ids=str
)
def test_the_default_fits_each_chip_without_spilling(kernel, arch):
    assert wb.resources(wb.Problem(2048, 2048, 2048), kernel, chip=f"sm_{arch}").spill_bytes == 0


@pytest.mark.parametrize(("kernel", "element"), [(k, element) for k in OURS for element in k.formats], ids=str)
@pytest.mark.sampled
def test_every_format_compiles_with_the_whole_epilogue_and_odd_sizes(kernel, element):
    assert compile_all(wb.Problem(**RAGGED, x=element, layout="tn"), kernel, HOPPER)


@pytest.mark.parametrize("kernel", ["cuda_hopper", "triton_persistent"])
def test_the_hopper_kernels_use_tma_and_wgmma(kernel):
    (made,) = compile_all(wb.Problem(4096, 4096, 4096), catalog()[kernel], HOPPER)
    sass = binary.dump(made.code, "-sass")
    assert all(instruction in sass for instruction in ("HGMMA", "UTMALDG", "UTMASTG"))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, config.values())))
def test_a_hopper_block_has_the_registers_that_it_hands_over(config):
    """With fewer at launch, the consumers would wait for them for ever."""
    problem = wb.Problem(2200, 4136, 2048)
    launch = launches_of(problem, Candidate(catalog()["cuda_hopper"], Config(config)), HOPPER)[0]
    made, macros = compiler.compiled(launch, HOPPER), launch.constants
    wanted = macros["PRODUCER_REGISTERS"] + macros["CONSUMERS"] * macros["CONSUMER_REGISTERS"]
    assert made.registers * made.threads >= 128 * wanted
    assert made.spill_bytes == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"block_m": 100, "swap": 0}, "block_m is 100; it must be one of 64, 128, 192, 256"),
        ({"block_m": 128, "block_n": 256, "stages": 9}, "bytes of shared memory"),
        ({"block_m": 256, "block_n": 256}, "do not fit in the registers"),
        ({"cluster_m": 4, "cluster_n": 4, "block_m": 128, "block_n": 128}, "cluster has 16 blocks"),
        ({"split_k": 0}, "split_k is 0"),
        ({"blok_m": 64}, "no knob 'blok_m'; its knobs are: block_m"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_reason(config, message):
    with pytest.raises(ValueError, match=message):
        wb.resources(wb.Problem(4096, 4096, 4096), "cuda_hopper", config)


def test_missing_knobs_are_filled_in_so_that_the_given_ones_can_run():
    config = current_choice(wb.Problem(1024, 1024, 1024), HOPPER, "cuda_hopper", Config(cluster_k=8)).config
    assert (config.cluster_m, config.cluster_n, config.cluster_k) == (1, 1, 8)


@pytest.mark.parametrize(("element", "instruction"), [("e4m3/row", "QGMMA"), ("int8/row", "IGMMA")])
def test_8_bit_products_use_their_own_tensor_core_instructions(element, instruction):
    (made,) = compile_all(wb.Problem(4096, 4096, 4096, element), catalog()["cuda_hopper"], HOPPER)
    assert instruction in binary.dump(made.code, "-sass")
    assert made.spill_bytes == 0


@pytest.mark.parametrize("kernel", ["cuda_hopper", "triton_portable"])
def test_block_scales_and_a_gate_with_fp8_output_compile(kernel):
    problem = wb.Problem(130, 77, 4099, "e4m3/g128", "e4m3/128x128", op="gated_linear", out="e4m3", bias=True)
    assert compile_all(problem, catalog()[kernel], HOPPER)


@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_90", "sm_120"])
@pytest.mark.parametrize("kernel", ["cuda_groups", "cuda_whole", "triton_blocks"])
def test_the_quantizers_compile(kernel, chip):
    form = "int8/g128" if chip == "sm_80" else "e4m3/row"
    form = form.partition("/")[0] if kernel == "cuda_whole" else form
    for op in catalog()[kernel].ops:
        problem = wb.Problem(m=64, k=512, op=op, **{"out" if op == "quantize" else "x": form})
        assert compile_all(problem, catalog()[kernel], chip_machine(chip))


@pytest.mark.parametrize(
    ("kernel", "config", "message"),
    [
        ("triton_portable", {"block_k": 256}, "block_k is 256; it must be one of 32, 64, 128"),
        ("cuda_hopper", {"block_m": 128, "block_n": 80, "swap": 0}, "cut the blocks of 128"),
    ],
)
def test_a_tile_that_would_cross_a_scale_is_refused(kernel, config, message):
    with pytest.raises(ValueError, match=message):
        wb.resources(wb.Problem(256, 256, 640, "e4m3/g128", "e4m3/128x128"), kernel, config)


@pytest.mark.parametrize(
    ("kernel", "arch"),
    [(kernel, arch) for kernel in WEIGHT_ONLY for arch in (80, 89, 90, 120) if arch in kernel.archs],
    ids=str,
)
def test_a_weight_only_default_fits_each_chip_without_spilling(kernel, arch):
    problem = wb.Problem(2, 4096, 4096, "bf16", "int4/g128")
    assert wb.resources(problem, kernel, chip=f"sm_{arch}").spill_bytes == 0


@pytest.mark.parametrize("kernel", WEIGHT_ONLY, ids=str)
@pytest.mark.parametrize(
    "formats",
    [("bf16", "int2/g32/asym"), ("fp16", "int3/g128"), ("fp16", "int8/row/asym"), ("bf16", "e4m3/128x128")],
    ids=str,
)
@pytest.mark.sampled
def test_every_width_compiles_with_a_gate_fp8_output_and_odd_sizes(kernel, formats):
    problem = wb.Problem(
        3, 77, 4099, *formats, op="gated_linear", activation="gelu", bias=True, out="e4m3", layout="tn"
    )
    assert compile_all(problem, kernel, HOPPER)


@pytest.mark.parametrize("m", [16, 64, 4096])
def test_the_mixed_kernel_feeds_wgmma_from_registers_without_draining_it(m):
    """When ptxas cannot prove an overlap safe, it waits after every wgmma, and says nothing."""
    (made,) = compile_all(wb.Problem(m, 4096, 4096, "bf16", "int4/g128"), catalog()["cuda_mixed"], HOPPER)
    sass = binary.dump(made.code, "-sass")
    products = re.findall(r"HGMMA\S+ R\d+, (\w+)", sass)
    assert products
    assert all(operand.startswith("R") for operand in products)
    assert sass.count("WARPGROUP.DEPBAR") < len(products)
    assert made.spill_bytes == 0


@pytest.mark.parametrize("config", MIXED_CONFIGS, ids=lambda config: "-".join(map(str, config.values())))
def test_a_mixed_block_has_the_registers_that_it_hands_over(config):
    problem = wb.Problem(600, 8392, 704, "bf16", "int4/g32/asym")
    (launch,) = launches_of(problem, current_choice(problem, HOPPER, "cuda_mixed", Config(config)), HOPPER)
    made, macros = compiler.compiled(launch, HOPPER), launch.constants
    wanted = macros["PRODUCER_REGISTERS"] + macros["CONSUMERS"] * macros["CONSUMER_REGISTERS"]
    assert made.registers * made.threads >= 128 * wanted


@pytest.mark.parametrize(
    ("kernel", "weight", "config", "message"),
    [
        ("cuda_mixed", "int3/g128", {"block_k": 64}, "block_k is 64; it must be one of 128, 256"),
        ("cuda_mixed", "int4/g128", {"block_n": 96, "warpgroups": 1}, "block_n is 96; it must be one of 64, 128"),
        ("cuda_mixed", "int4/g128", {"block_m": 256, "block_n": 256}, "do not fit on an SM"),
        ("cuda_mixed", "int4/g16", None, "scales of int4/g16 change within 32 terms"),
        ("cuda_decode", "int8/row", {"warps": 16, "stages": 4}, "bytes of shared memory"),
        ("triton_mixed", "int4/g128", {"block_k": 16}, "block_k is 16; it must be one of 32"),
        ("dequantize_first", "bf16", None, "unquantized x by a quantized weight, not bf16 by bf16"),
    ],
)
def test_a_bad_weight_only_configuration_is_refused_with_its_reason(kernel, weight, config, message):
    with pytest.raises(ValueError, match=message):
        wb.resources(wb.Problem(2, 4096, 4096, "bf16", weight), kernel, config)


@pytest.mark.parametrize(
    ("problem", "promotes"),
    [
        (wb.Problem(2048, 2048, 2048, "e4m3/row"), True),
        (wb.Problem(2048, 2048, 2048, "e4m3/row", accumulate="fast"), False),
        (wb.Problem(512, 768, 2048, "e4m3/row", op="grouped_linear", batch=8), True),
    ],
    ids=lambda each: getattr(each, "label", ""),
)
def test_on_ada_accurate_fp8_sums_leave_the_tensor_cores_within_the_main_loop(problem, promotes):
    loop = wb.source(problem, chip="sm_89").launches[-1].loops[0]
    assert loop.count("tensor cores")
    assert (loop.count("float arithmetic") >= loop.count("tensor cores")) == promotes
