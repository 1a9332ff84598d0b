"""Searches configurations, and stores the winners."""

from .browse import recorded, resources
from .functions import sweep_function
from .search import compare, sweep, tune
from .tuned_tables import export_tuned, import_tuned

__all__ = [
    "compare",
    "export_tuned",
    "import_tuned",
    "recorded",
    "resources",
    "sweep",
    "sweep_function",
    "tune",
]
