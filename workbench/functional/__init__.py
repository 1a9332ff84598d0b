"""The public calls on tensors."""

from .dispatch import last_choice
from .fused_attention import attention
from .gram_matrix import gram
from .norms import rms_norm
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
    "rms_norm",
]
