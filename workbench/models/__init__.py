"""From a model to a faster model: convert, plan, report, and checkpoints."""

from . import methods
from .checkpoints import load, read_weights, save
from .conversion import convert, layers, restore
from .decoding import decoder, generate
from .planner import plan
from .reports import report

__all__ = [
    "convert",
    "decoder",
    "generate",
    "layers",
    "load",
    "methods",
    "plan",
    "read_weights",
    "report",
    "restore",
    "save",
]
