"""A workbench for GEMM: fast kernels, and measurements that say which one to use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import explore
    from .core import Problem, Space, Trial
    from .functional import last_choice, linear, matmul
    from .tuning import compare, recorded, resources, sweep, tune

__all__ = [
    "Problem",
    "Space",
    "Trial",
    "compare",
    "explore",
    "last_choice",
    "linear",
    "matmul",
    "recorded",
    "resources",
    "sweep",
    "tune",
]

_HOMES = {
    "core": ("Problem", "Space", "Trial"),
    "functional": ("last_choice", "linear", "matmul"),
    "tuning": ("compare", "recorded", "resources", "sweep", "tune"),
}


def __getattr__(name: str) -> Any:
    """Loads a name when it is first used, so that the import itself costs nothing."""
    if name == "explore":
        return importlib.import_module(".explore", __name__)
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
