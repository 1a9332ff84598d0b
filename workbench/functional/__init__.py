"""The public calls on tensors."""

from .dispatch import last_choice
from .fused_attention import attention
from .gram_matrix import gram
from .products import gated_linear, linear, matmul
from .qtensor import QTensor
from .quantizer import quantize

__all__ = [
    "QTensor",
    "attention",
    "gated_linear",
    "gram",
    "last_choice",
    "linear",
    "matmul",
    "quantize",
]
