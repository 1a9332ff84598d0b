"""total = x + residual, rounded to x's dtype; out = total / √(mean(total²) + eps) · weight, along each row.

A quantized `out` is that result, rounded to x's dtype and then quantized.
"""

from typing import NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..core.signature import Argument, PublicCall
from ..formats import Format, parse, reference
from .bounds import Bounds, CodeBounds, SeveralBounds
from .quantize import random_operand


def is_fused(form: Format) -> bool:
    """Whether the op itself quantizes to this format."""
    return form.is_plain_byte and form.block_rows == 1 and form.block_cols.bit_count() <= 1


def _check(problem: Problem) -> None:
    if problem.out != problem.x and not is_fused(parse(problem.out)):
        raise ValueError(f"out is {problem.out!r}; it must be x's, or 8 bits by rows or in groups of a power of two")


def _call(problem: Problem) -> PublicCall:
    operands = Argument((problem.m, problem.k), problem.x), Argument((problem.k,), problem.x)
    return PublicCall("rms_norm", operands, {} if problem.out == problem.x else {"format": problem.out})


SIGNATURES = {
    "rms_norm": Signature(
        {"m": "rows", "k": "width"},
        formats=("bf16", "fp16", "fp32"),
        fields=("out", "residual"),
        shaping=("width",),
        check=_check,
        call=_call,
    )
}


class NormArgs(NamedTuple):
    """Outputs are contiguous, but `out` may have rows apart, and may be x. The rest have any strides."""

    x: torch.Tensor  # [m, k]
    out: torch.Tensor
    eps: float
    machine: Machine
    weight: torch.Tensor | None = None  # [k], of any float dtype
    residual: torch.Tensor | None = None
    total: torch.Tensor | None = None  # with a residual
    scales: torch.Tensor | None = None  # [m, groups], with a quantized `out`


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out", *["total"] * problem.residual, *["scales"] * parse(problem.out).quantized)


def empty_outputs(x: torch.Tensor, form: Format, has_residual: bool) -> dict[str, torch.Tensor]:
    found = {"out": x.new_empty(x.shape, dtype=form.dtype)}
    if has_residual:
        found["total"] = x.new_empty(x.shape)
    if form.quantized:
        found["scales"] = x.new_empty(form.scale_shape(tuple(x.shape)), dtype=torch.float32)
    return found


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> NormArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    rows = problem.m, problem.k
    x, residual, weight = (
        random_operand(each, parse(problem.x), device, generator)[0] for each in (rows, rows, rows[1:])
    )
    results = empty_outputs(x, parse(problem.out), problem.residual)
    return NormArgs(
        x, eps=1e-2, machine=machine, weight=weight, residual=residual if problem.residual else None, **results
    )


def normalized(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    """In x's own dtype."""
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x if weight is None else x * weight


def _total(args: NormArgs) -> torch.Tensor:
    return args.x if args.residual is None else args.x + args.residual


def by_definition(problem: Problem, args: NormArgs) -> None:
    total = _total(args)
    values = normalized(total.float(), args.weight, args.eps).to(total.dtype)
    if args.scales is not None:
        values, scales, *_ = reference.quantize(values, parse(problem.out))
        args.scales.copy_(scales)
    args.out.copy_(values)
    if args.total is not None:
        args.total.copy_(total)


def expected(problem: Problem, args: NormArgs) -> SeveralBounds:
    total = _total(args).double()
    value = normalized(total, args.weight, args.eps)
    out = Bounds.around(value, 2**-21 * value.abs().float(), args.x.dtype)
    found = {"out": out if args.scales is None else CodeBounds.of(out, parse(problem.out), "scales")}
    return SeveralBounds(found | ({"total": Bounds(total, torch.zeros_like(total), 0.0)} if problem.residual else {}))


def flops(problem: Problem) -> int:
    return 4 * problem.m * problem.k


def traffic(problem: Problem) -> int:
    bits = parse(problem.x).bits
    return problem.k * (problem.m * ((1 + 2 * problem.residual) * bits + parse(problem.out).bits) + bits) // 8


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "k": 1},
        {"m": 5, "k": 1003, "residual": True},
        {"m": 67, "k": 576},
        {"m": 2, "k": 9000, "residual": True},
    ]
