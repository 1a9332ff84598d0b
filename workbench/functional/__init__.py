"""wb.matmul and wb.linear."""

from .eager import last_choice
from .products import linear, matmul

__all__ = ["last_choice", "linear", "matmul"]
