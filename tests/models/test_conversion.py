import copy
import io
import logging

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn

import workbench as wb
from tests.support.checkpoints import TOKENS, logits, same_bits, small_model
from tests.support.models import dequantized, error, formats, stack
from workbench.models import conversion
from workbench.models.quantized_linear import QuantizedLinear

KINDS = ["llama", "bloom", "gpt2"]


def same_state(model, state):
    now = model.state_dict()
    return list(now) == list(state) and all(same_bits(now[name], state[name]) for name in state)


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_model_computes_with_the_quantized_weights_and_is_restored_bit_for_bit(kind, device):
    model = small_model(kind).to(device)
    state, modules, before = copy.deepcopy(model.state_dict()), [(m, type(m)) for m in model.modules()], logits(model)
    twin = dequantized(model, "int4/g32/asym")
    assert wb.convert(model, "int4/g32/asym") is model
    assert error(logits(model), logits(twin)) < 1e-5 < 1e-3 < error(logits(model), before)
    prompt, options = TOKENS.to(device), {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(prompt, **options), twin.generate(prompt, **options))
    assert wb.restore(model) is model
    assert same_state(model, state)
    assert [(m, type(m)) for m in model.modules()] == modules
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("recipe", [("int8/row", "int8/row"), ("e4m3/row", "e4m3/row"), "e4m3/row", "int3/g128"])
def test_a_width_that_is_no_multiple_of_the_group_with_and_without_quantized_inputs(recipe, device):
    model, x = stack(576, 40).to(device), torch.randn(3, 576, device=device)
    x_format, weight_format = recipe if isinstance(recipe, tuple) else (None, recipe)
    values = wb.quantize(x, x_format).dequantize() if x_format else x
    right = F.linear(values, wb.quantize(model[0].weight.detach(), weight_format).dequantize(), model[0].bias)
    with torch.no_grad():
        assert error(wb.convert(model, recipe)(x), right) < (1e-3 if x_format == "e4m3/row" else 1e-5)


def test_the_most_precise_pattern_wins_whatever_their_order():
    recipe = {"*": "int4/g32", "mlp": "int8/row", "*.down_proj": ("int8/row", "int8/row"), "layers.1.self_attn": None}
    for given in (recipe, dict(reversed(recipe.items()))):
        found = formats(wb.convert(small_model(num_hidden_layers=2), given))
        assert [found[f"model.layers.{name}_proj"] for name in ("0.self_attn.q", "1.self_attn.q", "1.mlp.up")] == [
            ("", "int4/g32"),
            ("", "float32"),
            ("", "int8/row"),
        ]
        assert found["model.layers.0.mlp.down_proj"] == ("int8/row", "int8/row")
        assert found["lm_head"] == ("", "float32")


def test_a_tied_head_is_converted_only_by_name_and_is_tied_again():
    model = small_model(tie_word_embeddings=True)
    embedding = model.model.embed_tokens.weight.clone()
    assert formats(wb.convert(model, {"*": "int4/g32", "lm_head": "int8/row"}))["lm_head"] == ("", "int8/row")
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert wb.restore(model).lm_head.weight is model.model.embed_tokens.weight


def test_each_layer_left_alone_is_reported_with_its_reason(caplog):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("plain", "a", "b", "wide", "normed", "lm_head")})
    model.update({"own": Scaled(8, 8), "lazy": nn.LazyLinear(8), "heads": nn.MultiheadAttention(8, 2)})
    model.update({"absent": nn.Linear(8, 8, device="meta"), "again": model.plain})
    model.b.weight = model.a.weight
    model.wide.double()
    nn.utils.parametrizations.weight_norm(model.normed)
    with caplog.at_level(logging.WARNING, "workbench"):
        reasons = wb.layers(wb.convert(model, "int8/row")).set_index("layer").skipped.to_dict()
    words = {"a": "tied", "b": "tied", "wide": "float64", "normed": "plain parameter", "lm_head": "output layer"}
    words |= {"own": "Scaled has a forward", "lazy": "plain parameter", "heads.out_proj": "never", "absent": "meta"}
    assert reasons.pop("plain") == ""
    assert reasons.keys() == words.keys()
    assert all(words[name] in why and why in caplog.text and name in caplog.text for name, why in reasons.items())
    assert model.again is model.plain


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("options", [{}, {"keep_originals": False}, {"method": "gptq", "calibration": TOKENS}])
def test_a_failure_midway_leaves_the_model_as_it_was(monkeypatch, failure, options, device):
    model, made, replacement = small_model(num_hidden_layers=2).to(device).train(), [], conversion.replacement
    state, modules = copy.deepcopy(model.state_dict()), [(m, type(m)) for m in model.modules()]

    def failing(*args):
        if len(made) == 9:
            raise failure
        made.append(None)
        return replacement(*args)

    monkeypatch.setattr(conversion, "replacement", failing)
    with pytest.raises(failure):
        wb.convert(model, "int4/g32", **options)
    assert [(m, type(m)) for m in model.modules()] == modules
    assert same_state(model, state)
    assert {each.device.type for each in model.parameters()} == {device}
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())


