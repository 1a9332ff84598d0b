"""Mistral: Llama with one sliding window for all layers."""

from typing import Any

from ..blocks import Block
from . import llama

MODEL = "MistralForCausalLM"


def block(layer: Any) -> Block:
    return llama.block(layer)._replace(window=layer.self_attn.config.sliding_window)
