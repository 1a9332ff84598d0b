"""Runs Triton kernels on CPU tensors, in Triton's interpreter. That says whether they are right, and nothing of speed.

The interpreter is switched on for one call at a time, so the same process can also compile.
"""

from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from ...core import Launch, TensorMap
from .private import interpreting


def _interpret(launch: Launch, *values: Any) -> None:
    args = [
        TensorDescriptor.from_tensor(value, list(given.box)) if isinstance(given, TensorMap) else value
        for given, value in zip(launch.args, values, strict=True)
    ]
    with interpreting():
        launch.function[launch.grid](*args, **launch.constants)


def interpreted(launch: Launch) -> Launch:
    """A Triton launch as a plain Python one."""
    values = (each.tensor if isinstance(each, TensorMap) else each for each in launch.args)
    return Launch(_interpret, (), (launch, *values))
