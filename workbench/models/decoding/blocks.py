"""What a family says of each of its blocks."""

from typing import Any, NamedTuple

import torch
from torch import nn


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float

    @classmethod
    def of(cls, module: Any) -> "Norm":
        return cls(module.weight.detach(), float(module.variance_epsilon))


class Gated(NamedTuple):
    """down(activation(gate(x)) · up(x))."""

    gate: Any  # a linear layer, converted or not, like the others
    up: Any
    activation: nn.Module
    down: Any


class Routed(NamedTuple):
    """The `chosen` experts with the router's largest logits, weighted by their softmax."""

    router: Any  # with a weight, and perhaps a bias
    chosen: int
    normalized: bool  # the softmax is over the chosen alone
    experts: Any


class Block(NamedTuple):
    """stream += out(attention(qkv(norm(stream)))), and then stream += mlp(norm(stream))."""

    attention_norm: Norm
    qkv: tuple[Any, Any, Any]
    out: Any
    head_size: int
    scale: float  # of the scores
    mlp_norm: Norm
    mlp: Gated | Routed
    window: int | None = None  # tokens that one sees, with itself
    head_norms: tuple[Norm, Norm] | None = None  # of each head of queries and of keys, before the rotation
    whole_norms: tuple[Norm, Norm] | None = None  # of all those heads together
    sinks: torch.Tensor | None = None  # for each head, one more score, which has no value
