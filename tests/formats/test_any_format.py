"""Codebooks, the scales' type, and stochastic rounding."""

import copy
import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.support.models import error
from workbench.formats import codebooks, parse

FIRST, SECOND = [-1.0, -0.3, 0.0, 0.1, 0.55], [2.0, -2.0, 0.5, -0.5, 0.0]


@pytest.fixture(autouse=True)
def _mine(monkeypatch):
    for label in list(codebooks.labels):
        monkeypatch.delitem(codebooks.labels, label)
    wb.codebook("mine", FIRST)
    torch.manual_seed(0)


def test_a_codebook_rounds_to_its_nearest_value(device):
    tensor = torch.randn(5, 128, device=device)
    made, blocks = wb.quantize(tensor, "Mine/g64"), tensor.view(5, 2, 64)
    options = torch.tensor(FIRST, device=device) * blocks.abs().amax(2)[..., None, None]
    assert torch.equal(made.codes, (options - blocks[..., None]).abs().argmin(3).view(5, 128))
    assert (made.format, made.nbytes) == ("mine/g64", 5 * (128 * 3 // 8 + 2 * 4))


def test_it_is_known_by_its_values():
    tensor, problem = torch.randn(8, 64), wb.Problem(1, 8, 64, "fp32", "mine/g64")
    made = wb.quantize(tensor, "mine/g64")
    values, layers = made.dequantize(), wb.convert(torch.nn.Sequential(torch.nn.Linear(64, 8)), "mine/g64")
    before = layers(tensor)
    assert problem.label == "1×8×64 fp32 by mine/g64"

    wb.codebook("mine", SECOND)
    assert wb.Problem(1, 8, 64, "fp32", "mine/g64").key != problem.key
    assert not torch.equal(wb.quantize(tensor, "mine/g64").dequantize(), values)
    assert torch.equal(wb.quantize(tensor, made.format).dequantize(), values)
    assert torch.equal(wb.linear(torch.eye(64), made).T, values)
    assert torch.equal(copy.deepcopy(layers)(tensor), before)
    with pytest.raises(RuntimeError, match="was saved as"):
        wb.convert(torch.nn.Sequential(torch.nn.Linear(64, 8)), "mine/g64").load_state_dict(layers.state_dict())

    wb.codebook("renamed", torch.tensor(FIRST, dtype=torch.float64))
    assert wb.Problem(1, 8, 64, "fp32", "renamed/g64") == problem
    other = wb.convert(torch.nn.Sequential(torch.nn.Linear(64, 8)), "renamed/g64")
    other.load_state_dict(layers.state_dict())
    assert torch.equal(other(tensor), before)
    wb.codebook("qlora", parse("nf4").element.values)
    assert parse("qlora/g64") == parse("nf4/g64")


def test_another_process_needs_no_definition(tmp_path):
    torch.save((made := wb.quantize(torch.randn(8, 64), "mine/g32/scale:e4m3"), made.dequantize()), tmp_path / "q")
    code = (
        "import torch, sys; q, right = torch.load(sys.argv[1], weights_only=False); assert q.dequantize().equal(right)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "q"], check=True)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("int4", FIRST, "one of the package's"),
        ("a/b", FIRST, "a letter, and then"),
        ("mine", [1.0], "2 to 256"),
        ("mine", [[1.0, 2.0]], "on one axis"),
        ("mine", [0.0, -0.0, 1.0], "holds 0 twice"),
        ("mine", [1.0, torch.nan], "largest of values is nan"),
        ("mine", "12", "a list, an array"),
    ],
)
def test_a_bad_codebook_changes_nothing(name, values, words):
    with pytest.raises((ValueError, TypeError), match=words):
        wb.codebook(name, values)
    assert parse("mine").element.values == pytest.approx(FIRST)


@pytest.mark.parametrize(
    ("given", "name", "dtype"),
    [
        ("e3m2/g32/scale:e8m0", "", torch.float8_e8m0fnu),
        ("e2m1/g32/scale:e8m0", "mxfp4", torch.float8_e8m0fnu),
        ("e2m1/g16/scale:e4m3", "nvfp4", torch.float8_e4m3fn),
        ("nf4/g64/scale:e8m0", "", torch.float8_e8m0fnu),
        ("int4/g32/scale:e4m3/asym", "int4/g32/asym/scale:e4m3", torch.float8_e4m3fn),
        ("int8/g32/scale:e8m0", "", torch.float8_e8m0fnu),
        ("int4/scale:bf16", "int4/tensor/scale:bf16", torch.bfloat16),
        ("int6/g32/asym/scale:fp32", "", torch.float32),
        ("fp8/row/scale:fp32", "e4m3/row", torch.float32),
        ("e4m3/row/scale:fp16", "", torch.float16),
        ("e3m3/row", "", torch.float16),
        ("e5m1/row", "", torch.float32),
    ],
)
def test_the_scales_type(device, given, name, dtype):
    tensor = torch.randn(24, 128).to(device, torch.float16)
    tensor[0], tensor[1, :2] = 0, torch.tensor([1, -1]) * torch.finfo(tensor.dtype).max
    assert wb.quantize(tensor, given).dequantize().isfinite().all()
    tensor[1] = 1
    made = wb.quantize(tensor, given)
    assert (made.format, made.scales.dtype) == (name or given, dtype)
    assert not made.dequantize()[0].any()
    assert error(made.dequantize(), tensor) < (0.2 if parse(given).bits == 4 or "m1" in given else 0.08)
    again = wb.QTensor.from_codes(made.codes, made.scales, given, made.zeros, tensor_scale=made.tensor_scale)
    product = wb.linear(torch.eye(128, device=device), again)
    torch.testing.assert_close(product.T, made.dequantize(torch.float32), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["e8m0", "e0m3", "e4m4", "nf4/asym", "int4/scale:int8", "int4/scale:fp16/scale:fp16"])
def test_what_is_no_format(name):
    with pytest.raises(ValueError, match="must be one of the formats"):
        wb.quantize(torch.ones(4), name)


@pytest.mark.parametrize("name", ["e2m1/row", "e4m3/row", "int3/row/asym", "int8/row", "nf4/row", "mine/row"])
def test_stochastic_rounding_is_right_on_average(device, name):
    row = torch.cat([0.8 * torch.rand(30) - 0.4, torch.tensor([-1.0, 0.5])]).to(device)

    def drawn(seed):
        generator = torch.Generator().manual_seed(seed)
        return wb.quantize(row.expand(4000, -1), name, rounding="stochastic", generator=generator).dequantize()

    values = drawn(0)[:, :30]
    steps = values.amax(0) - values.amin(0)
    assert ((values.mean(0) - row[:30]).abs() <= 4 * steps / 2 / 4000**0.5 + 1e-4).all()
    assert max(len(each.unique()) for each in values.T) == 2
    assert torch.equal(drawn(0)[:, :30], values)
    assert not torch.equal(drawn(1)[:, :30], values)


@pytest.mark.parametrize("name", ["mine/g32", "e3m2/g32/scale:e8m0", "int5/g32/asym/scale:fp16", "nvfp4"])
@pytest.mark.one_in(4)
def test_they_compile_whole_and_pass_gradients_to_x(device, name):
    def layer(x, weight):
        return wb.linear(x, wb.quantize(weight, name))

    x, weight = torch.randn(3, 64, device=device, requires_grad=True), torch.randn(8, 64, device=device)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x, weight).sum().backward()
    assert error(x.grad, wb.quantize(weight, name).dequantize().sum(0).expand(3, -1)) < 1e-6


@pytest.mark.gpu
def test_a_codebook_in_a_cuda_graph():
    x, weight = torch.randn(3, 64, device="cuda"), torch.randn(8, 64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = wb.linear(x, wb.quantize(weight, "mine/g32"))
    weight.normal_()
    graph.replay()
    assert torch.equal(out, wb.linear(x, wb.quantize(weight, "mine/g32")))
