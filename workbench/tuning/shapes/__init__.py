"""Where a workload's shapes come from: models' configurations, tables of shapes, and other tuners' files."""

from .reader import read_shapes
from .workload import Workload

__all__ = ["Workload", "read_shapes"]
