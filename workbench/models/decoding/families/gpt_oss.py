"""gpt-oss: experts with biases, attention sinks, and a sliding window in every other layer."""

from typing import Any

from ..blocks import Block, Routed
from . import qwen2

MODEL = "GptOssForCausalLM"


def block(layer: Any) -> Block:
    mlp = Routed(layer.mlp.router, layer.mlp.router.top_k, True, layer.mlp.experts)
    return qwen2.block(layer, mlp)._replace(sinks=layer.self_attn.sinks.detach())
