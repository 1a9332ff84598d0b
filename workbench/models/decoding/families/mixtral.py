"""Mixtral: Mistral with experts."""

from typing import Any

from ..blocks import Block, Routed
from . import llama

MODEL = "MixtralForCausalLM"


def block(layer: Any) -> Block:
    mlp = Routed(layer.mlp.gate, layer.mlp.gate.top_k, True, layer.mlp.experts)
    return llama.block(layer, mlp)._replace(window=layer.self_attn.config.sliding_window)
