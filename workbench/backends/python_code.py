"""Sends the user's Python and Triton functions to another process.

A function from a notebook's cell has no file to import, so it is sent whole.
"""

import ast
import inspect
import io
import linecache
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle

from .binary import digest

JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")


def is_triton(value: object) -> bool:
    """A `triton.jit` function, or a decorator around one."""
    return type(value).__module__.startswith("triton") and hasattr(type(value), "run")


def _jit_again(kind: type, function: FunctionType, text: str, scope: dict[str, Any], options: dict[str, Any]) -> Any:
    """Triton reads a function's text from its file, so the text poses as one."""
    file = f"<{function.__name__} {digest(text)[:8]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    function.__code__ = function.__code__.replace(co_filename=file)
    function.__globals__.update(scope)
    return kind(function, **options)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not (is_triton(value) and inspect.isfunction(value.fn)):
            return super().reducer_override(value)
        function, module = value.fn, sys.modules.get(value.fn.__module__)
        if function.__module__ != "__main__" and getattr(module, function.__name__, None) is value:
            return getattr, (module, function.__name__)
        # Triton looks up the names in annotations too, which the bytecode does not mention.
        nodes = [node for arg in ast.walk(value.parse()) if isinstance(arg, ast.arg) for node in ast.walk(arg)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)} & function.__globals__.keys()
        scope = {name: function.__globals__[name] for name in sorted(names)}
        text = "\n" * (value.starting_line_number - 1) + "".join(value.raw_src)
        return _jit_again, (type(value), function, text, scope, {name: getattr(value, name) for name in JIT_OPTIONS})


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
