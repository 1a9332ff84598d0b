"""Quantized weights by unquantized x, as a program meets them: streams, graphs, memory, gradients and sheer size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.support.weight_only import drawn
from workbench.core.machine import machine_of
from workbench.formats import parse, reference
from workbench.ops import linear
from workbench.selection.catalog import applicable

from .test_on_the_card import normal, peak_extra_bytes, seeded_and_tidy  # noqa: F401
from .test_quantized_products import assert_close, exact

pytestmark = pytest.mark.gpu

KERNELS = [pytest.param(name, marks=pytest.mark.hopper) for name in ("cuda_decode", "cuda_mixed")]
KERNELS += ["triton_mixed", "dequantize_first"]
CHOICES = [
    pytest.param({"kernel": "cuda_decode"}, marks=pytest.mark.hopper, id="decode"),
    pytest.param({"kernel": "cuda_mixed", "config": {"cluster_k": 1}}, marks=pytest.mark.hopper, id="mixed"),
    pytest.param({"kernel": "cuda_mixed", "config": {"cluster_k": 8}}, marks=pytest.mark.hopper, id="cluster"),
    pytest.param({"kernel": "triton_mixed", "config": {"split_k": 8}}, id="triton"),
    pytest.param({"kernel": "dequantize_first", "config": {"slab": 4}}, id="slabs"),
]


def layer(n=1024, k=7168, form="int4/g128/asym"):
    return wb.quantize(normal(n, k), form)


@pytest.mark.parametrize("choice", CHOICES)
def test_it_follows_the_current_stream(choice):
    x, weight, later = normal(1, 7168), layer(), normal(1, 7168)
    expected = wb.linear(later, weight, **choice)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = wb.linear(x.copy_(later), weight, **choice)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("choice", CHOICES)
def test_a_first_call_can_be_captured_and_replays_give_the_eager_bits(choice):
    x, weight = normal(1, 7168), layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = wb.linear(x, weight, **choice)
    wb.linear(normal(4, 7168), weight, **choice)
    x.normal_()
    for _ in range(100):
        graph.replay()
    assert_close(out, exact(x) @ exact(weight).T, 4e-3)
    assert torch.equal(out, wb.linear(x, weight, **choice))


@pytest.mark.parametrize("choice", CHOICES)
def test_two_streams_at_once_give_the_same_bits_in_every_repeat(choice):
    weight, inputs = layer(), [normal(1, 7168) for _ in range(2)]
    expected = [wb.linear(x, weight, **choice) for x in inputs]
    torch.cuda.synchronize()

    def repeat(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # so that both queues fill, and then run together
            return [wb.linear(x, weight, **choice) for _ in range(200)]

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(repeat, inputs))
    torch.cuda.synchronize()
    assert all(torch.equal(out, right) for outs, right in zip(found, expected, strict=True) for out in outs)


@pytest.mark.parametrize("choice", CHOICES)
def test_an_overlapped_launch_never_uses_what_it_prefetched_too_early(choice):
    """Our quantizer, which lets the next kernel start at once, writes each weight into the memory of the last."""
    eye, start = torch.eye(1024, device="cuda"), normal(1, 1024)
    shuffles = [eye.roll(1, 0) * 64, eye.roll(3, 0) / 64]
    scales = [torch.full((1024, 1), scale, device="cuda") for scale in (1.0, 2.0**-9)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = start
        for shuffle, scale in [*zip(shuffles, scales, strict=True)] * 10:
            x = wb.linear(x, wb.quantize(shuffle, "int8/row", scale), **choice)
    graph.replay()
    assert torch.equal(x, start.roll(40, 1))


@pytest.mark.parametrize("kernel", KERNELS)
def test_offsets_past_32_bits(kernel):
    n, k, form = 2**20 + 70, 4096, parse("int4/g128")
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = normal(n, k // 128)
    x = normal(1, k)
    out = wb.linear(x, wb.QTensor(reference.Quantized(codes, scales), form, x.dtype, (n, k)), kernel=kernel)
    for part in (slice(0, 100), slice(-100, None)):
        rows = wb.QTensor(reference.Quantized(codes[part], scales[part]), form, x.dtype, (100, k))
        assert_close(out[:, part], exact(x) @ exact(rows).T, 6e-3)


@pytest.mark.hopper
@pytest.mark.parametrize(("form", "bits"), [("int4/g128", 4.125), ("int3/g128/asym", 3.1875), ("e4m3/row", 8.008)])
def test_one_packed_copy_serves_every_m(form, bits):
    wb.linear(normal(1, 4096), layer(256, 4096, form))
    before = torch.cuda.memory_allocated()
    weight = layer(8192, 4096, form)
    for m in (1, 40, 3000):
        x = normal(m, 4096)
        assert peak_extra_bytes(lambda x=x: wb.linear(x, weight)) <= 1 << 20
        assert wb.last_choice().kernel in ("cuda_decode", "cuda_mixed")
    del x
    assert weight.nbytes <= torch.cuda.memory_allocated() - before <= 1.05 * 8192 * 4096 * bits / 8


def test_the_workspace_is_bounded():
    x, weight = normal(512, 4096), layer(16384, 4096)
    call = lambda: wb.linear(x, weight, kernel="dequantize_first", config={"slab": 16, "split_k": 1})  # noqa: E731
    assert peak_extra_bytes(call) <= 17 << 20


@pytest.mark.parametrize("form", ["int4/g64/asym", "int3/g32", "int8/row"])
def test_a_transposed_view_packs_like_its_copy_and_like_the_cpu(form):
    values, x = normal(320, 72).T[:, 3:], normal(5, 317)
    view, copy, host = (wb.quantize(each, form) for each in (values, values.contiguous(), values.cpu()))
    assert torch.equal(wb.linear(x, view), wb.linear(x, copy))
    assert torch.equal(wb.linear(x, view), wb.linear(x, host.to("cuda")))


def test_three_bit_words_of_a_gptq_checkpoint_multiply_rightly():
    words = torch.tensor([0x88FAC688, 0xC688FAC6, 0xFAC688FA]).int().cuda()
    codes, zeros = wb.gptq.unpack(words, 3).repeat(32, 1), wb.gptq.unpack(words, 3)[:, None]
    weight = wb.QTensor.from_codes(codes, 1.0, "int3/g32/asym", zeros)
    right = torch.arange(32, device="cuda") % 8
    assert torch.equal(wb.linear(torch.eye(32, device="cuda").half(), weight), (right[:, None] - right).half())


@pytest.mark.parametrize("kernel", KERNELS)
def test_act_order_gates_whether_or_not_the_two_weights_share_it(kernel):
    (gate, gate_values), (up, up_values) = (drawn((40, 384), "int4/g64/asym", act_order=True) for _ in range(2))
    x, gate = normal(2, 2, 384), gate.to("cuda")
    for other, values in ((gate, gate_values), (up.to("cuda"), up_values)):
        right = F.silu(exact(x) @ gate_values.cuda().T) * (exact(x) @ values.cuda().T)
        assert_close(wb.gated_linear(x, gate, other, kernel=kernel), right, 6e-3)
        assert wb.last_choice().ours


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_batch_of_weights_broadcasts_and_a_residual_adds_in_place(kernel):
    x, weight, total = normal(2, 1, 2, 256), wb.quantize(normal(3, 72, 256), "int4/g64"), normal(2, 3, 2, 72)
    right = exact(x) @ exact(weight).mT + total
    assert_close(wb.linear(x, weight, residual=total, out=total, kernel=kernel), right, 4e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_gated_fp8_output_saturates_and_keeps_an_fp8_weight_s_nan(kernel):
    x, values = normal(4, 256), normal(2, 64, 256)
    values[1, 7, 100] = torch.nan
    gate, up = (wb.quantize(each, "e4m3/g128") for each in values)
    hidden = exact(wb.gated_linear(x, gate, up, out_dtype=torch.float8_e4m3fn, out_scale=0.25, kernel=kernel))
    right = F.silu(exact(x) @ exact(gate).T) * (exact(x) @ exact(up).T)
    assert torch.equal(hidden.isnan(), right.isnan())
    assert right.nan_to_num().abs().max() > 112
    assert_close(hidden.nan_to_num(), right.nan_to_num().clamp(-112, 112), 0.04)


@pytest.mark.parametrize("form", ["int4/g64/asym", pytest.param("e4m3/row", marks=pytest.mark.hopper)])
def test_it_compiles_into_one_graph_and_gradients_reach_x(form):
    x, weight = normal(6, 256), layer(256, 256, form)

    def block(x):
        return wb.linear(wb.gated_linear(x, weight, weight), weight, residual=x)

    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
    wb.linear(x.requires_grad_(), weight).sum().backward()
    assert_close(x.grad, exact(weight).sum(0).expand(6, 256), 4e-3)


def test_every_peer_computes_the_same_op():
    problem, machine = wb.Problem(16, 4096, 4096, "bf16", "int4/g128"), machine_of("cuda")
    args = linear.inputs(problem, machine, "cuda")
    peers = {each.name: each for each in applicable(problem, machine) if each.bare}
    assert {"torch_int4_cuda", "cublas_unquantized"} <= peers.keys()
    for peer in peers.values():
        args.out.copy_(peer.bare(problem, args)())
        assert not linear.expected(problem, args).judge(args, peer=True)[1]
