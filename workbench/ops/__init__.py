"""Each op's mathematics: inputs, a float64 reference, the tolerance, and counts of work.

A module here that has `SIGNATURES` is an op. Adding the file is all that it takes.
"""

import importlib
import pkgutil
from typing import cast

from .op import Expected, Op

_modules = [importlib.import_module(f".{found.name}", __name__) for found in pkgutil.iter_modules(__path__)]
OPS = {name: cast(Op, module) for module in _modules for name in getattr(module, "SIGNATURES", ())}

__all__ = ["OPS", "Expected", "Op"]
