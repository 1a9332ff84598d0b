"""out = activation(alpha · x · weightᵀ + bias + beta · residual). `wb.matmul` is this op too."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..core import Machine, Problem
from ..formats import DTYPES
from .op import Expected


class LinearArgs(NamedTuple):
    """Tensors have any strides, and share up to two leading batch axes; a broadcast axis has stride 0."""

    x: torch.Tensor  # [..., m, k]
    weight: torch.Tensor  # [..., n, k]
    out: torch.Tensor  # [..., m, n]
    bias: torch.Tensor | None  # [n]
    residual: torch.Tensor | None  # [..., m, n]
    alpha: float
    beta: float
    activation: str | None
    machine: Machine


def activate(values: torch.Tensor, activation: str | None) -> torch.Tensor:
    """In place."""
    if activation == "relu":
        values.relu_()
    elif activation == "silu":
        F.silu(values, inplace=True)
    elif activation is not None:
        torch.ops.aten.gelu_(values, approximate="tanh" if activation == "gelu_tanh" else "none")
    return values


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> LinearArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    m, n, k = problem.mnk
    batch = (problem.batch,) * (problem.batch > 1)

    def normal(shape: tuple[int, ...], element: str, deviation: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=DTYPES[element], device=device)
        return values.normal_(0, deviation, generator=generator) if generator else values

    # Outputs near 1 keep fp16 in range, and let the bias and the activation matter.
    deviation = k**-0.25
    if problem.layout[0] == "n":
        x = normal((*batch, m, k), problem.x, deviation)
    else:
        x = normal((*batch, k, m), problem.x, deviation).mT
    if problem.layout[1] == "t":
        weight = normal((*batch, n, k), problem.weight, deviation)
    else:
        weight = normal((*batch, k, n), problem.weight, deviation).mT
    out = torch.empty((*batch, m, n), dtype=DTYPES[problem.out], device=device)
    bias = normal((n,), problem.out) if problem.bias else None
    residual = normal((*batch, m, n), problem.out) if problem.residual else None
    return LinearArgs(x, weight, out, bias, residual, 1.0, 1.0, problem.activation, machine)


def compute(args: LinearArgs, dtype: torch.dtype) -> torch.Tensor:
    """The definition, in plain PyTorch, with every step in `dtype`."""
    total = args.x.to(dtype) @ args.weight.to(dtype).mT
    if args.alpha != 1:
        total *= args.alpha
    if args.bias is not None:
        total += args.bias
    if args.residual is not None:
        total.add_(args.residual, alpha=args.beta)
    return activate(total, args.activation)


def expected(problem: Problem, args: LinearArgs) -> Expected:
    """Allows one rounding of the output, and what fp32 sums lose on data of mixed signs."""
    value, k = compute(args, torch.float64), problem.k
    # Rounding errors add up as the root of K. Tensor cores truncate, and that error adds up as K.
    summing = 2**-22 * (4 + math.sqrt(k)) + (0 if problem.x == "fp32" else 2**-27 * k)
    if problem.x == "tf32":
        summing += 2**-9  # both operands are cut to 11 bits
    x_norms, weight_norms = (torch.linalg.vector_norm(t.double(), dim=-1).float() for t in (args.x, args.weight))
    typical = x_norms[..., :, None] * weight_norms[..., None, :] * (abs(args.alpha) / math.sqrt(k))
    slack = typical.mul_(summing)
    for addend, factor in ((args.bias, 1.0), (args.residual, args.beta)):
        if addend is not None:
            slack += addend.float().abs() * (abs(factor) * 2**-21)
    number = torch.finfo(args.out.dtype)
    rounding = value.abs().float().mul_(max(number.eps / 2, 2**-21)).add_(number.tiny * number.eps)
    norm_bound = float(torch.linalg.vector_norm(rounding + slack, dtype=torch.float64))
    return Expected(value, rounding.add_(slack, alpha=8), norm_bound)


def flops(problem: Problem) -> int:
    return 2 * problem.batch * problem.m * problem.n * problem.k


def traffic(problem: Problem) -> int:
    m, n, k = problem.mnk
    operands = m * k * DTYPES[problem.x].itemsize + n * k * DTYPES[problem.weight].itemsize
    return problem.batch * (operands + (1 + problem.residual) * m * n * DTYPES[problem.out].itemsize)


def awkward_shapes() -> list[dict[str, int]]:
    return [
        {"m": 1, "n": 1, "k": 1},
        {"m": 1, "n": 91, "k": 320},
        {"m": 67, "n": 2, "k": 16},
        {"m": 3, "n": 136, "k": 1003},
        {"m": 129, "n": 257, "k": 65},
        {"m": 200, "n": 264, "k": 200},
        {"m": 24, "n": 40, "k": 72, "batch": 3},
    ]
