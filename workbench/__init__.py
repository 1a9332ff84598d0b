"""A workbench for GEMM: fast kernels, and measurements that say which one to use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import explore, fp8, gptq
    from .analysis import precision, simulate, source, timeline
    from .backends.triton.private import mark
    from .core import Launch, Problem, Space, Trial
    from .formats import codebook
    from .functional import (
        QTensor,
        attention,
        batch_norm,
        gated_linear,
        gram,
        grouped_linear,
        last_choice,
        linear,
        matmul,
        moe,
        quantize,
        rms_norm,
        solve_triangular,
    )
    from .models import convert, decoder, generate, layers, load, methods, plan, read_weights, report, restore, save
    from .ops.definition import op
    from .selection.definition import kernel
    from .tuning import compare, export_tuned, import_tuned, recorded, resources, sweep, sweep_function, tune
    from .workloads import read_shapes
    from .workloads.recorder import record_shapes

__all__ = [
    "Launch",
    "Problem",
    "QTensor",
    "Space",
    "Trial",
    "attention",
    "batch_norm",
    "codebook",
    "compare",
    "convert",
    "decoder",
    "explore",
    "export_tuned",
    "fp8",
    "gated_linear",
    "generate",
    "gptq",
    "gram",
    "grouped_linear",
    "import_tuned",
    "kernel",
    "last_choice",
    "layers",
    "linear",
    "load",
    "mark",
    "matmul",
    "methods",
    "moe",
    "op",
    "plan",
    "precision",
    "quantize",
    "read_shapes",
    "read_weights",
    "record_shapes",
    "recorded",
    "report",
    "resources",
    "restore",
    "rms_norm",
    "save",
    "simulate",
    "solve_triangular",
    "source",
    "sweep",
    "sweep_function",
    "timeline",
    "tune",
]

_HOMES = {
    "analysis": ("precision", "simulate", "source", "timeline"),
    "backends.triton.private": ("mark",),
    "core": ("Launch", "Problem", "Space", "Trial"),
    "formats": ("codebook",),
    "functional": (
        "QTensor",
        "attention",
        "batch_norm",
        "gated_linear",
        "gram",
        "grouped_linear",
        "last_choice",
        "linear",
        "matmul",
        "moe",
        "quantize",
        "rms_norm",
        "solve_triangular",
    ),
    "ops.definition": ("op",),
    "selection.definition": ("kernel",),
    "workloads": ("read_shapes",),
    "workloads.recorder": ("record_shapes",),
    "models": (
        "convert",
        "decoder",
        "generate",
        "layers",
        "load",
        "methods",
        "plan",
        "read_weights",
        "report",
        "restore",
        "save",
    ),
    "tuning": (
        "compare",
        "export_tuned",
        "import_tuned",
        "recorded",
        "resources",
        "sweep",
        "sweep_function",
        "tune",
    ),
}


def __getattr__(name: str) -> Any:
    """Loads a name when it is first used, so that the import itself costs nothing."""
    if name in __all__:
        importlib.import_module(".ops", __name__)  # registers those that a Problem may name
    if name in ("explore", "fp8", "gptq"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
