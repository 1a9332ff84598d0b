"""Turns an op's tensors into what device code takes."""

import math
from pathlib import Path
from typing import Any

import torch

from workbench.core import Config, Machine, Problem, Refusal, Tiling, cdiv
from workbench.formats import STORAGE_NAMES, Format, parse
from workbench.ops.linear import LinearArgs

HEADERS = tuple(Path(__file__).parent / folder for folder in ("", "ptx", "tiles", "sm90"))
MAX_GRID = 2**31 - 1  # along x; the other axes end at 65535, so no kernel uses them
ABSENT = (None,) * 5


def four_axes(args: LinearArgs) -> LinearArgs:
    """The same operands as [outer, inner, rows, columns], the bias broadcast like the output."""

    out = args.out[(None,) * (4 - args.out.dim())]
    tensors = {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}
    wide: dict[str, Any] = {name: tensor[(None,) * (4 - tensor.dim())] for name, tensor in tensors.items()}
    return args._replace(**wide | {name: wide[name].expand(out.shape) for name in ("bias", "up_bias") if name in wide})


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


def check_whole_sums(problem: Problem) -> str:
    """Why int32 cannot hold this problem's sums; empty if it can."""
    if parse(problem.x).is_integer and not problem.scaled_along_k and problem.k * 128 * 128 >= 2**31:
        return f"K is {problem.k:,}, and a sum of more than 131,071 int8 products can overflow"
    return ""


def check_chip(problem: Problem, machine: Machine, weight_too: bool = True) -> str:
    """Why this chip cannot convert one of the problem's formats; empty if it can."""
    for name in (problem.x, problem.weight if weight_too else problem.x, problem.out):
        if machine.arch < (least := parse(name).element.least_arch):
            return f"{name} needs a GPU of sm_{least} or later, and this is sm_{machine.arch}"
    return ""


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
    weight_row_bytes = (1 + (args.up is not None)) * args.weight.shape[-1] * args.weight.element_size()
    return Tiling(
        tiles=count * rows * cols * math.prod(cluster) * splits,
        padding=1 - m * n / (rows * span_m * cols * span_n),
        loaded_bytes=count * (m * cols * k * args.x.element_size() + n * rows * weight_row_bytes),
    )


def weight_blocks(problem: Problem, args: LinearArgs) -> Format:
    """The weight's format. An unquantized one that comes with scales, as `dequantize_first`'s does, has one a row."""
    form = parse(problem.weight)
    return form if form.quantized or args.weight_scales is None else form._replace(block_rows=1)
