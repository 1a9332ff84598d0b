"""The user's Python and Triton functions: what they reach, whether they have changed, and how they travel.

A function from a notebook's cell has no file that another process could import, so it is sent whole.
"""

import ast
import inspect
import io
import linecache
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch

from .binary import digest

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
LIBRARIES = {*sys.stdlib_module_names, "cupy", "numpy", "torch", "triton", "workbench"} - {
    "__main__"
}  # not looked into
JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")


def is_triton(value: object) -> bool:
    """A `triton.jit` function, or a decorator around one."""
    return type(value).__module__.startswith("triton") and hasattr(type(value), "run")


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def named_by(function: FunctionType) -> Iterator[Any]:
    """What a function closes over, and the globals that it names, directly or as a module's attribute."""
    names, scope = [name for code in _codes(function.__code__) for name in code.co_names], function.__globals__
    values = [scope[name] for name in names if name in scope]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    for value in values:
        if not isinstance(value, ModuleType):
            yield value
        elif not _is_library(value.__name__) or value.__name__.startswith("workbench.kernels"):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return [] if _is_library(value.__module__) else [*named_by(value), value.__defaults__, value.__kwdefaults__]
    if is_triton(value):
        return [value.fn]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, tuple | list | dict):
        return list(value.values() if isinstance(value, dict) else value)
    kind = value if isinstance(value, type) else type(value)
    if _is_library(kind.__module__):
        return []
    # An object of the user's, or a class such as an autograd.Function.
    members = [getattr(member, "__func__", member) for member in vars(kind).values()]
    methods = [each for each in members if isinstance(each, FunctionType)]
    return [*methods, *({} if value is kind else getattr(value, "__dict__", {})).values()]


def reachable(*roots: Any) -> list[Any]:
    """The roots, and all that they name in turn."""
    found, seen = list(roots), set(map(id, roots))
    for value in found:
        for part in _parts(value):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def _essence(value: Any) -> object:
    if isinstance(value, FunctionType):
        return value.__qualname__, [
            (code.co_code, code.co_names, [_essence(each) for each in code.co_consts])
            for code in _codes(value.__code__)
        ]
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, tuple | list):
        return [_essence(each) for each in value if not isinstance(each, tuple | list | dict)]
    if isinstance(value, dict):
        return [(_essence(key), _essence(each)) for key, each in value.items() if not isinstance(each, list | dict)]
    if isinstance(value, int | float | str | bytes | torch.dtype) or type(value).__module__ == "triton.language.core":
        return repr(value)
    if isinstance(source := getattr(value, "code", None), str):  # a CuPy kernel
        return source
    return getattr(value, "__qualname__", type(value).__qualname__)


def code_digest(*roots: Any) -> str:
    """Changes with the code and constants that these functions reach, and not with comments, files or lines."""
    return digest([_essence(value) for value in reachable(*roots)])


def is_edited_since(time: float) -> bool:
    """Whether a module of the user's, among those loaded here, has been written to since then."""
    modules = [each for name, each in list(sys.modules.items()) if not name.startswith("torch.")]
    files = [str(vars(module).get("__file__")) for module in modules if type(module) is ModuleType]
    # Triton's launchers and Inductor's kernels are new modules too, but no worker holds an old copy of them.
    paths = [Path(file) for file in files if file.endswith(".py") and not file.startswith(INSTALLED)]
    return any(path.exists() and path.stat().st_mtime >= time for path in paths)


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
