"""Turns an op's tensors into what device code takes."""

import math
from pathlib import Path
from typing import Any

import torch

from workbench.core import Config, Refusal, Tiling, cdiv
from workbench.formats import STORAGE_NAMES
from workbench.ops.linear import LinearArgs

HEADERS = Path(__file__).parent
MAX_GRID = 2**31 - 1  # along x; the other axes end at 65535, so no kernel uses them


def four_axes(args: LinearArgs) -> LinearArgs:
    """The same operands as [outer, inner, rows, columns], the bias broadcast like the output."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[(None,) * (4 - tensor.dim())]

    out = widen(args.out)
    return args._replace(
        x=widen(args.x),
        weight=widen(args.weight),
        out=out,
        bias=None if args.bias is None else args.bias.expand(out.shape),
        residual=None if args.residual is None else widen(args.residual),
    )


def matrices(tensor: torch.Tensor | None) -> tuple[Any, ...] | None:
    """A pointer and four strides: `Matrices` in CUDA, a tuple in Triton."""
    if tensor is None:
        return None
    return tensor, *(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def type_name(tensor: torch.Tensor | None) -> str:
    return "fp32" if tensor is None else STORAGE_NAMES[tensor.dtype]


def without_broadcast(tensor: torch.Tensor) -> torch.Tensor:
    """Each distinct matrix of a batch once."""
    for axis in (0, 1):
        if tensor.stride(axis) == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def batch_steps(*tensors: torch.Tensor) -> tuple[int, ...]:
    """What to multiply each batch index by: 0 where one matrix serves the whole axis."""
    return tuple(int(size > 1) for tensor in tensors for size in tensor.shape[:2])


def require(config: Config, **valid: Any) -> None:
    """Refuses a knob whose value is not among the valid ones."""
    for knob, values in valid.items():
        if config[knob] not in values:
            listed = list(values)
            shown = listed if len(listed) < 9 else [*listed[:3], "...", listed[-1]]
            raise Refusal(f"{knob} is {config[knob]}; it must be one of {', '.join(map(str, shown))}")


def grid(blocks: int) -> tuple[int]:
    if blocks > MAX_GRID:
        raise Refusal(f"it would need {blocks:,} blocks, and a grid holds {MAX_GRID:,}")
    return (blocks,)


def tiling(args: LinearArgs, block_m: int, block_n: int, splits: int = 1, cluster: tuple[int, int] = (1, 1)) -> Tiling:
    """`cluster` counts the blocks along M and N that load their common tiles only once."""
    *batch, m, k = args.x.shape
    n = args.weight.shape[-2]
    span_m, span_n = block_m * cluster[0], block_n * cluster[1]
    rows, cols, count = cdiv(m, span_m), cdiv(n, span_n), math.prod(batch)
    return Tiling(
        tiles=count * rows * cols * math.prod(cluster) * splits,
        padding=1 - m * n / (rows * span_m * cols * span_n),
        loaded_bytes=count * (m * cols + n * rows) * k * args.x.element_size(),
    )
