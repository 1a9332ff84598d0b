"""Triton function to cubin, ahead of time. It needs no GPU, and no C compiler.

Arguments are specialized as Triton's JIT does it: None and 1 become constants, and alignment is passed
on as a hint. A launch's plan is made for its exact sizes and alignment, so the hints always hold.
"""

import ast
import inspect
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from ...core import CompileError, Launch, Machine, Resources, TensorMap, Tiling
from ..binary import Binary, Listing, digest, disassembled, usage
from ..compiler import check_fits, resources_of
from ..marks import COMMENT, Mark, instrumented
from ..reach import named_by
from . import private
from .private import TYPES, Request

OPTIONS = ("num_warps", "num_stages", "maxnreg")

Place = tuple[int, ...]  # a parameter's index, then its indices within tuples


@dataclass
class Specialization:
    gluon: bool  # whose kernels name their own layouts
    signature: dict[str, Any] = field(default_factory=dict)
    constants: dict[Place, Any] = field(default_factory=dict)
    hints: dict[Place, list[list[Any]]] = field(default_factory=dict)
    passed: list[Any] = field(default_factory=list)  # what is left to pass at run time, flattened

    def add(self, place: Place, value: Any, specialize: bool) -> Any:
        """Returns the value's type in Triton's words."""
        if isinstance(value, tuple):
            return tuple(self.add((*place, index), member, specialize) for index, member in enumerate(value))
        if value is None or (specialize and isinstance(value, int) and value == 1):
            self.constants[place] = value
            return "constexpr"
        self.passed.append(value)
        if isinstance(value, TensorMap):
            layout = f",{private.shared_layout(value.box, value.tensor.dtype)}" if self.gluon else ""
            return f"tensordesc<{TYPES[value.tensor.dtype]}{list(value.box)}{layout}>"
        if isinstance(value, float):
            return "fp32"
        is_tensor = isinstance(value, torch.Tensor)
        alignment = math.gcd(value.data_ptr() if is_tensor else value, 16)
        if specialize and alignment >= (16 if is_tensor else 4):
            self.hints[place] = [["tt.divisibility", alignment]]
        if is_tensor:
            return f"*{TYPES[value.dtype]}"
        return "i32" if abs(value) < 2**31 else "i64"


@lru_cache(maxsize=16)  # a plan asks for each launch's several times
def _specialize(launch: Launch) -> Specialization:
    result, args = Specialization(private.is_gluon(launch.function)), iter(launch.args)
    parameters = private.parameters(launch.function)
    if (wanted := sum(not parameter.is_constant for parameter in parameters)) != len(launch.args):
        raise CompileError(f"{launch.function.__name__} takes {wanted} arguments, and got {len(launch.args)}")
    for index, (name, is_constant, specialize, default) in enumerate(parameters):
        if not is_constant:
            result.signature[name] = result.add((index,), next(args), specialize)
        elif name in launch.constants or default is not inspect.Parameter.empty:
            result.signature[name] = "constexpr"
            result.constants[(index,)] = launch.constants.get(name, default)
        else:
            raise CompileError(f"{launch.function.__name__} got no value for its constexpr {name}")
    return result


def _options(launch: Launch) -> dict[str, Any]:
    return {name: launch.constants[name] for name in OPTIONS if name in launch.constants}


@dataclass
class _Unmarker(ast.NodeTransformer):
    names: tuple[str, ...]

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Call) and ast.unparse(node.value.func) in self.names else node


@cache
def _without_comments(text: str, marks: tuple[str, ...]) -> str:
    return ast.unparse(_Unmarker(marks).visit(ast.parse(text)))


def _names_of_mark(function: Any) -> tuple[str, ...]:
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    packages = [name for name, each in named.items() if inspect.ismodule(each) and each.__name__ == "workbench"]
    return *(name for name, each in named.items() if each is private.mark), *(f"{name}.mark" for name in packages)


