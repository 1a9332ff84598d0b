"""Launches as data: the same description is compiled, inspected, timed and replayed."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def scratch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A stand-in that each call allocates. `new_empty` on a stand-in gives the same, in fifty times as long."""
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class CudaFunction:
    """An `extern "C"` kernel. Includes are found beside its file, in `include`, or in `generated`."""

    path: Path
    name: str
    include: tuple[Path, ...] = ()
    generated: tuple[tuple[str, str], ...] = ()  # file name, text
    text: str = ""  # in place of the file's


@dataclass(frozen=True)
class CppFunction:
    """`extern "C" int name(const Arguments&, int torch_threads)`, which returns whether memory ran out.

    `Arguments` has one member of 8 bytes for each of the launch's: a pointer, an integer or a double.
    """

    name: str
    source: str
    flags: tuple[str, ...] = ()
    joins_team: bool = False  # every thread of a running OpenMP team may call it, and then it starts none


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A TMA descriptor as a kernel argument. The tensor's last axis is contiguous."""

    tensor: torch.Tensor
    box: tuple[int, ...]
    swizzle: int = 0  # in bytes; Triton chooses its own
    fetched_bytes: int = 128  # what a miss brings into L2: 64, 128 or 256


class Scalar(float):
    """Stands for a number that each call supplies, so that its value needs no plan of its own."""

    slot: int

    @classmethod
    def at(cls, slot: int) -> "Scalar":
        scalar = cls(1.0)
        scalar.slot = slot
        return scalar


class Size(int):
    """As a Scalar, for a whole number. Triton takes its width and alignment from the `example`."""

    slot: int

    @classmethod
    def at(cls, slot: int, example: int) -> "Size":
        size = cls(example)
        size.slot = slot
        return size


@dataclass(frozen=True)
class Tiling:
    """How a launch cuts up its product; read only to explain its speed."""

    tiles: int  # pieces of work, counting each split of K
    padding: float  # the share of multiplications that fall outside the matrices
    loaded_bytes: int  # from L2, by all blocks together


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a Triton function, a CudaFunction, a CppFunction or a plain Python function.

    Arguments are tensors, TensorMaps, numbers, None, or tuples of those. In CUDA, a tuple is a struct of equally wide
    members, and a dict is any struct, by its members' names. `constants` are Triton's constexprs and options, or CUDA's
    macros. `grid` counts blocks, and `args` are the function's. CUDA may be given as text, and also takes the `threads`
    of a block and its dynamic `shared_bytes`.
    """

    function: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    threads: int | tuple[int, ...] = 0  # CUDA only, like shared_bytes
    shared_bytes: int = 0
    overlap: bool = False  # may start early, and waits for the previous grid itself (sm_90 onward)
    # An early grid piles up on the SMs that the previous one has left idle. This asks for enough shared memory that no
    # SM can take more than its share.
    spread: bool = False
    persistent_cluster: int = 0  # of blocks that loop over the work: the grid is cut to those that can be resident
    tiling: Tiling | None = None
    marked: bool = False  # built so that its marks note the time

    @property
    def block(self) -> tuple[int, ...]:
        return self.threads if isinstance(self.threads, tuple) else (self.threads,)
