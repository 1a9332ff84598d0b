import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.support.models import error


def layer(device, tokens=11, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"x": (tokens, 64), "gate_up": (5, 192, 64), "down": (5, 64, 96), "expert_weights": (tokens, 2)}
    shapes |= {"gate_up_bias": (5, 192), "down_bias": (5, 64)}
    given = {name: torch.randn(shape, device=device, dtype=dtype) / 2 for name, shape in shapes.items()}
    return given | {"expert_ids": torch.randint(6, (tokens, 2), device=device)}


def slot_by_slot(x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, taken=lambda x: x):
    """Written apart from the op's reference."""
    gate_up, down = (each.dequantize() if isinstance(each, wb.QTensor) else each for each in (gate_up, down))

    def expert(row, index):
        gate, up = F.linear(taken(row), gate_up[index], gate_up_bias[index]).chunk(2)
        return F.linear(taken(F.silu(gate) * up), down[index], down_bias[index])

    rows = zip(x, expert_ids.tolist(), expert_weights, strict=True)
    return torch.stack(
        [sum((w * expert(row, i) for i, w in zip(*slots, strict=True) if i < 5), 0 * row) for row, *slots in rows]
    )


@pytest.mark.parametrize(
    "formats",
    [
        (None, None),
        ("int4/g32", "int4/g32"),
        ("int8/tensor", "int8/tensor"),
        ("e4m3/128x128", None),
        ("nvfp4", "int2/row"),
    ],
    ids=str,
)
def test_a_layer_in_any_formats(device, formats):
    given = layer(device)
    given |= {
        name: wb.quantize(given[name], each) for name, each in zip(("gate_up", "down"), formats, strict=True) if each
    }
    assert error(slot_by_slot(**given), wb.moe(**given)) < 1e-5
    assert device == "cuda" or formats[0] != formats[1] or wb.last_choice().kernel == "cpu_moe"


@pytest.mark.parametrize("weight", ["int4/g32", "e4m3/row"])
def test_x_format_quantizes_both_inputs(device, weight):
    given = layer(device)
    given |= {name: wb.quantize(given[name], weight) for name in ("gate_up", "down")}
    right = slot_by_slot(**given, taken=lambda x: wb.quantize(x, "int8/g32").dequantize())
    assert error(wb.moe(**given, x_format="int8/g32"), right) < error(slot_by_slot(**given), right) / 5


def test_the_clamped_gate_is_gpt_oss(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GptOssConfig(
        hidden_size=64, intermediate_size=96, num_local_experts=5, experts_implementation="eager"
    )
    theirs, given = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config).to(device), layer(device)
    given |= {"x": 4 * given["x"], "expert_ids": given["expert_ids"] % 5}
    theirs.gate_up_proj.data = given["gate_up"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).mT
    theirs.gate_up_proj_bias.data = given["gate_up_bias"].unflatten(1, (2, -1)).mT.flatten(1)
    theirs.down_proj.data, theirs.down_proj_bias.data = given["down"].mT, given["down_bias"]
    assert (
        error(
            wb.moe(**given, activation="clamped_swiglu"),
            theirs(given["x"], given["expert_ids"], given["expert_weights"]),
        )
        < 1e-5
    )


def test_gradients_and_one_compiled_graph(device):
    given = layer(device)
    trained = [each.requires_grad_() for each in given.values() if each.is_floating_point()]
    right = torch.autograd.grad(slot_by_slot(**given).square().sum(), trained)
    for call in (wb.moe, torch.compile(wb.moe, fullgraph=True, backend="aot_eager")):
        assert max(map(error, torch.autograd.grad(call(**given).square().sum(), trained), right)) < 1e-5


def test_quantized_weights_compile_and_have_no_gradient(device):
    given = layer(device)
    given |= {name: wb.quantize(given[name], "int4/g32") for name in ("gate_up", "down")}
    assert error(torch.compile(lambda: wb.moe(**given), fullgraph=True, backend="aot_eager")(), wb.moe(**given)) < 1e-5
    given["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient"):
        wb.moe(**given).sum().backward()


def test_no_tokens_and_many_sizes_of_one_layer(device):
    assert wb.moe(**layer(device, 0)).shape == (0, 64)
    weight = wb.quantize(torch.randn(3, 8, 64, device=device), "int4/g32")
    for rows in (*range(1, 20), 50):
        x, counts = wb.quantize(torch.randn(rows, 64, device=device), "int8/g32"), [rows // 2, 0, rows - rows // 2]
        right = torch.cat(
            [each @ w.T for each, w in zip(x.dequantize().split(counts), weight.dequantize(), strict=True)]
        )
        assert error(wb.grouped_linear(x, weight, torch.tensor(counts, device=device)), right) < 1e-5


@pytest.mark.gpu
def test_one_graph_serves_any_routing():
    given = layer("cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = wb.moe(**given)
    given["expert_ids"].random_(6)
    graph.replay()
    assert error(out, slot_by_slot(**given)) < 1e-5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(2, 11, 64)}, r"x has shape \(2, 11, 64\); it must be \[T, H\]"),
        ({"gate_up": torch.ones(5, 96, 64)}, r"gate_up has shape .*; it must be \[5, 192, 64\]"),
        ({"down": torch.ones(5, 64, 96).half()}, "down has dtype torch.float16"),
        ({"down_bias": torch.ones(64)}, "down_bias has shape"),
        ({"expert_ids": torch.ones(11, 2)}, "expert_ids has dtype torch.float32"),
        ({"expert_weights": torch.ones(11, 3)}, r"it must be \[11, 2\]"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"x_format": "bf16"}, "has no codes"),
    ],
)
def test_bad_input(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        wb.moe(**layer("cpu") | change)
