"""From launches to binaries, resources and fingerprints, whichever language they are in."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch

from ..core import (
    CppFunction,
    CudaFunction,
    Launch,
    Machine,
    OutOfResources,
    Problem,
    Resources,
    TensorMap,
    Tiling,
    cdiv,
)
from ..core.machine import REGISTERS_PER_SM
from . import binary
from .binary import Binary, Listing, digest
from .python_code import is_triton
from .reach import code_digest


class Compiler(Protocol):
    def identity(self, launch: Launch, machine: Machine) -> str:
        """Equal for two launches just when they compile to the same code."""

    def version(self) -> str: ...

    def build(self, launch: Launch, machine: Machine) -> Binary: ...

    def listing(self, launch: Launch, machine: Machine) -> Listing: ...

    def driver_args(self, launch: Launch, binary: Binary) -> list[Any]: ...


def is_gpu_code(launch: Launch) -> bool:
    return isinstance(launch.function, CudaFunction) or is_triton(launch.function)


def is_native(launch: Launch) -> bool:
    """Whether it is compiled, and not a plain Python function."""
    return is_gpu_code(launch) or isinstance(launch.function, CppFunction)


def compiler_of(launch: Launch) -> Compiler:
    return _compiler_for(type(launch.function))  # type: ignore[arg-type]


@cache
def _compiler_for(kind: type) -> Compiler:
    if kind is CudaFunction:
        from .cuda import compiler as cuda_compiler

        return cuda_compiler
    if kind is CppFunction:
        from .cpp import compiler as cpp_compiler

        return cpp_compiler
    from .triton import compiler as triton_compiler

    return triton_compiler


_key_of = cache(digest)


def cache_key(launch: Launch, machine: Machine) -> str:
    compiler = compiler_of(launch)
    return _key_of(compiler.identity(launch, machine), compiler.version(), machine.binary_arch)


_binaries: dict[str, Binary] = {}


def cached(key: str) -> Binary | None:
    if key not in _binaries and (stored := binary.load(key)):
        _binaries[key] = stored
    return _binaries.get(key)


def compiled(launch: Launch, machine: Machine) -> Binary:
    key = cache_key(launch, machine)
    if cached(key) is None:
        _binaries[key] = compiler_of(launch).build(launch, machine)
        binary.publish(key, _binaries[key])
    return _binaries[key]


def check_fits(made: Binary, machine: Machine) -> None:
    needed, available = made.static_shared_bytes + made.dynamic_shared_bytes, machine.shared_bytes_per_block()
    if needed > available:
        raise OutOfResources(f"it needs {needed:,} bytes of shared memory, and a block can have {available:,}")


def resources(launches: Sequence[Launch], machine: Machine) -> Resources | None:
    """Compiles every launch, and describes the one that multiplies. None if there is no GPU code."""
    binaries = [(launch, compiled(launch, machine)) for launch in launches if is_native(launch)]
    if not binaries or isinstance(binaries[0][0].function, CppFunction):
        return None
    for _, made in binaries:
        check_fits(made, machine)
    launch, made = max(binaries, key=lambda pair: pair[0].tiling is not None)
    return resources_of(made, launch.tiling or Tiling(math.prod(launch.grid), 0.0, 0), len(launches), machine)


def resources_of(made: Binary, tiling: Tiling, launches: int, machine: Machine) -> Resources:
    shared = made.static_shared_bytes + made.dynamic_shared_bytes
    chip = machine.architecture
    blocks_per_sm = min(
        chip.threads // made.threads,
        REGISTERS_PER_SM // (cdiv(made.registers, 8) * 8 * made.threads),
        chip.shared_kib * 1024 // max(1, shared + machine.reserved_shared_bytes),
    )
    if not blocks_per_sm:
        raise OutOfResources(f"{made.threads} threads of {made.registers} registers each do not fit an SM")
    return Resources(
        registers=made.registers,
        shared_bytes=shared,
        spill_bytes=made.spill_bytes,
        threads=made.threads,
        blocks_per_sm=blocks_per_sm,
        occupancy=round(blocks_per_sm * made.threads / chip.threads, 3),
        tiles=tiling.tiles,
        waves=round(tiling.tiles / (blocks_per_sm * machine.sms), 3),
        padding=round(tiling.padding, 3),
        loaded_bytes=tiling.loaded_bytes,
        launches=launches,
    )


def _outline(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_outline(member) for member in value]
    if isinstance(value, dict):
        return {name: _outline(member) for name, member in value.items()}
    if isinstance(value, TensorMap):
        return _outline(value.tensor), value.box, value.swizzle, value.fetched_bytes
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.stride()
    return None if isinstance(value, Machine | Problem) else value


def _code(launch: Launch, machine: Machine) -> str:
    if is_native(launch):
        return compiler_of(launch).identity(launch, machine)
    is_ours = str(getattr(launch.function, "__module__", "")).startswith("workbench.")
    return launch.function.__qualname__ if is_ours else code_digest(launch.function)


def fingerprint(launches: Sequence[Launch], machine: Machine) -> str:
    """Changes with anything that changes what runs: code, constants, grid or arguments."""
    return digest([(_code(each, machine), each.grid, each.overlap, _outline(each.args)) for each in launches])[:16]
