"""Searches configurations, remembers the winners, and chooses one for each call."""

from .browse import recorded, resources, source
from .definition import kernel
from .functions import sweep_function
from .search import compare, sweep, tune
from .shapes import read_shapes
from .tuned_tables import export_tuned, import_tuned

__all__ = [
    "compare",
    "export_tuned",
    "import_tuned",
    "kernel",
    "read_shapes",
    "recorded",
    "resources",
    "source",
    "sweep",
    "sweep_function",
    "tune",
]
