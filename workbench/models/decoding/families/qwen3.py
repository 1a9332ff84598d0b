"""Qwen3: Qwen2 with normed queries and keys."""

from typing import Any

from ..blocks import Block, Norm
from . import qwen2

MODEL = "Qwen3ForCausalLM"


def block(layer: Any) -> Block:
    return qwen2.block(layer)._replace(head_norms=(Norm.of(layer.self_attn.q_norm), Norm.of(layer.self_attn.k_norm)))