def test_dropped_originals_cannot_be_restored_and_nothing_changes():
    model = wb.convert(wb.convert(stack(32, 32, 32), {"0": "int8/row"}), {"2": "int4/g32"}, keep_originals=False)
    with pytest.raises(ValueError, match="2 has no original"):
        wb.restore(model)
    assert formats(model) == {"0": ("", "int8/row"), "2": ("", "int4/g32")}


@pytest.mark.gpu
def test_the_originals_wait_off_the_card():
    model = stack(*[8192, 16384] * 2, 8192).to("cuda", torch.bfloat16)
    dense, before = sum(each.nbytes for each in model.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    wb.convert(model, "int4/g128")
    assert torch.cuda.max_memory_allocated() - before < 0.5e9
    assert torch.cuda.memory_allocated() - (before - dense) < 0.27 * dense
    assert all(each.is_cuda for each in wb.restore(model).parameters())


@pytest.mark.parametrize("format", ["int4/g32/asym", "e4m3/row"])
def test_casts_and_moves_leave_codes_and_scales_exact(format, device):
    model, x = stack(64, 48), torch.randn(2, 64, device=device)
    original = model[0].weight.clone()
    weight = wb.convert(model, format)[0].weight
    right = F.linear(x, weight.dequantize().to(device), model[0].bias.to(device))
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        moved = model.to(device, dtype)[0].weight
        assert same_bits(moved.codes, weight.codes)
        assert same_bits(moved.scales, weight.scales)
        with torch.no_grad():
            assert model(x.to(dtype)).dtype == moved.dtype == dtype
            assert error(model(x.to(dtype)), right) < 1e-2
    restored = wb.restore(model)[0].weight
    assert restored.device.type == device
    assert same_bits(restored, original)


def test_a_state_dict_goes_through_safetensors_into_a_model_converted_alike():
    saved, other = small_model(dtype=torch.bfloat16), small_model(dtype=torch.bfloat16, initializer_range=0.05)
    state = load(save(wb.convert(saved, "int4/g32/asym").state_dict()))
    assert not torch.equal(logits(wb.convert(other, "int4/g32/asym")), logits(saved))
    other.load_state_dict(state)
    assert torch.equal(logits(other), logits(saved))


def test_a_state_dict_of_another_format_or_version_is_refused_by_layer():
    state, model = wb.convert(stack(32, 8), "e4m3/row").state_dict(), wb.convert(stack(32, 8), "int8/row")
    codes = model[0].weight.codes.clone()
    with pytest.raises(RuntimeError, match=r"0 was saved as 'version 1: 8x32 e4m3/row'.*int8/row"):
        model.load_state_dict(state, strict=False)
    assert torch.equal(model[0].weight.codes, codes)
    newer = model.state_dict() | {"0._extra_state": torch.tensor(list(b"version 2: 8x32 int8/row"), dtype=torch.uint8)}
    with pytest.raises(RuntimeError, match="version 2"):
        model.load_state_dict(newer)


def test_a_converted_model_can_be_copied_and_pickled():
    model, file = wb.convert(small_model(), "int4/g32"), io.BytesIO()
    right = logits(model)
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(logits(other), right)
        assert wb.layers(other).fused.sum() == 2
        assert torch.equal(logits(wb.restore(other)), logits(small_model()))
    assert torch.equal(logits(model), right)


@pytest.mark.parametrize("recipe", ["int4/g32/asym", ("int8/row", "int8/row")])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_a_converted_model_compiles_whole(kind, recipe, device):
    model = wb.convert(small_model(kind).to(device), recipe)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch.no_grad():
        found = compiled(TOKENS.to(device), use_cache=False).logits
    assert error(found, logits(model)) < (1e-5 if isinstance(recipe, str) else 1e-2)  # a tie in x may round either way


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["int4/g32", ("e4m3/row", "e4m3/row")])
def test_a_converted_block_replays_in_a_cuda_graph(recipe):
    mlp = wb.convert(small_model(dtype=torch.bfloat16).cuda(), recipe).model.layers[0].mlp
    x, graph = torch.randn(1, 3, 64, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        mlp(x)
        with torch.cuda.graph(graph):
            out = mlp(x)
        x.normal_()
        graph.replay()
        assert torch.equal(out, mlp(x))


@pytest.mark.gpu
def test_generate_with_a_static_cache_which_transformers_compiles_into_graphs():
    model, options = wb.convert(small_model().cuda(), "int4/g32"), {"max_new_tokens": 8, "min_new_tokens": 8}
    right = model.generate(TOKENS.cuda(), **options)
    assert torch.equal(model.generate(TOKENS.cuda(), cache_implementation="static", **options), right)


@pytest.mark.parametrize("format", ["int4/g32", "e4m3/row", "nvfp4"])
def test_a_repeated_call_follows_changes_to_its_operands(format, device):
    layer = wb.convert(stack(64, 48).to(device), format)[0]
    wide = torch.randn(2, 130, device=device)
    with torch.no_grad():
        for x in [wide[:, :64], wide[:, 1:65], wide[:, :128:2], wide[:1, :64], wide[:0, :64], wide[0, :64].half()] * 2:
            assert all(torch.equal(layer(x), wb.linear(x.float(), layer.weight, layer.bias)) for _ in range(2))
            layer.bias = None if x.stride(-1) == 2 else nn.Parameter(torch.randn(48, device=device).to(x.dtype))


def test_gradients_reach_the_input_and_the_bias_and_autocast_sets_the_dtype():
    layer, x = wb.convert(stack(64, 48), "int4/g32")[0], torch.randn(2, 64, requires_grad=True)
    layer(x).sum().backward()
    assert error(x.grad[0], layer.weight.dequantize().sum(0)) < 1e-5
    assert layer.bias.grad.tolist() == [2] * 48
    with torch.no_grad(), torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16


def test_code_that_reads_a_layer_s_weight_gets_its_values_and_cannot_change_them():
    block, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(1, 5, 32)
    twin = dequantized(block, "int4/g32")
    with torch.no_grad():
        assert error(wb.convert(block, "int4/g32")(x), twin(x)) < 1e-5
    weight, values = block.linear1.weight, twin.linear1.weight
    assert torch.equal(weight[:, :4], values[:, :4])
    assert torch.equal(F.linear(x, weight), F.linear(x, values))
    assert torch.equal(weight.T, values.T)
    with pytest.raises(AttributeError, match=r"wb\.restore"):
        weight.mul_(2)


def test_hooks_stay_with_a_layer():
    model, seen = stack(32, 8), []
    handle = model[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    wb.convert(model, "int8/row")(torch.ones(32))
    handle.remove()
    model(torch.ones(32))
    assert seen == [QuantizedLinear]


@pytest.mark.parametrize(
    ("model", "recipe", "options", "words"),
    [
        ("gpt2", "int4", {}, "model is a str"),
        (nn.Linear(4, 4), "int4", {}, "nn.Sequential"),
        (nn.ReLU(), "int4", {}, "no linear layer"),
        (None, "int9", {}, "recipe is 'int9'"),
        (None, "bf16", {}, "quantizes nothing"),
        (None, 4, {}, "recipe is 4"),
        (None, ("int8/row", "bf16"), {}, "the weight must be too"),
        (None, {"0": "int4", "fc": "int4"}, {}, "'fc', which matches no linear layer"),
        (None, {"0": "int4", "2": "int4/g0"}, {}, r"recipe\['2'\] is 'int4/g0'"),
        (None, "int4", {"method": "hqq"}, "method is 'hqq'"),
        (None, "int4", {"method": "gptq"}, "calibration is None"),
        (None, "int4", {"method": "gptq", "calibration": "some text"}, "tokenizer is None"),
        (None, "int4", {"method": "gptq", "calibration": torch.full((2, 32), torch.nan)}, "0 has NaN"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(model, recipe, options, words):
    good = stack(32, 32, 32)
    with pytest.raises((TypeError, ValueError), match=words):
        wb.convert(good if model is None else model, recipe, **options)
    assert set(formats(good).values()) == {("", "float32")}


def test_converting_twice_is_refused():
    with pytest.raises(ValueError, match=r"0 is already int8/row; call wb\.restore"):
        wb.convert(wb.convert(stack(32, 8), "int8/row"), "int4/g32")


def test_emulated_layers_are_named_with_their_cost(device, caplog):
    recipe = {"0": "int4/g32", "1": "int6/g32", "2": ("int4/g32", "int4/g32"), "3": "nf4/g32", "4": ("int8/row",) * 2}
    model = wb.convert(nn.Sequential(*(nn.Linear(64, 64) for _ in recipe)).to(device), recipe)
    costs = wb.layers(model).emulated
    assert ("whole weight" in costs[1], "quantizes x" in costs[2]) == (True, True)
    assert "2 of 5 converted layers are emulated" in caplog.text
    for layer, cost in zip(model, costs, strict=True):
        layer(torch.randn(2, 64, device=device))
        assert wb.last_choice().ours == (not cost)
