import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.models.texts import USUAL_MODEL, tokenizer_of


class Letters:
    """A tokenizer with 64 tokens, one for each character."""

    def __call__(self, text, return_tensors=None, **_):
        ids = [ord(each) % 64 for each in text]
        return {"input_ids": torch.tensor([ids]) if return_tensors else ids}

    def decode(self, ids):
        return "".join(chr(64 + each) for each in ids)


def by_bits(model, keys, batch):
    """Made-up times for layers too small to gain anything: one microsecond a bit."""
    times = dict.fromkeys(keys.values(), 0.0)
    for layer, key in keys.items():
        times[key] += int(getattr(layer, "format", "int32")[3:].partition("/")[0])
    return times


def stack(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*[part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), nn.Tanh())][:-1])


def error(found, right):
    return float((found.detach().double() - right.detach().double()).norm() / right.detach().double().norm())


def formats(model):
    return {row.layer: (row.x, row.weight) for row in wb.layers(model).itertuples()}


def dequantized(model, format):
    """A copy in plain PyTorch, with the weights that converting should give."""
    twin = copy.deepcopy(model)
    for name, layer in twin.named_modules():
        if type(layer).__name__ in ("Linear", "Conv1D") and name != "lm_head":
            weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
            weight.copy_(wb.quantize(weight, format).dequantize())
    return twin


def real_model():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(USUAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{USUAL_MODEL} cannot be downloaded: {type(error).__name__}")


def first_blocks(folder):
    """The usual model cut to two blocks, which saves minutes."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model(), num_hidden_layers=2)
    model.save_pretrained(folder)
    tokenizer_of(model).save_pretrained(folder)
    return str(folder)


def other_model(kind):
    """One that is no causal language model, and four inputs for it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    if kind == "vision":
        config = transformers.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=5, initializer_range=0.2)
        made, inputs = transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(4, 3, 16, 16)}
    elif kind == "encoder":
        config = transformers.BertConfig(**sizes, vocab_size=64, initializer_range=0.2)
        made, inputs = transformers.BertModel(config), {"input_ids": torch.randint(64, (4, 12))}
    else:
        parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
        sizes = {f"{side}_{name}": each for side in ("encoder", "decoder") for name, each in parts.items()}
        sizes |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
        sizes |= {"begin_suppress_tokens": None, "max_source_positions": 150, "num_mel_bins": 8, "init_std": 0.2}
        made = transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(vocab_size=64, d_model=64, **sizes)
        )
        inputs = {"input_features": torch.randn(4, 8, 300)}
    return made.eval(), [{name: each[row, None] for name, each in inputs.items()} for row in range(4)]
