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
