"""The kernel error of FP8 sums as K grows: fast against accurate, with and without split-K."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import Problem, cdiv
from ..core.machine import machine_of
from ..core.problem import ACCUMULATIONS, check_one_of
from ..formats import Format
from ..functional import QTensor, linear, quantize
from . import errors, sources

SPLITS = (1, 4, 16)
SHORTEST_RUN = 256  # the fewest terms in a split
FIRST_FP8_ARCH = 89
MEASURED_ROWS, SIMULATED_ROWS, SAMPLED_ROWS = 128, 8, 64

STEP = 32  # the terms of one tensor-core instruction
PROMOTED_EVERY = 128
KEPT_BITS = 14

Array = np.ndarray[Any, Any]


class Point(NamedTuple):
    k: int
    accumulate: str
    split_k: int
    kernel_error: float
    simulated: bool
    machine: str


def _truncated(values: Array, beside: Array) -> Array:
    """Towards zero, to the bits that a number as large as `beside` keeps."""
    unit = np.ldexp(1.0, np.frexp(beside)[1] - KEPT_BITS)
    return np.trunc(values / unit) * unit


def simulate(x: torch.Tensor, weight: torch.Tensor, run: int) -> torch.Tensor:
    """x @ weight.T by a model of Hopper's FP8 tensor cores, whose sum moves into fp32 after each `run` terms.

    An instruction aligns its products and the running sum to the largest of them, and drops the bits that fall off.
    """
    padding = ((0, 0), (0, -x.shape[1] % run))
    a, b = (np.pad(each.double().numpy(), padding).reshape(len(each), -1, run) for each in (x, weight))
    sums = np.zeros((len(a), len(b), a.shape[1], 1))
    for start in range(0, run, STEP):
        terms = np.concatenate([sums, a[:, None, :, start : start + STEP] * b[None, :, :, start : start + STEP]], -1)
        sums = _truncated(terms, np.abs(terms).max(-1, keepdims=True)).sum(-1, keepdims=True)
        sums = _truncated(sums, sums)
    return torch.from_numpy(sums.astype(np.float32).sum((-2, -1)))


def _simulated(x: QTensor, weight: QTensor, accumulate: str, splits: int) -> torch.Tensor:
    run = PROMOTED_EVERY if accumulate == "accurate" else STEP * cdiv(x.shape[1], STEP * splits)
    return simulate(x.codes, weight.codes, run) * x.scales * weight.scales


def sums_fast(x: Format, weight: Format) -> bool:
    """Whether `accumulate="fast"` changes anything for these formats."""
    both_fp8 = x.is_fp8 and weight.is_fp8
    return both_fp8 and not Problem(1, 1, 1, x.name, weight.name).scaled_along_k


def simulated_fast(x: QTensor, weight: QTensor) -> tuple[tuple[slice, slice], torch.Tensor]:
    """Evenly spread outputs of a fast product, and their places. The model is too slow for all of a large one."""
    rows, columns = places = tuple(slice(None, None, cdiv(each.shape[0], SAMPLED_ROWS)) for each in (x, weight))
    x, weight = x.to("cpu"), weight.to("cpu")
    sums = simulate(x.codes.float()[rows], weight.codes.float()[columns], STEP * cdiv(x.shape[1], STEP))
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


def points(source: str, longest: int, device: str, seed: int = 0) -> Iterator[Point]:
    """One for each case, on e4m3/tensor operands: measured if the device has FP8 tensor cores, or else simulated."""
    check_one_of("source", source, list(sources.GENERATORS))
    wanted, live, generator = cases(longest), has_fp8(device), sources.seeded(seed)
    rows, multiply = (MEASURED_ROWS, _measured) if live else (SIMULATED_ROWS, _simulated)
    values = [sources.generate(source, rows, longest, generator).to(device if live else "cpu") for _ in range(2)]
    machine = machine_of(device).name if live else "a model of Hopper"
    for k, accumulate, splits in wanted:
        x, weight = (quantize(each[:, :k].contiguous(), "e4m3/tensor") for each in values)
        exact = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
        error = errors.relative(multiply(x, weight, accumulate, splits), exact)
        yield Point(k, accumulate, splits, error, not live, machine)
