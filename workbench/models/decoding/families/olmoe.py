"""OLMoE: Llama with experts, and a norm over all of a token's queries, and over all of its keys."""

from typing import Any

from ..blocks import Block, Norm
from . import llama, qwen3_moe

MODEL = "OlmoeForCausalLM"
UNSUPPORTED = ("clip_qkv", "sliding_window")


def block(layer: Any) -> Block:
    norms = Norm.of(layer.self_attn.q_norm), Norm.of(layer.self_attn.k_norm)
    return llama.block(layer, qwen3_moe.routed(layer.mlp))._replace(whole_norms=norms)
