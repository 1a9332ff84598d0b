"""Searches configurations, remembers the winners, and chooses one for each call."""

from .browse import recorded, resources, source
from .search import compare, sweep, tune

__all__ = ["compare", "recorded", "resources", "source", "sweep", "tune"]
