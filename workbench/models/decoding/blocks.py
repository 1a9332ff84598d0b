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


class Block(NamedTuple):
    """stream += out(attention(qkv(norm(stream)))), and then stream += down(activation(gate(x)) · up(x)) of its norm."""

    attention_norm: Norm
    qkv: tuple[Any, Any, Any]  # linear layers, converted or not, like the others
    out: Any
    head_size: int
    scale: float  # of the scores
    mlp_norm: Norm
    gate_up: tuple[Any, Any]
    activation: nn.Module
    down: Any
    window: int | None = None  # tokens that one sees, with itself
    head_norms: tuple[Norm, Norm] | None = None  # of queries and keys, before the rotation
