from contextlib import nullcontext
from functools import partial

import pytest
import torch

import workbench as wb
from workbench.core.machine import machine_of
from workbench.ops import moe


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_it_counts_a_module_s_products_and_changes_nothing(device, mode):
    layer, x = torch.nn.Linear(8, 24, device=device), torch.randn(2, 5, 8, device=device)
    with mode(), wb.record_shapes() as seen:
        y, _ = layer(x), layer(x)
        y @ y.mT
        y.double() @ y.double().mT  # no format of ours
        y[:0] @ layer.weight
    layer(x)
    problem = partial(wb.Problem, x="fp32", device=device)
    assert seen.calls == {problem(10, 24, 8, bias=True): 2, problem(5, 5, 24, batch=2): 1}
    assert torch.equal(y, layer(x))


def test_it_sees_strides_backward_passes_and_meta_tensors():
    x, weight = torch.empty(6, 40, device="meta")[:, :32], torch.empty(16, 32, device="meta", requires_grad=True)
    with wb.record_shapes() as seen:
        (x @ weight.T).backward(torch.empty(6, 16, device="meta"))
    assert seen == [wb.Problem(6, 16, 32, "fp32"), wb.Problem(16, 32, 6, "fp32", layout="tn")]
    assert seen.notes[seen[0]] == ["x (40, 1), weight (32, 1)"]


def test_our_own_calls_count_once_as_the_problems_that_they_look_up(device):
    x, dense = torch.randn(3, 64, device=device).half(), torch.randn(16, 64, device=device).half()
    weight, codes = wb.quantize(dense, "int4/g32"), wb.quantize(x, "int8/row")
    with wb.record_shapes() as seen:
        wb.linear(x, dense, activation="relu")
        wb.gated_linear(x, weight, weight)
        wb.linear(codes, wb.quantize(dense, "int8/row"))
    problem = partial(wb.Problem, 3, 16, 64, device=device)
    assert seen.calls == {
        problem("fp16", activation="relu"): 1,
        problem("fp16", "int4/g32", op="gated_linear", activation="silu"): 1,
        problem("int8/row", out="fp16"): 1,
    }


def test_torch_s_8_bit_products_keep_their_scaling():
    x, weight = (torch.empty(rows, 256, dtype=torch.float8_e4m3fn, device="meta") for rows in (32, 64))
    scales = [torch.empty(shape, device="meta") for shape in ((32, 1), (1, 64))]
    with wb.record_shapes() as seen:
        torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.float16)
        torch._int_mm(x.view(torch.int8), weight.view(torch.int8).T)
    assert seen == [wb.Problem(32, 64, 256, "e4m3/row", out="fp16"), wb.Problem(32, 64, 256, "int8")]


def test_grouped_products_are_recorded_as_such():
    x, weights = torch.randn(12, 32, dtype=torch.bfloat16), torch.randn(3, 16, 32, dtype=torch.bfloat16)
    with wb.record_shapes() as workload:
        torch._grouped_mm(x, weights.mT, offs=torch.tensor([8, 8, 12], dtype=torch.int32))
        wb.grouped_linear(x, weights, torch.tensor([8, 0, 4]))
    (found,) = workload
    assert (found.op, found.mnk, found.batch, workload.calls[found]) == ("grouped_linear", (12, 16, 32), 3, 2)


@pytest.mark.parametrize("skew", [{}, {"hot": 1}, {"hot": 4}, {"hot": 8}])
def test_a_layer_of_experts_keeps_the_skew_that_it_saw(skew):
    traits = {"op": "moe", "batch": 64, "device": "cpu", "activation": "silu", "options": {"chosen": 6} | skew}
    args = moe.inputs(problem := wb.Problem(256, 16, 32, "fp32", **traits), machine_of("cpu"), "cpu")
    assert skew != {"hot": 4} or (args.ids < 4).float().mean() == 0.5
    with wb.record_shapes() as workload:
        wb.moe(args.x, args.gate_up, args.down, args.ids, args.weights)
    assert workload == [problem]


def test_torch_s_integer_product_is_recorded_without_scales():
    x = torch.ones(32, 16, dtype=torch.int8)
    with wb.record_shapes() as found:
        torch._int_mm(x, x.T)
    assert [(each.mnk, each.x) for each in found] == [((32, 32, 16), "int8/tensor")]
