"""Reads the quantized checkpoints of other tools, and writes ones that they load."""

from .loader import load
from .reader import read_weights
from .saver import save

__all__ = ["load", "read_weights", "save"]
