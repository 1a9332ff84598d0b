"""All that a user's function names, directly or in turn, and a digest that tells when any of it has changed."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .binary import digest
from .python_code import is_triton

# Not looked into.
LIBRARIES = {*sys.stdlib_module_names, "cupy", "numpy", "torch", "triton", "workbench"} - {"__main__"}


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def named_by(function: FunctionType) -> Iterator[Any]:
    """What a function closes over, and the globals that it names, directly or as a module's attribute."""
    names, scope = [name for code in _codes(function.__code__) for name in code.co_names], function.__globals__
    loaded = set(names)
    if not _is_library(function.__module__):  # it is pickled for a worker, without the namesakes of its attributes
        loaded = {name for code in _codes(function.__code__) for name in _globals_of(code)}
    values = [scope[name] for name in names if name in scope and name in loaded]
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
        from .triton.private import wrapped_by

        return [wrapped_by(value)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, type):  # autograd's `apply`, in newer torch
        return [value.__self__]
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
