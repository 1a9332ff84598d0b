"""Quantize and dequantize. A kernel must equal the reference bit for bit."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..formats import Format, ScaleOptions, packing, parse, reference
from ..formats.reference import Quantized

QUANTIZED_AT_ONCE = 2**24  # the values whose codes are held unpacked


def _check(problem: Problem) -> None:
    quantizing = problem.op == "quantize"
    if (parse(problem.x).quantized, parse(problem.out).quantized) != (not quantizing, quantizing):
        raise ValueError(
            f"x is {problem.x!r} and out is {problem.out!r}; to {problem.op}, give a quantized format as "
            f"{'out' if quantizing else 'x'} alone"
        )


SIGNATURES = dict.fromkeys(
    ("quantize", "dequantize"), Signature({"m": "m", "k": "k", "batch": "batch"}, fields=("out",), check=_check)
)


class ScalingArgs(NamedTuple):
    """Tensors have any strides, and share up to two leading batch axes."""

    x: torch.Tensor  # [..., m, k]: values to quantize, or codes to dequantize
    out: torch.Tensor  # codes of fewer than 8 bits are packed
    scales: torch.Tensor  # [..., blocks down, blocks across]; for one scale in all, every stride is 0
    given: torch.Tensor | None  # like `scales`: used in place of dynamic ones
    options: ScaleOptions
    machine: Machine
    zeros: torch.Tensor | None = None  # like `scales`
    tensor_scale: torch.Tensor | None = None  # one value, where the format has a second level
    is_tensor_scale_given: bool = False  # else it is an output
    draws: torch.Tensor | None = None  # like x: uniform numbers below 1, for stochastic rounding


def format_of(problem: Problem) -> Format:
    return parse(problem.out if problem.op == "quantize" else problem.x)


def outputs(problem: Problem) -> tuple[str, ...]:
    form = format_of(problem)
    made = "out", "scales", *["zeros"] * form.asym, *["tensor_scale"] * form.rule.has_tensor_scale
    return ("out",) if problem.op == "dequantize" else made


def _empty_blocks(shape: tuple[int, ...], form: Format, device: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    scales = torch.empty(form.scale_shape(shape), dtype=form.scale_dtype(torch.float32), device=device)
    return scales, torch.empty_like(scales, dtype=torch.uint8) if form.asym else None


def random_operand(
    shape: tuple[int, ...], form: Format, device: str, generator: torch.Generator | None, deviation: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Gaussian values, or their stored codes, scales and zeros. The scales are jittered, so that a wrong one shows."""
    if generator is None:
        empty_scales, empty_zeros = _empty_blocks(shape, form, device) if form.quantized else (None, None)
        return packing.empty(shape, form, device), empty_scales, empty_zeros
    values = torch.empty(shape, dtype=torch.bfloat16 if form.quantized else form.dtype, device=device)
    values.normal_(0, deviation, generator=generator)
    if not form.quantized:
        return values, None, None
    codes, scales, zeros, _ = reference.quantize(values, form)
    jitter = torch.empty_like(scales, dtype=torch.float32).uniform_(0.6, 1.4, generator=generator)
    jittered = (scales.float() * jitter).clamp(max=torch.finfo(dtype := form.scale_dtype(torch.float32)).max)
    return packing.stored(codes, form), jittered.to(dtype), zeros


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> ScalingArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    shape = (*(problem.batch,) * (problem.batch > 1), problem.m, problem.k)
    x, scales, zeros = random_operand(shape, parse(problem.x), device, generator)
    if scales is None:
        scales, zeros = _empty_blocks(shape, format_of(problem), device)
    out, form = packing.empty(shape, parse(problem.out), device), format_of(problem)
    second = torch.ones((), device=device) if form.rule.has_tensor_scale else None
    return ScalingArgs(x, out, scales, None, form.options(torch.float32), machine, zeros, second)


def _distinct(scales: torch.Tensor, form: Format) -> torch.Tensor:
    return scales[(slice(1),) * scales.dim()] if form.per_tensor else scales


def compute(args: ScalingArgs, form: Format) -> None:
    """The definition, in plain PyTorch."""
    if args.x.dtype == form.dtype:
        args.out.copy_(reference.dequantize(Quantized(args.x, _distinct(args.scales, form)), form, args.out.dtype))
        return
    *_, rows, _ = args.x.shape
    height = max(1, QUANTIZED_AT_ONCE * rows // args.x.numel()) if form.block_rows == 1 else rows
    tensors = {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor) and value.dim()}
    if args.tensor_scale is not None and not args.is_tensor_scale_given:
        args.tensor_scale.copy_(reference.tensor_scale_of(args.x, form))
    for start in range(0, rows, height):
        slab: dict[str, Any] = {name: each[..., start : start + height, :] for name, each in tensors.items()}
        _quantize(args._replace(**slab), form)


def by_definition(problem: Problem, args: ScalingArgs) -> None:
    compute(args, format_of(problem))


def _quantize(args: ScalingArgs, form: Format) -> None:
    given = None if args.given is None else _distinct(args.given, form)
    made = reference.quantize(args.x, form, given, args.options, None, args.tensor_scale, args.draws)
    args.out.copy_(packing.stored(made.codes, form))
    for target, blocks in ((args.scales, made.scales), (args.zeros, made.zeros)):
        if target is not None and blocks is not None:
            _distinct(target, form).copy_(blocks)


@dataclass(frozen=True)
class Exact:
    right: ScalingArgs
    form: Format

    def _values(self, args: ScalingArgs) -> torch.Tensor:
        if args.x.dtype == self.form.dtype:
            return args.out.float()
        codes = packing.restored(args.out, self.form, args.x.shape[-1])
        return reference.dequantize(
            Quantized(codes, args.scales, args.zeros, args.tensor_scale), self.form, torch.float32
        )

    def judge(self, args: ScalingArgs, *, peer: bool = False) -> tuple[float, str]:
        """A peer may divide less exactly, and so land on the neighbouring code now and then."""
        right = self._values(self.right)
        error = float((self._values(args) - right).norm() / right.norm())
        if peer:
            return error, "" if error < 0.01 else f"the relative error is {error:.2g}"
        for name in (name for name in ("out", "scales", "zeros", "tensor_scale") if getattr(args, name) is not None):
            found, wanted = (
                getattr(each, name).flatten().contiguous().view(torch.uint8) for each in (args, self.right)
            )
            if count := int((found != wanted).sum()):
                return error, f"{count} bytes of {name} differ from the reference"
        return error, ""


def expected(problem: Problem, args: ScalingArgs) -> Exact:
    fresh: dict[str, Any] = {name: torch.empty_like(getattr(args, name)) for name in outputs(problem)}
    right = args._replace(**fresh)
    compute(right, format_of(problem))
    return Exact(right, format_of(problem))


def flops(problem: Problem) -> int:
    return problem.batch * problem.m * problem.k


def traffic(problem: Problem) -> int:
    scales = math.prod(format_of(problem).scale_shape((problem.batch, problem.m, problem.k)))
    return flops(problem) * (parse(problem.x).bits + parse(problem.out).bits) // 8 + 4 * scales


def awkward_shapes() -> list[dict[str, int]]:
    return [
        {"m": 1, "k": 1},
        {"m": 5, "k": 1076},
        {"m": 130, "k": 320},
        {"m": 2, "k": 40008},
        {"m": 37, "k": 136, "batch": 3},
    ]
