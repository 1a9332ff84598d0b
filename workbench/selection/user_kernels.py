"""The user's own kernels. They differ from ours in that their mistakes are expected, and that they travel whole."""

import math
import operator
import pickle
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..backends.compiler import is_gpu_code
from ..backends.python_code import is_triton, packed
from ..backends.triton import private
from ..core import CompileError, Config, CudaFunction, Kernel, Launch, Machine, Problem, Refusal, TensorMap
from ..ops import OPS

MOST_THREADS = 1024
GLOBAL_FUNCTION = re.compile(r"__global__\s+(?:(?:void|__\w+__\s*\((?:[^()]|\([^()]*\))*\))\s*)+(\w+)\s*\(")


def _sizes(name: str, given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") and size > 0 for size in sizes):
        raise CompileError(f"{name} is {given!r}; it must be one, two or three positive whole numbers")
    return tuple(map(operator.index, sizes))


def _cuda_function(text: str, name: str = "") -> CudaFunction:
    names = [name] if name else GLOBAL_FUNCTION.findall(re.sub(r"//.*|/\*[\s\S]*?\*/", "", text))
    if len(names) != 1:
        raise CompileError(
            f"the CUDA text has {len(names)} __global__ functions; give one, or choose by cupy.RawKernel(text, name)"
        )
    return CudaFunction(Path(f"{names[0]}.cu"), names[0], text=text)


def _argument(value: Any) -> Any:
    if type(value).__name__ != "TensorDescriptor":
        return value
    if value.padding != "zero":
        raise CompileError(f"a descriptor's padding is {value.padding!r}; it must be 'zero'")
    return TensorMap(value.base.as_strided(value.shape, value.strides), tuple(value.block_shape))


def _tidied(launch: Any) -> Launch:
    """From the forms that people write to the one that the backends read."""
    if not isinstance(launch, Launch):
        raise CompileError(f"it returned {launch!r}; it must return a wb.Launch, or a list of them")
    function = launch.function
    while private.is_autotuned(function):
        function = private.wrapped_by(function)  # the sweep takes triton.autotune's place
    if isinstance(function, str):
        function = _cuda_function(function)
    elif type(function).__name__ == "RawKernel":
        function = _cuda_function(function.code, function.name)
    elif is_triton(function) and not private.is_plain_jit(function):
        raise CompileError("a function under triton.heuristics needs its launcher; sweep that with wb.sweep_function")
    launch = replace(launch, function=function, args=tuple(map(_argument, launch.args)))
    if not is_gpu_code(launch):
        return launch
    launch = replace(
        launch, grid=_sizes("grid", launch.grid(launch.constants) if callable(launch.grid) else launch.grid)
    )
    if isinstance(function, CudaFunction):
        launch = replace(launch, threads=_sizes("threads", launch.threads))
        if math.prod(launch.block) > MOST_THREADS:
            raise Refusal(f"it has {math.prod(launch.block)} threads in a block, and may have {MOST_THREADS}")
    return launch


def members_of(kernel: Kernel) -> dict[str, Any]:
    return {field.name: getattr(kernel, field.name) for field in fields(Kernel)}


@dataclass(frozen=True, eq=False, repr=False)
class UserKernel(Kernel):
    pickled: bytes = b""  # of a snapshot: what it was made from

    @property
    def is_in_package(self) -> bool:
        return str(self.build.__module__).startswith(("workbench.kernels.", "workbench.ops."))

    def _built(self, problem: Problem, args: Any, config: Config) -> list[Launch]:
        try:
            made: Any = self.build(problem, args, config)
            launches = [_tidied(each) for each in (made if isinstance(made, list | tuple) and made else [made])]
        except (Refusal, CompileError):
            raise
        except AssertionError as error:
            raise Refusal(str(error) or f"{traceback.extract_tb(error.__traceback__)[-1].line} fails") from error
        except Exception as error:
            line = traceback.extract_tb(error.__traceback__)[1:2]
            where = f", on line {line[0].lineno}" if line else ""
            raise CompileError(f"{self.name} raised {type(error).__name__}{where}: {error}") from error
        return launches

    def launches(self, problem: Problem, args: Any, config: Config) -> list[Launch]:
        if reason := self.refusal(problem, args.machine):
            raise Refusal(reason)
        launches = self._built(problem, args, config)
        if not args.machine.arch and any(map(is_gpu_code, launches)):
            raise Refusal(f"{self.name} needs a GPU, and this is the CPU")
        if args.machine.arch < 90 and any(isinstance(value, TensorMap) for each in launches for value in each.args):
            raise Refusal(f"{self.name} needs TMA, from sm_90 on, and this is sm_{args.machine.arch}")
        return launches

    def needs_gpu(self, problem: Problem, machine: Machine) -> bool:
        """By the first configuration that gives launches."""
        args = OPS[problem.op].inputs(problem, machine, "meta")
        for config in self.space(problem, machine):
            try:
                return any(map(is_gpu_code, self._built(problem, args, config)))
            except (Refusal, CompileError):
                continue
        return False

    def snapshot(self) -> "UserKernel":
        if self.pickled or self.is_in_package:
            return self
        return _opened(packed(members_of(self), f"kernel {self.name}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self.is_in_package else (_opened, (self.snapshot().pickled,))


@lru_cache(maxsize=64)
def _opened(pickled: bytes) -> UserKernel:
    return UserKernel(**pickle.loads(pickled), pickled=pickled)
