"""Qwen3 with experts in some layers, or in all."""

from typing import Any

from ..blocks import Block, Routed
from . import qwen3

MODEL = "Qwen3MoeForCausalLM"


def routed(mlp: Any) -> Routed:
    return Routed(mlp.gate, mlp.gate.top_k, bool(mlp.gate.norm_topk_prob), mlp.experts)


def block(layer: Any) -> Block:
    return qwen3.block(layer, routed(layer.mlp) if hasattr(layer.mlp, "experts") else None)
