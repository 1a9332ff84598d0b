"""MX, NVFP4 and W4A8, in files that their makers' libraries write or read."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.support.checkpoints import DOWN, TOKENS, edit_config, edit_tensors, logits, same_bits, small_model, write
from tests.support.models import error

MODELOPT = Path(__file__).with_name("modelopt")


@pytest.mark.parametrize(
    ("name", "x", "weight"),
    [
        ("fp8", "e4m3/tensor", "e4m3/tensor"),
        ("fp8-row", "e4m3/row", "e4m3/row"),
        ("nvfp4", "nvfp4", "nvfp4"),
        ("nvfp4-weights", None, "nvfp4"),
    ],
)
def test_modelopt(name, x, weight, tmp_path):
    loaded = wb.load(MODELOPT / name, dtype=torch.float32)
    layer, original = loaded.get_submodule(DOWN), load_file(MODELOPT / "original.safetensors")["logits"]
    assert (layer.x_format, layer.format) == (x, weight)
    differences = layer.weight.dequantize() - load_file(MODELOPT / name / "expected.safetensors")[DOWN]
    assert (differences.abs() < 1e-7).float().mean() > (0.97 if "fp8" in name else 0.9999)  # its FP8 divides in bf16
    assert error(logits(loaded), original) < (0.05 if "fp8" in name else 0.15)
    with warnings.catch_warnings(action="ignore"):
        wb.save(loaded, tmp_path)
    assert torch.equal(logits(wb.load(tmp_path)), logits(loaded))


def test_modelopt_s_own_file_is_enough_and_may_mix_formats(tmp_path):
    config = json.loads((MODELOPT / "nvfp4" / "config.json").read_text()) | {"quantization_config": None}
    fp8, fp4 = (load_file(MODELOPT / name / "model.safetensors") for name in ("fp8", "nvfp4"))
    tensors = {name: each for name, each in fp4.items() if "mlp" in name}
    write(tmp_path, tensors | {name: each for name, each in fp8.items() if "mlp" not in name}, **config)
    by_layer = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.0.self_attn": {"quant_algo": "FP8"}}

    def said(**quantization):
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
        return tmp_path

    table = wb.layers(wb.load(said(quant_algo="MIXED_PRECISION", quantized_layers=by_layer)))
    assert list(table.weight[:7]) == ["e4m3/tensor"] * 4 + ["nvfp4"] * 3
    with pytest.raises(ValueError, match="quant_algo is 'nvfp4_awq'"):
        wb.load(said(quant_algo="NVFP4_AWQ"))
    with pytest.raises(ValueError, match=r"k_proj\.weight has dtype torch\.float8"):
        wb.load(said(quant_algo="NVFP4"))


def by_compressed_tensors(preset, folder):
    """Writes a model with its library's own steps. Gives it as that library runs it."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = small_model(hidden_size=128, intermediate_size=256, initializer_range=0.1)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        arguments, second = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = second = generate_gparam(torch.tensor(-0.6), torch.tensor(0.6))
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data = generate_gparam(torch.tensor(-40.0), torch.tensor(40.0))
        groups = layer.weight.detach().unflatten(1, (-1, arguments.group_size))
        layer.weight_scale.data = calculate_qparams(groups.amin(2), groups.amax(2), arguments, second)[0].float()
    run = copy.deepcopy(logits(model))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return run


@pytest.mark.parametrize(
    ("preset", "x", "weight", "bound"),
    [
        ("NVFP4A16", None, "nvfp4", 1e-5),
        ("NVFP4", "nvfp4", "nvfp4", 1e-5),
        ("MXFP4A16", None, "mxfp4", 1e-5),
        ("MXFP8", "mxfp8", "mxfp8", 0.1),  # its inputs' scales round to nearest, and OCP's down
        ("W4AFP8", "e4m3/row", "int4/g128", 1e-2),
        ("W4A8", "int8/row", "int4/g128", 0.05),  # its inputs' scales are 127.5 to our 127
    ],
)
def test_compressed_tensors(preset, x, weight, bound, tmp_path):
    right = by_compressed_tensors(preset, tmp_path)
    layer = (loaded := wb.load(tmp_path)).get_submodule(DOWN)
    assert (layer.x_format, layer.format) == (x, weight)
    assert error(logits(loaded), right) < bound


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_what_we_write_loads_here_bit_for_bit_and_in_transformers(format, method, tmp_path):
    model = small_model(dtype=torch.bfloat16, initializer_range=0.1)
    wb.convert(model, format, method=method, calibration=TOKENS if method == "gptq" else None)
    with warnings.catch_warnings(action="ignore"):
        loaders = wb.save(model, tmp_path).loaders
    assert (loaders["transformers"], bool(loaders["vLLM"])) == ("", format == "mxfp8")
    state = wb.load(tmp_path).state_dict()
    assert all(same_bits(each, state[name]) for name, each in model.state_dict().items())
    assert error(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.02


def test_second_scales_that_a_server_would_misread_are_not_written(tmp_path):
    model = wb.convert(wb.convert(small_model(), {"gate_proj": "nvfp4"}), {"up_proj": "nvfp4"})
    with pytest.raises(ValueError, match="differ in their second scales"):
        wb.save(model, tmp_path)


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "initializer_range": 0.1}


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, stored = small_model("gpt_oss", **EXPERTS), {}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            blocks = torch.randint(256, (4, stack.shape[2], stack.shape[1] // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            stored[name] = stack.data
    loaded = wb.load(write(tmp_path, stored, {"quant_method": "mxfp4"}, **model.config.to_dict()))
    assert error(logits(loaded), logits(model)) < 1e-5
    assert set(wb.layers(loaded).query("skipped == ''").weight) == {"mxfp4"}
    edit_tensors(tmp_path, {(name := "model.layers.0.mlp.experts.down_proj_scales"): stored[name][..., :2]})
    with pytest.raises(ValueError, match="down_proj_scales has shape"):
        wb.load(tmp_path)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match="_blocks is part of a quantized weight"):
        wb.load(tmp_path)


@pytest.mark.parametrize("calibration", [None, TOKENS], ids=["rtn", "gptq"])
def test_each_expert_keeps_its_own_second_scale(calibration, tmp_path):
    model = small_model("qwen3_moe", num_experts=4, moe_intermediate_size=32, **EXPERTS)
    model.model.layers[0].mlp.experts.down_proj.data[1] *= 1e-4
    right = copy.deepcopy(model.model.layers[0].mlp.experts.down_proj.data[1])
    wb.convert(model, {"experts": "nvfp4"}, calibration=calibration)
    assert error(model.model.layers[0].mlp.experts.down_proj.weight.dequantize()[1], right) < 0.3
    with warnings.catch_warnings(action="ignore"):
        wb.save(model, tmp_path)
    (loaded := wb.load(tmp_path)).load_state_dict(model.state_dict())
    assert torch.equal(logits(wb.load(tmp_path)), logits(model))
    assert torch.equal(logits(loaded), logits(model))
