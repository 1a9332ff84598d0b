"""Finds the experts that transformers holds as one tensor for each projection."""

from typing import NamedTuple

import torch
from torch import nn

CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k", "num_selected_experts")


class Experts(NamedTuple):
    weights: torch.Tensor  # with the experts along its first axis
    bias: torch.Tensor | None
    n: int
    k: int

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + (0 if self.bias is None else self.bias.nbytes)


def experts_in(module: nn.Module) -> dict[str, Experts]:
    """Among the module's own parameters."""
    kind, found = type(module).__name__, {}
    is_transposed = getattr(module, "is_transposed", kind.startswith("Llama4"))  # whose are too, and do not say so
    for name, weights in module.named_parameters(recurse=False):
        if "Expert" in kind and weights.dim() == 3:
            n, k = weights.shape[:0:-1] if is_transposed else weights.shape[1:]
            found[name] = Experts(weights, getattr(module, f"{name}_bias", None), n, k)
    return found


def chosen_experts(config: object) -> int | None:
    """By each token."""
    return next((count for key in CHOSEN_EXPERTS if isinstance(count := getattr(config, key, None), int)), None)
