"""The CPU's speed tables. They time whole public calls, so the host's work and x's quantization count."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import torch

from ..core import Problem
from ..core.machine import machine_of
from ..formats import parse
from ..functional import QTensor, last_choice, linear, quantize
from ..kernels.cpu.isa import supported
from ..kernels.peers.weight_only_cpu import matmul_nbits, onnxruntime
from ..measure.harness import copies_wanted
from ..measure.op_harness import floors_us
from ..measure.timer import COMPARE, Rotation, take_turns
from ..ops.linear import LinearArgs

N = K = 4096
ROWS = (1, 16, 128)
X_FORMATS = ("fp32", "int8/g128")
WEIGHT = "int{}/g128/asym"
TABLES = ("nf4/g128", "mxfp4", "nvfp4")
TOLERANCE = 1e-5


class Line(NamedTuple):
    problem: Problem
    time_us: float
    peer_us: float
    roofline_share: float


def _copies(weight: QTensor) -> list[QTensor]:
    return [copy.deepcopy(weight) for _ in range(copies_wanted(weight.nbytes, machine_of("cpu")))]


def _call(x: torch.Tensor, x_format: str, weight: QTensor, **forced: Any) -> torch.Tensor:
    return linear(quantize(x, x_format) if parse(x_format).quantized else x, weight, **forced)


def _check(found: torch.Tensor, x: torch.Tensor, x_format: str, weight: QTensor, tolerance: float) -> None:
    values = quantize(x, x_format).dequantize(torch.float64) if parse(x_format).quantized else x.double()
    right = values @ weight.dequantize(torch.float64).T
    if not (error := float((found - right).norm() / right.norm())) < tolerance:
        raise RuntimeError(f"{x_format} by {weight.format} has a relative error of {error:.2g}")


def _ours(x: torch.Tensor, x_format: str, weights: list[QTensor], **forced: Any) -> Rotation:
    found, ran = _call(x, x_format, weights[0], **forced), last_choice()
    if ran is None or not ran.ours:
        raise RuntimeError("the CPU kernels did not run; they need a C++ compiler")
    _check(found, x, x_format, weights[0], TOLERANCE)
    return Rotation([partial(_call, x, x_format, weight, **forced) for weight in weights])


def _medians(turns: Sequence[Rotation]) -> list[float]:
    return [median(times) for times in take_turns(turns, COMPARE, on_gpu=False)]


def _line(problem: Problem, time_us: float, peer_us: float) -> Line:
    return Line(problem, time_us, peer_us, max(floors_us(problem, machine_of("cpu"))) / time_us)


def _sessions(problem: Problem, weights: list[QTensor]) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    if reason := onnxruntime.refusal(problem, machine_of("cpu")):
        raise RuntimeError(f"the peer cannot run: {reason}")
    unused: dict[str, Any] = dict.fromkeys(LinearArgs._fields)
    parts: list[dict[str, Any]] = [
        {"weight": each._stored, "weight_scales": each.scales, "weight_zeros": each.zeros} for each in weights
    ]
    return [matmul_nbits(problem, LinearArgs(**unused | each)) for each in parts]


def against_onnxruntime(x_format: str, n: int = N, k: int = K) -> Iterator[Line]:
    problem = Problem(1, n, k, x_format, WEIGHT.format(4), out="fp32", device="cpu")
    weights = _copies(quantize(torch.randn(n, k), problem.weight))
    sessions = _sessions(problem, weights)
    for m in ROWS:
        x = torch.randn(m, k)
        _check(sessions[0](x), x, x_format, weights[0], 100 * TOLERANCE)  # it may round a tie in x the other way
        peer = Rotation([partial(session, x) for session in sessions], own_threads=True)
        yield _line(replace(problem, m=m), *_medians([_ours(x, x_format, weights), peer]))


def against_int4(n: int = N, k: int = K) -> Iterator[Line]:
    """The other widths, and with float x the tables, for one row."""
    x, values = torch.randn(1, k), torch.randn(n, k)
    widths = [_copies(quantize(values, WEIGHT.format(bits))) for bits in (4, 3, 2, 8)]
    tables = [_copies(quantize(values, name)) for name in TABLES]
    for x_format, every in zip(X_FORMATS, (widths + tables, widths), strict=True):
        int4_us, *others = _medians([_ours(x, x_format, weights) for weights in every])
        for weights, time_us in zip(every[1:], others, strict=True):
            yield _line(Problem(1, n, k, x_format, weights[0].format, out="fp32", device="cpu"), time_us, int4_us)


def by_instruction_set(n: int = N, k: int = K) -> Iterator[tuple[Problem, dict[str, float]]]:
    """Microseconds of the general kernel, in each that this processor has."""
    sets, weights = supported(machine_of("cpu")), _copies(quantize(torch.randn(n, k), WEIGHT.format(4)))
    for x_format, m in product(X_FORMATS, ROWS):
        x, problem = torch.randn(m, k), Problem(m, n, k, x_format, weights[0].format, out="fp32", device="cpu")
        turns = [_ours(x, x_format, weights, kernel="cpu_generated", config={"vector_bits": bits}) for bits in sets]
        yield problem, {isa.name: time_us for isa, time_us in zip(sets.values(), _medians(turns), strict=True)}
