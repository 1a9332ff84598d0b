"""Each op's mathematics: inputs, a float64 reference, the tolerance, and counts of work."""

from . import linear
from .op import Expected, Op

OPS: dict[str, Op] = {"linear": linear}

__all__ = ["OPS", "Expected", "Op"]
