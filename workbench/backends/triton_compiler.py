"""Triton function to cubin, ahead of time. It needs no GPU, and no C compiler.

Arguments are specialized as Triton's JIT does it: None and 1 become constants, and alignment is passed
on as a hint. A launch's plan is made for its exact sizes and alignment, so the hints always hold.
"""

import ast
import math
import os
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..core import CompileError, Launch, Machine, TensorMap
from ..formats import STORAGE_NAMES
from .binary import Binary, digest, usage
from .reach import named_by

OPTIONS = ("num_warps", "num_stages", "maxnreg")
FIXED_OPTIONS = {"enable_fp_fusion": True}  # Triton's own default depends on its version, and it changes last bits
TYPES = STORAGE_NAMES | {
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
SWIZZLE_BYTES = (0, 32, 64, 128)  # by the driver's code for them

Place = tuple[int, ...]  # a parameter's index, then its indices within tuples


def _shared_layout(tensor_map: TensorMap) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout.get_default_for(list(tensor_map.box), tl.dtype(TYPES[tensor_map.tensor.dtype]))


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
            layout = f",{_shared_layout(value)!r}" if self.gluon else ""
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


def _specialize(launch: Launch) -> Specialization:
    result, args = Specialization(launch.function.is_gluon()), iter(launch.args)
    parameters = launch.function.params
    if (wanted := sum(not parameter.is_constexpr for parameter in parameters)) != len(launch.args):
        raise CompileError(f"{launch.function.__name__} takes {wanted} arguments, and got {len(launch.args)}")
    for index, parameter in enumerate(parameters):
        if not parameter.is_constexpr:
            result.signature[parameter.name] = result.add((index,), next(args), not parameter.do_not_specialize)
        elif parameter.name in launch.constants or parameter.has_default:
            result.signature[parameter.name] = "constexpr"
            result.constants[(index,)] = launch.constants.get(parameter.name, parameter.default)
        else:
            raise CompileError(f"{launch.function.__name__} got no value for its constexpr {parameter.name}")
    return result


def _options(launch: Launch) -> dict[str, Any]:
    return {name: launch.constants[name] for name in OPTIONS if name in launch.constants}


def _devices_named_by(function: Any) -> list[Any]:
    return [each for each in named_by(function.fn) if isinstance(each, triton.JITFunction) and each is not function]


@cache
def _without_comments(text: str) -> str:
    return ast.unparse(ast.parse(text))


def _code_digest(function: Any) -> str:
    """Not cached: in a notebook, what a function names may be defined anew at any time."""
    # Triton's own cache key differs between processes, and changes with comments and line numbers.
    parts = [_without_comments(function.src)]
    for value in named_by(function.fn):
        if isinstance(value, triton.JITFunction) and value is not function:
            parts.append(_code_digest(value))
        elif isinstance(value, tl.constexpr | tl.dtype | int | float | str):
            parts.append(repr(value))
    return digest(parts)


def _forget_key(function: Any) -> None:
    """Triton works a function's key out once, and would find the old cubin after a helper or constant has changed."""
    function.hash = None
    for each in _devices_named_by(function):
        _forget_key(each)


def identity(launch: Launch, machine: Machine) -> str:
    made = _specialize(launch)
    code = _code_digest(launch.function)
    return digest(code, made.signature, made.constants, made.hints, _options(launch), machine.arch)


def version() -> str:
    return f"Triton {triton.__version__} {os.environ.get('TRITON_PTXAS_PATH', '')}"


def _explained(error: BaseException, kernel: Any) -> str:
    """The cause and its line first. Triton ends with them, and wraps them in an error for each caller."""
    chain: list[Any] = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    placed = [each for each in chain if getattr(each, "src", None) and hasattr(each.node, "lineno")]
    if not placed:
        return str(chain[-1]).strip() or repr(chain[-1])
    cause = getattr(chain[-1], "error_message", None) or f"{type(chain[-1]).__name__}: {chain[-1]}"
    cause = re.sub(r"^(\w+)\((['\"])(.*)\2\)$", r"\1: \3", cause.strip())
    inner, number = placed[-1].src, placed[-1].node.lineno
    where = f"line {number} of {inner.partition('(')[0].split()[-1]}"
    if inner == kernel.src:
        decorators = len(kernel.raw_src) - len(inner.splitlines())
        where = f"line {kernel.starting_line_number + decorators + number - 1}"
    first, _, more = cause.partition("\n")
    return f"{first}, on {where}: {inner.splitlines()[number - 1].strip()}\n{more}".strip()


def compile_source(source: Any, machine: Machine, options: dict[str, Any]) -> Any:
    try:
        return triton.compile(source, target=GPUTarget("cuda", machine.arch, 32), options=FIXED_OPTIONS | options)
    except Exception as error:
        raise CompileError(_explained(error, source.fn)) from error


def binary_of(compiled: Any, machine: Machine) -> Binary:
    facts, cubin = compiled.metadata, compiled.asm["cubin"]
    boxes = tuple((tuple(box["block_size"]), SWIZZLE_BYTES[box["swizzle"]]) for box in facts.tensordesc_meta or ())
    return Binary(cubin, facts.name, 32 * facts.num_warps, facts.shared, *usage(cubin, facts.name, machine), boxes)


def build(launch: Launch, machine: Machine) -> Binary:
    made = _specialize(launch)
    _forget_key(launch.function)
    if made.gluon:
        from triton.experimental.gluon._runtime import GluonASTSource
    kind = GluonASTSource if made.gluon else ASTSource
    source = kind(launch.function, made.signature, made.constants, made.hints)
    compiled = compile_source(source, machine, _options(launch))
    if compiled.metadata.global_scratch_size:
        raise CompileError("descriptors made on the device are not supported; sweep it with wb.sweep_function")
    return binary_of(compiled, machine)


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
