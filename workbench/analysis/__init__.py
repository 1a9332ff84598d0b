"""Studies of error. They return tables, and draw nothing."""

from .study import Precision, precision
from .tensor_cores import simulate

__all__ = ["Precision", "precision", "simulate"]
