"""out = xᵀ · x, for x of m rows and n columns. With `triangular`, as LAPACK's lauum: Lᵀ · L, or U · Uᵀ."""

import math
from typing import NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..core.signature import Argument, PublicCall
from ..formats import parse
from .bounds import Bounds
from .linear import summing_error
from .quantize import random_operand

TRIANGLES = (None, "lower", "upper")


def _check(problem: Problem) -> None:
    if problem.option("triangular") and problem.m != problem.n:
        raise ValueError(f"m is {problem.m} and n is {problem.n}; a triangular x must be square")


def _call(problem: Problem) -> PublicCall:
    shape = (*(problem.batch,) * (problem.batch > 1), problem.m, problem.n)
    return PublicCall("gram", [Argument(shape, problem.x)], dict(problem.options))


SIGNATURES = {
    "gram": Signature(
        {"m": "rows", "n": "columns", "batch": "batch"},
        formats=("bf16", "fp16", "fp32", "fp64"),
        options={"triangular": None},
        choices={"triangular": TRIANGLES},
        check=_check,
        call=_call,
    )
}


class GramArgs(NamedTuple):
    x: torch.Tensor  # [outer, inner, m, n], with any strides
    out: torch.Tensor  # [outer, inner, n, n], contiguous
    machine: Machine


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out",)


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> GramArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    shape = 1, problem.batch, problem.m, problem.n
    x = random_operand(shape, parse(problem.x), device, generator, problem.m**-0.25)[0]
    return GramArgs(x, x.new_empty(1, problem.batch, problem.n, problem.n), machine)


def oriented(problem: Problem, x: torch.Tensor) -> torch.Tensor:
    """U · Uᵀ is Lᵀ · L for L = Uᵀ, so one triangle is all that a kernel needs to know."""
    return x.mT if problem.option("triangular") == "upper" else x


def _factor(problem: Problem, args: GramArgs, dtype: torch.dtype) -> torch.Tensor:
    x = oriented(problem, args.x).to(dtype)
    return x.tril() if problem.option("triangular") else x


def by_definition(problem: Problem, args: GramArgs) -> None:
    x = _factor(problem, args, torch.promote_types(args.x.dtype, torch.float32))
    whole = x.mT @ x
    lower = torch.ones(problem.n, problem.n, dtype=torch.bool, device=x.device).tril_()
    args.out.copy_(torch.where(lower, whole, whole.mT))  # a library's two halves can differ in the last bit


def expected(problem: Problem, args: GramArgs) -> Bounds:
    x = _factor(problem, args, torch.float64)
    value, norms = x.mT @ x, torch.linalg.vector_norm(x, dim=-2)
    # In fp64 the reference errs as much as the kernel.
    error = 2**-50 * (4 + math.sqrt(problem.m)) if problem.x == "fp64" else summing_error(problem.x, problem.m)
    typical = norms[..., :, None] * norms[..., None, :] / math.sqrt(problem.m)
    # The diagonal's terms all have one sign, so its sums are far above the typical one.
    slack = typical.add_(value.abs()).mul_(error)
    return Bounds.around(value, slack if problem.x == "fp64" else slack.float(), args.out.dtype)


def flops(problem: Problem) -> int:
    """Of one triangle."""
    m, n = problem.m, problem.n
    return problem.batch * (n * (n + 1) * (n + 2) // 3 if problem.option("triangular") else m * n * (n + 1))


def traffic(problem: Problem) -> int:
    read = problem.n * (problem.n + 1) // 2 if problem.option("triangular") else problem.m * problem.n
    return problem.batch * (read + problem.n**2) * parse(problem.x).bits // 8


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "n": 1},
        {"m": 3, "n": 136},
        {"m": 1003, "n": 19},
        {"m": 72, "n": 264},
        {"m": 40, "n": 24, "batch": 3},
        {"m": 1, "n": 1, "options": {"triangular": "upper"}},
        {"m": 200, "n": 200, "options": {"triangular": "lower"}},
        {"m": 131, "n": 131, "batch": 2, "options": {"triangular": "upper"}},
    ]
