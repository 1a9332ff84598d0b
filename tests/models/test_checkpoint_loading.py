import itertools
import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.support.checkpoints import (
    DOWN,
    REAL,
    TOKENS,
    edit_config,
    edit_tensors,
    gptq_tensors,
    integer_parts,
    logits,
    same_bits,
    small_model,
    write_gptq_model,
)
from workbench.models.fusion import problems
from workbench.models.quantized_linear import QuantizedLinear

transformers = pytest.importorskip("transformers")


def in_a_block(layer):
    return ".0." in layer


@pytest.fixture(autouse=True)
def without_compressed_tensors(monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)


@pytest.fixture
def folder(tmp_path):
    return write_gptq_model(tmp_path / "llama", small_model(), in_a_block)


def relative_error(found, expected):
    return float((found.cpu().double() - expected).norm() / expected.norm())


@pytest.mark.skipif(not REAL.is_dir(), reason="needs other projects' checkpoints")
@pytest.mark.parametrize("real", sorted(REAL.glob("*/")), ids=lambda real: real.name)
@torch.no_grad()
def test_real_checkpoints_run_on_our_kernels(real, device):
    model = wb.load(real, device=device)
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == 14
    for name, expected in load_file(real / "expected.safetensors").items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        assert same_bits(layer.weight.dequantize(torch.float32), expected)
        rows = TOKENS.numel()  # so that the whole model needs no further kernels compiled
        x = torch.randn(rows, expected.shape[1], generator=torch.Generator().manual_seed(0)).to(device, model.dtype)
        out = layer(x)
        assert wb.last_choice().ours == (device == "cuda" or layer.weight.format.startswith("int"))  # no FP8 on a CPU
        seen = wb.quantize(x, layer.x_format).dequantize(torch.float64) if layer.x_format else x.double()
        assert relative_error(out, seen.cpu() @ expected.double().T) < torch.finfo(model.dtype).eps
    assert logits(model).isfinite().all()


@pytest.mark.skipif(not REAL.is_dir(), reason="needs other projects' checkpoints")
def test_a_mixed_checkpoint_gives_each_layer_its_own_formats():
    model = wb.load(REAL / "ct-mixed-fp8-w4")
    layers = model.get_submodule("model.layers.1.self_attn.q_proj"), model.get_submodule(DOWN)
    assert [(each.x_format, each.weight.format) for each in layers] == [("e4m3/row", "e4m3/row"), (None, "int4/g32")]


@pytest.mark.parametrize(
    ("kind", "rename", "count"),
    [
        ("llama", lambda name: name, 7),
        ("gpt2", lambda name: name.removeprefix("transformer."), 4),  # as GPT-2's own checkpoint names them
        ("bloom", lambda name: name, 4),
    ],
)
def test_a_loaded_model_computes_what_its_weights_say(tmp_path, device, kind, rename, count):
    dense = small_model(kind, tie_word_embeddings=True)
    model = wb.load(write_gptq_model(tmp_path / kind, dense, in_a_block, rename), device=device)
    assert (type(model), model.training) == (type(dense), False)
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    assert [(layer.transposed, layer.weight.device.type) for layer in layers] == [(kind == "gpt2", device)] * count
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert relative_error(logits(model), logits(dense)) < 1e-5


def test_a_loaded_model_is_fused_and_generates_by_its_own_config(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}')
    model = wb.load(folder)
    assert sum(problem.gated for problem in problems(model, 1)) == 1
    assert model.generate(TOKENS).shape == (1, 9)


def test_dtype_changes_all_but_codes_and_scales(folder):
    model, stored = wb.load(folder, dtype=torch.bfloat16), wb.read_weights(folder)[f"{DOWN}.weight"]
    assert same_bits(model.get_submodule(DOWN).weight.scales, stored.scales)
    assert {each.dtype for each in (*model.parameters(), logits(model))} == {torch.bfloat16}


def test_no_quantized_weight_is_ever_held_dequantized(folder, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a dispatch mode sees only its own thread
    sizes = set()

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and result.is_cpu:
                sizes.add(result.untyped_storage().nbytes() // result.itemsize)
            return result

    with Sizes():
        wb.load(folder, dtype=torch.bfloat16)
    assert 64 * 64 in sizes  # the embedding
    assert 64 * 96 not in sizes


def test_a_bias_that_the_model_lacks_must_be_zeros(folder):
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(64)})
    assert wb.load(folder).get_submodule(DOWN).bias is None
    edit_tensors(folder, {f"{DOWN}.bias": torch.ones(64)})
    with pytest.raises(ValueError, match=f"{DOWN}.bias is not 0"):
        wb.load(folder)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"model.norm.weight": None}, {}, "model.norm.weight is missing"),
        ({"model.norm.weight": torch.ones(3)}, {}, "model.norm.weight has shape [3]; by config.json it must be [64]"),
        ({}, {"intermediate_size": 128}, f"{DOWN}.weight has shape [64, 96]; by config.json it must be [64, 128]"),
        ({}, {"num_hidden_layers": 0}, f"{DOWN}.weight has no place in the LlamaForCausalLM"),
        ({}, {"hidden_size": "wide"}, "config.json describes no model"),
    ],
)
def test_what_disagrees_with_the_config_is_named(folder, tensors, config, message):
    edit_tensors(folder, tensors)
    edit_config(folder, **config)
    with pytest.raises(ValueError, match=re.escape(message)):
        wb.load(folder)


def test_gptq_experts_are_stacked_and_a_missing_one_is_named(tmp_path):
    model = small_model("mixtral", num_local_experts=2)
    folder = write_gptq_model(tmp_path / "moe", model, lambda layer: "self_attn" in layer)
    prefix = "model.layers.0.block_sparse_moe.experts"
    for expert, (name, n, k) in itertools.product("01", (("w1", 96, 64), ("w3", 96, 64), ("w2", 64, 96))):
        if (expert, name) == ("1", "w2"):
            with pytest.raises(ValueError, match=f"{prefix}.1.w2 is not, or is missing"):
                wb.load(folder)
        parts = integer_parts(4, n=n, k=k)[:2]
        edit_tensors(folder, gptq_tensors(f"{prefix}.{expert}.{name}", 4, *parts, torch.ones(n, k // 32).long()))
    stored, experts = wb.read_weights(folder), wb.load(folder).model.layers[0].mlp.experts
    assert torch.equal(experts.gate_up_proj.weight.dequantize()[1, 96:], stored[f"{prefix}.1.w3.weight"].dequantize())
    assert torch.equal(experts.down_proj.weight.dequantize()[1], stored[f"{prefix}.1.w2.weight"].dequantize())


def test_a_checkpoints_own_code_never_runs(folder):
    (folder / "own.py").write_text(f"open({json.dumps(str(folder / 'ran'))}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit_config(folder, architectures=["Model"], attn_implementation="no such attention")
    assert type(wb.load(folder)) is transformers.LlamaForCausalLM
    edit_config(folder, model_type="own")
    with pytest.raises(ValueError, match=r"model_type is 'own'.* code is never run"):
        wb.load(folder)
    assert not (folder / "ran").exists()


def test_bad_arguments_are_named(folder):
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        wb.load(folder, dtype=torch.int8)
    with pytest.raises(ValueError, match="device is 'auto'"):
        wb.load(folder, device="auto")