def _code_digest(function: Any, marked: bool) -> str:
    """Not cached: in a notebook, what a function names may be defined anew at any time."""
    # Triton's own cache key differs between processes, and changes with comments and line numbers.
    marks = () if marked else _names_of_mark(private.wrapped_by(function))
    parts = [_without_comments(private.source_of(function), marks), *["marked"] * marked]
    for value in named_by(private.wrapped_by(function)):
        if isinstance(value, triton.JITFunction) and value is not function:
            parts.append(_code_digest(value, marked))
        elif isinstance(value, tl.constexpr | tl.dtype | int | float | str):
            parts.append(repr(value))
    return digest(parts)


_our_code_digest = cache(_code_digest)


def identity(launch: Launch, machine: Machine) -> str:
    made = _specialize(launch)
    is_ours = launch.function.__module__.startswith("workbench.")
    code = (_our_code_digest if is_ours else _code_digest)(launch.function, launch.marked)
    return digest(code, made.signature, made.constants, made.hints, _options(launch), machine.arch)


def version() -> str:
    return f"Triton {triton.__version__} {os.environ.get('TRITON_PTXAS_PATH', '')}"


def _request(launch: Launch) -> Request:
    made = _specialize(launch)
    return Request(launch.function, made.signature, made.constants, made.hints, _options(launch))


def build(launch: Launch, machine: Machine) -> Binary:
    with private.marking() if launch.marked else nullcontext():
        return binary_of(_request(launch), machine, allow_scratch=False)


def listing(launch: Launch, machine: Machine) -> Listing:
    with private.afresh():
        made = private.compile_for(_request(launch), machine.arch)
    functions = [private.wrapped_by(launch.function)]
    for function in functions:
        called = [private.wrapped_by(each) for each in named_by(function) if isinstance(each, triton.JITFunction)]
        functions += [each for each in dict.fromkeys(called) if each not in functions]
    kept: dict[str, dict[int, str]] = {}
    for function in functions:
        lines, first = inspect.getsourcelines(function)
        kept.setdefault(function.__code__.co_filename, {}).update(enumerate(lines, first))
    # What else the files hold is left blank.
    files = {name: "".join(lines.get(at, "\n") for at in range(1, max(lines) + 1)) for name, lines in kept.items()}
    return Listing(made.stages | {"sass": disassembled(made.cubin, made.name)}, files)


def binary_of(request: Request, machine: Machine, allow_scratch: bool = True) -> Binary:
    made = private.compile_for(request, machine.arch)
    if made.scratch_bytes and not allow_scratch:
        raise CompileError("descriptors made on the device are not supported; sweep it with wb.sweep_function")
    cubin, ptx, found = made.cubin, made.stages["ptx"], tuple[Mark, ...]()
    if COMMENT in ptx:
        ptx, found = instrumented(ptx, made.name)
    if found or machine.card_arch:
        cubin = private.assembled(ptx, request.options, machine.binary_arch)
    used = usage(cubin, made.name, machine)
    return Binary(cubin, made.name, made.threads, made.shared_bytes, *used, made.boxes, marks=found)


def driver_args(launch: Launch, binary: Binary) -> list[Any]:
    """The compiled kernel's parameters. The launcher checks their number against the cubin's."""
    args: list[Any] = []
    boxes = iter(binary.boxes)
    for value in _specialize(launch).passed:
        if isinstance(value, TensorMap):
            args += [TensorMap(value.tensor, *next(boxes)), *value.tensor.shape, *value.tensor.stride()]
        else:
            args.append(value)
    return [*args, None, None]  # Triton's two scratch buffers, unused


def precompile(requests: Sequence[Request], machine: Machine) -> Resources | None:
    """Into Triton's cache, where another process's JIT finds them. Describes the largest kernel, but not its grid."""
    binaries = [binary_of(request, machine) for request in requests]
    for made in binaries:
        check_fits(made, machine)
    largest = max(binaries, key=lambda made: made.registers * made.threads, default=None)
    return resources_of(largest, Tiling(0, 0.0, 0), len(binaries), machine) if largest else None
