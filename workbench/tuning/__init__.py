"""Searches configurations, remembers the winners, and chooses one for each call."""

from .browse import recorded, resources
from .search import compare, sweep, tune

__all__ = ["compare", "recorded", "resources", "sweep", "tune"]
