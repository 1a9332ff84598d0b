"""Integer weights on the CPU, as a program meets them: threads, memory, gradients and a missing compiler."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.support.weight_only import drawn
from workbench.formats import parse, reference

START = """
import os, resource, torch, workbench as wb
def threads(): return len(os.listdir("/proc/self/task"))
def peak_mib(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
"""


def run_alone(code, **environment):
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", START + code], **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_it_honours_torch_and_the_affinity_mask_and_uses_torch_s_own_threads():
    run_alone("""
torch.set_num_threads(1)
x, weight = torch.randn(1, 1024), wb.quantize(torch.randn(512, 1024), "int4/g128")
before, cores = threads(), os.sched_getaffinity(0)
wb.linear(x, weight)
assert threads() == before
torch.set_num_threads(2)
before = threads()
os.sched_setaffinity(0, [min(cores)])
wb.linear(x, weight)
assert threads() == before
os.sched_setaffinity(0, cores)
wb.linear(x, weight)
assert threads() == before + 1
torch.randn(1 << 20).sin()
assert threads() == before + 1
""")


@pytest.mark.parametrize("compiler", ["", "/no/such/compiler"])
@pytest.mark.one_in(2)
def test_no_call_holds_a_whole_dequantized_weight(compiler):
    """It would take 512 MiB."""
    run_alone(
        """
from workbench.formats import parse, reference
stored = reference.Quantized(torch.ones(32768, 2048, dtype=torch.uint8), torch.ones(32768, 32))
weight = wb.QTensor(stored, parse("int4/g128"), torch.float32, torch.Size([32768, 4096]))
x = torch.ones(2, 4096, requires_grad=True)
wb.linear(x, wb.quantize(torch.ones(64, 4096), "int4/g128")).sum().backward()
before = peak_mib()
wb.linear(x, weight).sum().backward()
assert peak_mib() - before < 100, peak_mib() - before
""",
        CXX=compiler,
    )


def test_with_no_compiler_it_says_once_what_to_install_and_is_still_right():
    done = run_alone(
        """
for name in ("int4/g32/asym", "int3/row", "int8/row"):
    x, weight = torch.randn(3, 100), wb.quantize(torch.randn(9, 100), name)
    for each, values in ((x, x), (q := wb.quantize(x, "int8/row"), q.dequantize())):
        torch.testing.assert_close(wb.linear(each, weight), values @ weight.dequantize().T, atol=1e-4, rtol=1e-4)
        assert not wb.last_choice().ours
""",
        CXX="/no/such/compiler",
    )
    assert done.stderr.count("Install g++") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["int4/g128/asym", "int4/row", "int3/g24/asym", "int2/g32", "int8/g64/asym"])
def test_the_native_quantizer_equals_the_reference_the_first_time_and_after(name, dtype):
    torch.manual_seed(0)
    form = parse(name)
    for _ in range(2):
        values = (torch.randn(3, 70, 203) * torch.logspace(-7, 3, 70)[:, None]).to(dtype)
        values[0, 0], values[0, 1], values[1, 1, 7], values[2, 2, 200] = 0, 3, torch.nan, -torch.inf
        q = wb.quantize(values, name)
        assert wb.last_choice().kernel == "cpu_quantizer"
        right = reference.quantize(values, form, None, form.options(dtype))
        for found, wanted in ((q.codes, right.codes), (q.scales, right.scales), (q.zeros, right.zeros)):
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_given_scales_and_zero_points_are_used_and_codes_saturate():
    q = wb.quantize(torch.tensor([[-9.0, -0.5, 0.25, 0.75, 9.0]]), "int3/row/asym", 0.5, zeros=2)
    assert q.codes.tolist() == [[0, 1, 2, 4, 7]]


def test_act_order_round_trips_and_a_bad_index_is_refused():
    torch.manual_seed(0)
    weight, values = drawn((5, 200), "int4/g64/asym", act_order=True)
    assert torch.equal(weight.dequantize(torch.float64), values)
    again = wb.QTensor.from_codes(
        weight.codes, weight.scales, weight.format, weight.zeros, group_index=weight.group_index
    )
    assert torch.equal(again.dequantize(), weight.dequantize())
    with pytest.raises(ValueError, match="group_index runs from 0 to 0"):
        wb.QTensor.from_codes(
            weight.codes, weight.scales, weight.format, weight.zeros, group_index=torch.zeros(200).int()
        )


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_x_and_the_bias(compiled):
    torch.manual_seed(0)
    weight, values = drawn((24, 200), "int4/g64/asym", act_order=True)
    x, bias = torch.randn(2, 3, 200, requires_grad=True), torch.randn(24, requires_grad=True)

    def layer(x, bias):
        return wb.linear(x, weight, bias, activation="silu")

    ours = (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(x, bias)
    right = torch.nn.functional.silu(x @ values.float().T + bias)
    found, wanted = (torch.autograd.grad(each.square().sum(), (x, bias)) for each in (ours, right))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_python_threads_can_share_a_weight():
    weight, values = drawn((200, 1024), "int4/g128/asym")
    xs = torch.randn(40, 1, 1024)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack(list(pool.map(lambda x: wb.linear(x, weight), xs)))
    torch.testing.assert_close(found, xs @ values.float().T, rtol=1e-4, atol=1e-4)
