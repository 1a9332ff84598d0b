"""Qwen2: Llama with a sliding window in some layers."""

from typing import Any

from ..blocks import Block, Routed
from . import llama

MODEL = "Qwen2ForCausalLM"


def block(layer: Any, routed: Routed | None = None) -> Block:
    return llama.block(layer, routed)._replace(window=layer.self_attn.sliding_window)
