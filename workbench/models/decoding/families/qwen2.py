"""Qwen2: Llama with a sliding window in some layers."""

from typing import Any

from ..blocks import Block
from . import llama

MODEL = "Qwen2ForCausalLM"


def block(layer: Any) -> Block:
    return llama.block(layer)._replace(window=layer.self_attn.sliding_window)
