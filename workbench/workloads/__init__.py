"""Where shapes come from: models' configurations, tables of shapes, other tuners' files, and running code."""

from .reader import read_shapes
from .workload import Workload

__all__ = ["Workload", "read_shapes"]
