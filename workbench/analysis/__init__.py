"""Studies of a format's error and of a kernel's code. They return tables, and draw nothing."""

from .code import source
from .study import Precision, precision
from .tensor_cores import simulate
from .timelines import timeline

__all__ = ["Precision", "precision", "simulate", "source", "timeline"]
