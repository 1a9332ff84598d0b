"""Llama, and SmolLM2."""

from typing import Any

from ..blocks import Block, Gated, Norm, Routed

MODEL = "LlamaForCausalLM"


def block(layer: Any, routed: Routed | None = None) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    return Block(
        attention_norm=Norm.of(layer.input_layernorm),
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        out=attention.o_proj,
        head_size=attention.head_dim,
        scale=attention.scaling,
        mlp_norm=Norm.of(layer.post_attention_layernorm),
        mlp=routed or Gated(mlp.gate_proj, mlp.up_proj, mlp.act_fn, mlp.down_proj),
    )
