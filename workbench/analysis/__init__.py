"""Studies of error. They return tables, and draw nothing."""

from .study import Precision, precision

__all__ = ["Precision", "precision"]
