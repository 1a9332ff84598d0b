"""Sends the user's Python and Triton functions to another process.

A function from a notebook's cell has no file to import, so it is sent whole.
"""

import io
import pickle
from typing import Any

import cloudpickle


def is_triton(value: object) -> bool:
    """A `triton.jit` function, or a decorator around one."""
    return type(value).__module__.startswith("triton") and hasattr(type(value), "run")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_triton(value):
            from .triton import private

            if private.is_plain_jit(value):
                return private.reduced(value)
        return super().reducer_override(value)


def packed(value: Any, name: str) -> bytes:
    """For `pickle.loads` in another process."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise TypeError(
            f"{name} runs in a worker process, and uses something that cannot be sent there ({error}); "
            "make that inside the function"
        ) from error
    return file.getvalue()
