"""Writes the folders beside it with nvidia-modelopt, which the tests do not install. These are by its release 0.49."""

from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import DOWN, TOKENS, logits, small_model

RECIPES = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-row": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "nvfp4-weights": mtq.W4A16_NVFP4_CFG,
}

for name, recipe in RECIPES.items():
    folder = Path(__file__).with_name(name)
    model = small_model(dtype=torch.bfloat16, hidden_size=32, intermediate_size=48, architectures=["LlamaForCausalLM"])
    save_file({"logits": logits(model)}, folder.with_name("original.safetensors"))  # seeds differ with torch's release
    layer = mtq.quantize(model, recipe, lambda model: model(TOKENS)).get_submodule(DOWN)
    shape, expected = layer.weight.shape, layer.weight_quantizer(layer.weight.float()) if "fp8" in name else None
    export_hf_checkpoint(model, export_dir=folder)
    if expected is None:
        stored = load_file(folder / "model.safetensors")
        codes, scale, second = (stored[f"{DOWN}.weight{part}"] for part in ("", "_scale", "_scale_2"))
        expected = NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=second, block_sizes={-1: 16}
        )
    save_file({DOWN: expected.detach()}, folder / "expected.safetensors")
    (folder / "generation_config.json").unlink()
