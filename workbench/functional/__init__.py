"""The public calls on tensors."""

from .batch_norms import batch_norm
from .dispatch import last_choice
from .experts import moe
from .fused_attention import attention
from .gram_matrix import gram
from .grouped import grouped_linear
from .norms import rms_norm
from .products import gated_linear, linear, matmul
from .qtensor import QTensor
from .quantizer import quantize
from .sparse import solve_triangular

__all__ = [
    "QTensor",
    "attention",
    "batch_norm",
    "gated_linear",
    "gram",
    "grouped_linear",
    "last_choice",
    "linear",
    "matmul",
    "moe",
    "quantize",
    "rms_norm",
    "solve_triangular",
]
