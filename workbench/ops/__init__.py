"""Each op's mathematics: inputs, a float64 reference, the tolerance, and counts of work."""

from . import linear, quantize
from .op import Expected, Op

OPS: dict[str, Op] = {"linear": linear, "gated_linear": linear, "quantize": quantize, "dequantize": quantize}

__all__ = ["OPS", "Expected", "Op"]
