"""Searches configurations, remembers the winners, and chooses one for each call."""

from .browse import recorded, resources, source
from .search import compare, sweep, tune
from .shapes import read_shapes
from .tuned_tables import export_tuned, import_tuned

__all__ = ["compare", "export_tuned", "import_tuned", "read_shapes", "recorded", "resources", "source", "sweep", "tune"]
