"""The kernel error of FP8 sums as K grows: fast against accurate, with and without split-K."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from ..core import Problem, cdiv
from ..core.machine import machine_of
from ..core.problem import ACCUMULATIONS, check_one_of
from ..formats import Format
from ..functional import QTensor, linear, quantize
from . import errors, sources
from .tensor_cores import RULES, simulate

SPLITS = (1, 4, 16)
SHORTEST_RUN = 256  # the fewest terms in a split
FIRST_FP8_ARCH = 89
MEASURED_ROWS, SIMULATED_ROWS, SAMPLED_ROWS = 128, 32, 64

SPLIT_GRAIN = 128
FP8_CHIPS = tuple(chip for chip, rules in RULES.items() if "FP8" in rules)


class Point(NamedTuple):
    k: int
    accumulate: str
    split_k: int
    kernel_error: float
    simulated: bool
    machine: str


def _simulated(chip: str, x: QTensor, weight: QTensor, accumulate: str, splits: int) -> torch.Tensor:
    terms = SPLIT_GRAIN * cdiv(x.shape[1], SPLIT_GRAIN * splits)
    pieces = zip(x.codes.split(terms, 1), weight.codes.split(terms, 1), strict=True)
    return sum(simulate(*piece, chip=chip, accumulate=accumulate) for piece in pieces) * x.scales * weight.scales


def sums_fast(x: Format, weight: Format) -> bool:
    """Whether `accumulate="fast"` changes anything for these formats."""
    both_fp8 = x.is_fp8 and weight.is_fp8
    return both_fp8 and not Problem(1, 1, 1, x.name, weight.name).scaled_along_k


def simulated_fast(x: QTensor, weight: QTensor) -> tuple[tuple[slice, slice], torch.Tensor]:
    """Evenly spread outputs of a fast product on Hopper, and their places. All of a large one would take minutes."""
    rows, columns = places = tuple(slice(None, None, cdiv(each.shape[0], SAMPLED_ROWS)) for each in (x, weight))
    x, weight = x.to("cpu"), weight.to("cpu")
    sums = simulate(x.codes[rows], weight.codes[columns], accumulate="fast")
    x_scales, scales = (
        each.scales.reshape(-1).expand(each.shape[0])[p] for each, p in zip((x, weight), places, strict=True)
    )
    return (rows, columns), sums * x_scales[:, None] * scales


def _measured(x: QTensor, weight: QTensor, accumulate: str, splits: int) -> torch.Tensor:
    kernel, config = "triton_portable", {"split_k": splits}
    if machine_of(str(x.device)).arch == 90:
        kernel, config = "cuda_hopper", {"split_k": splits, "cluster_k": 1}
    return linear(x, weight, accumulate=accumulate, out_dtype=torch.float32, kernel=kernel, config=config)


def has_fp8(device: str) -> bool:
    return machine_of(device).arch >= FIRST_FP8_ARCH


def cases(longest: int) -> list[tuple[int, str, int]]:
    """K, the mode and the number of splits."""
    if Problem(1, 1, longest).k < SHORTEST_RUN:
        raise ValueError(f"k is {longest}; it must be {SHORTEST_RUN} or more")
    lengths = sorted({longest, *(4**power for power in range(32) if 4**power < longest)})
    return [case for case in product(lengths, ACCUMULATIONS, SPLITS) if case[0] >= SHORTEST_RUN * case[2]]


def points(source: str, longest: int, device: str, chip: str | None = None, seed: int = 0) -> Iterator[Point]:
    """One for each case, on e4m3/tensor operands: simulated for a `chip`, or else measured on the device."""
    check_one_of("source", source, list(sources.GENERATORS))
    wanted, live, generator = cases(longest), chip is None, sources.seeded(seed)
    rows, multiply = (SIMULATED_ROWS, partial(_simulated, chip)) if chip else (MEASURED_ROWS, _measured)
    values = [sources.generate(source, rows, longest, generator).to(device if live else "cpu") for _ in range(2)]
    machine = chip or machine_of(device).name
    for k, accumulate, splits in wanted:
        x, weight = (quantize(each[:, :k].contiguous(), "e4m3/tensor") for each in values)
        exact = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
        error = errors.relative(multiply(x, weight, accumulate, splits), exact)
        yield Point(k, accumulate, splits, error, not live, machine)
