"""Each op's mathematics: inputs, a float64 reference, the tolerance, and counts of work.

A module here that has `SIGNATURES` is an op. Adding the file is all that it takes.
"""

import importlib
import pkgutil
from typing import cast

from ..core.signature import SIGNATURES
from .op import Expected, Op

__all__ = ["OPS", "Expected", "Op", "register"]

OPS: dict[str, Op] = {}


def register(module: object) -> None:
    for name, signature in getattr(module, "SIGNATURES", {}).items():
        OPS[name], SIGNATURES[name] = cast(Op, module), signature


for _found in pkgutil.iter_modules(__path__):
    register(importlib.import_module(f".{_found.name}", __name__))
