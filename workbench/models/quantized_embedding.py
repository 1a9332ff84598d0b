"""The layer that takes an embedding's place. It dequantizes only the rows that are looked up."""

from typing import Any

import torch
from torch import nn

from ..formats import parse
from ..formats.reference import Quantized
from ..functional import QTensor
from .quantized_layer import QuantizedLayer


def gain_of(embedding: Any) -> float:
    """Gemma's and BART's multiply what they look up."""
    return float(getattr(embedding, "embed_scale", 1.0))


def lookup_obstacle(embedding: Any) -> str:
    if embedding.max_norm is not None:
        return "it has a max_norm"
    if type(embedding).forward is nn.Embedding.forward or hasattr(embedding, "embed_scale"):
        return ""
    return f"{type(embedding).__name__} has a forward of its own"


def lookup_format_obstacle(format: str, x_format: str | None) -> str:
    if x_format:
        return "its input is token ids, which cannot be quantized"
    return "" if (form := parse(format)).per_tensor or form.block_rows == 1 else "its blocks must lie within rows"


class QuantizedEmbedding(QuantizedLayer):
    def __init__(self, weight: QTensor, like: nn.Embedding) -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.gain = like.padding_idx, gain_of(like)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        form, held, ids = parse(self.format), self._buffers, input.flatten()

        def rows(part: Any) -> Any:
            is_shared = part is None or part.dim() < 2 or len(part) != self.num_embeddings
            return part if is_shared else part.view(torch.uint8).index_select(0, ids).view(part.dtype)

        parts = Quantized(*(rows(held[name]) for name in ("codes", "scales", "zeros", "tensor_scale")))
        found = QTensor(parts, form, self.dtype, torch.Size((len(ids), self.embedding_dim)), held["order"]).dequantize()
        return (found if self.gain == 1 else found * self.gain).view(*input.shape, self.embedding_dim)
