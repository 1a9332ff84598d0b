"""What a product multiplies, and what then happens to its sums."""

from typing import Any, NamedTuple

import torch

Tensors = list[torch.Tensor | None]


class Operand(NamedTuple):
    values: Any  # a tensor, once it has been checked: the values, or their codes as they are stored
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    order: torch.Tensor | None = None  # with act-order, the place along K of each stored code
    factors: torch.Tensor | None = None  # a second level of scales: one in all, or one for each row
    format: str = ""  # empty if it is not quantized
    stands_for: torch.dtype | None = None  # what it was quantized from, where it meets other codes
    length: int | None = None  # K, where it is a weight that goes with any x, and so may be packed

    def tensors(self) -> Tensors:
        return [self.values, self.scales, self.zeros, self.order, self.factors]


class Epilogue(NamedTuple):
    """activation(alpha · sums + bias + beta · residual), and if gated, times (up's sums + up_bias), over out_scale."""

    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    out_scale: torch.Tensor | None = None
    activation: str | None = None
    alpha: float = 1.0
    beta: float = 1.0

    def tensors(self) -> Tensors:
        return [self.bias, self.residual, self.up_bias, self.out_scale]
