"""Qwen3: Qwen2 with normed queries and keys."""

from typing import Any

from ..blocks import Block, Norm, Routed
from . import qwen2

MODEL = "Qwen3ForCausalLM"


def block(layer: Any, routed: Routed | None = None) -> Block:
    norms = Norm.of(layer.self_attn.q_norm), Norm.of(layer.self_attn.k_norm)
    return qwen2.block(layer, routed)._replace(head_norms=norms)
