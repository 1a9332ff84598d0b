"""The public calls on tensors."""

from .calls import last_choice
from .products import gated_linear, linear, matmul
from .qtensor import QTensor
from .quantizer import quantize
from .recorder import record_shapes

__all__ = ["QTensor", "gated_linear", "last_choice", "linear", "matmul", "quantize", "record_shapes"]
