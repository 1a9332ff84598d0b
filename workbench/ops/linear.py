"""The products. `wb.matmul` is the first of them too.

linear         out = activation(alpha · x · weightᵀ + bias + beta · residual)
gated_linear   out = activation(x · weightᵀ + bias) · (x · upᵀ + up_bias) / out_scale
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..core import Machine, Problem
from ..formats import parse
from ..formats.reference import Quantized, dequantize
from .quantize import random_operand


class LinearArgs(NamedTuple):
    """Tensors have any strides, and share up to two leading batch axes; a broadcast axis has stride 0.

    Quantized operands are codes, with fp32 scales in the blocks that the problem's formats name.
    """

    x: torch.Tensor  # [..., m, k]
    weight: torch.Tensor  # [..., n, k]
    out: torch.Tensor  # [..., m, n]
    bias: torch.Tensor | None  # [n]
    residual: torch.Tensor | None  # [..., m, n]
    alpha: float
    beta: float
    activation: str | None
    machine: Machine
    x_scales: torch.Tensor | None = None  # [..., blocks down, blocks along K]
    weight_scales: torch.Tensor | None = None
    up: torch.Tensor | None = None  # like the weight, which is then the gate
    up_scales: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    out_scale: torch.Tensor | None = None  # one value, for an FP8 output


def activate(values: torch.Tensor, activation: str | None) -> torch.Tensor:
    """In place."""
    if activation == "relu":
        values.relu_()
    elif activation == "silu":
        F.silu(values, inplace=True)
    elif activation is not None:
        torch.ops.aten.gelu_(values, approximate="tanh" if activation == "gelu_tanh" else "none")
    return values


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out",)


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> LinearArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    m, n, k = problem.mnk
    batch, out_form = (problem.batch,) * (problem.batch > 1), parse(problem.out)

    def operand(rows: int, name: str, k_major: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        # Outputs near 1 keep fp16 in range, and let the bias and the activation matter.
        values, scales = random_operand((*batch, rows, k), parse(name), device, generator, k**-0.25)
        return values if k_major else values.mT.contiguous().mT, None if scales is None else scales.expand(
            *batch, -1, -1
        )

    def addend(*shape: int) -> torch.Tensor:
        return random_operand(shape, parse("bf16") if out_form.quantized else out_form, device, generator)[0]

    x, x_scales = operand(m, problem.x, problem.layout[0] == "n")
    weight, weight_scales = operand(n, problem.weight, problem.layout[1] == "t")
    out = torch.empty((*batch, m, n), dtype=out_form.dtype, device=device)
    bias, residual = addend(n) if problem.bias else None, addend(*batch, m, n) if problem.residual else None
    args = LinearArgs(x, weight, out, bias, residual, 1.0, 1.0, problem.activation, machine, x_scales, weight_scales)
    if not problem.gated:
        return args
    up, up_scales = operand(n, problem.weight, problem.layout[1] == "t")
    out_scale = torch.full((), 0.03, device=device) if out_form.quantized else None
    return args._replace(up=up, up_scales=up_scales, up_bias=addend(n) if problem.bias else None, out_scale=out_scale)


def _values(codes: torch.Tensor, scales: torch.Tensor | None, name: str, dtype: torch.dtype) -> torch.Tensor:
    return codes.to(dtype) if scales is None else dequantize(Quantized(codes, scales), parse(name), dtype)


def _up_branch(args: LinearArgs) -> LinearArgs:
    assert args.up is not None
    return args._replace(weight=args.up, weight_scales=args.up_scales, bias=args.up_bias)


def _before_activation(problem: Problem, args: LinearArgs, dtype: torch.dtype) -> torch.Tensor:
    if parse(problem.x).is_integer and not problem.scaled_along_k:
        assert args.x_scales is not None
        assert args.weight_scales is not None
        whole_sums = (args.x.double() @ args.weight.double().mT).to(dtype)  # exact, as the kernels' are
        total = whole_sums * args.x_scales * args.weight_scales.mT
    else:
        x = _values(args.x, args.x_scales, problem.x, dtype)
        total = x @ _values(args.weight, args.weight_scales, problem.weight, dtype).mT
    if args.alpha != 1:
        total *= args.alpha
    if args.bias is not None:
        total += args.bias
    if args.residual is not None:
        total.add_(args.residual, alpha=args.beta)
    return total


def compute(problem: Problem, args: LinearArgs, dtype: torch.dtype) -> torch.Tensor:
    """The definition, in plain PyTorch, with every step in `dtype`."""
    total = activate(_before_activation(problem, args, dtype), args.activation)
    if args.up is not None:
        total *= _before_activation(problem, _up_branch(args), dtype)
    if args.out_scale is None:
        return total
    largest = parse(problem.out).largest
    return (total / args.out_scale).clamp(-largest, largest).masked_fill(total.isinf(), math.nan)


@dataclass(frozen=True)
class Bounds:
    value: torch.Tensor  # in float64
    element_bound: torch.Tensor
    norm_bound: float

    def judge(self, args: LinearArgs, *, peer: bool = False) -> tuple[float, str]:
        """A peer is judged by norm alone, with room for the extra roundings of its unfused steps."""
        out = args.out
        difference = (out.double() - self.value).abs_()
        distance = float(torch.linalg.vector_norm(difference))
        error = distance / (float(torch.linalg.vector_norm(self.value)) or 1.0)
        outside = ~(difference <= self.element_bound)  # true for NaN too
        if not peer and (count := int(outside.sum())):
            first = tuple(int(i) for i in torch.unravel_index(outside.flatten().byte().argmax(), out.shape))
            given, right = float(out[first]), float(self.value[first])
            return error, f"{count} of {out.numel()} outputs are wrong; {list(first)} is {given:.6g}, not {right:.6g}"
        if not distance <= self.norm_bound * (4 if peer else 1):
            return error, f"the relative error is {error:.2g}, more than rounding explains"
        return error, ""


def _summing_error(problem: Problem) -> float:
    """Relative to a typical sum, on data of mixed signs."""
    k, element = problem.k, parse(problem.x).element
    # Rounding errors add up as the root of K. Tensor cores truncate, and that error adds up as K.
    error = 2**-22 * (4 + math.sqrt(k)) + (0 if element in ("fp32", "int8") else 2**-27 * k)
    if element == "tf32":
        return error + 2**-9  # both operands are cut to 11 bits
    if element in ("e4m3", "e5m2"):
        # Hopper keeps about 14 bits of an FP8 sum: for 128 terms at a time, or for all of K if "fast".
        return error + 2**-11 + (2**-20 * k if problem.accumulate == "fast" else 0)
    return error


def _slack(problem: Problem, args: LinearArgs) -> torch.Tensor:
    """What each value may be off by before the activation."""
    operands = (args.x, args.x_scales, problem.x), (args.weight, args.weight_scales, problem.weight)
    x_norms, weight_norms = (
        torch.linalg.vector_norm(_values(*each, torch.float64), dim=-1).float() for each in operands
    )
    slack = x_norms[..., :, None] * weight_norms[..., None, :]
    slack *= abs(args.alpha) / math.sqrt(problem.k) * _summing_error(problem)
    for addend, factor in ((args.bias, 1.0), (args.residual, args.beta)):
        if addend is not None:
            slack += addend.float().abs() * (abs(factor) * 2**-21)
    return slack


def expected(problem: Problem, args: LinearArgs) -> Bounds:
    """Allows one rounding of the output, and what the sums can lose."""
    value, slack = compute(problem, args, torch.float64), _slack(problem, args)
    if args.up is not None:
        gate, up = (_before_activation(problem, each, torch.float32).abs_() for each in (args, _up_branch(args)))
        slack = slack * up + _slack(problem, _up_branch(args)) * (gate + slack)
    if args.out_scale is not None:
        slack /= args.out_scale
    number = torch.finfo(args.out.dtype)
    rounding = value.abs().float().mul_(max(number.eps / 2, 2**-21)).add_(number.tiny * number.eps)
    norm_bound = float(torch.linalg.vector_norm(rounding + slack, dtype=torch.float64))
    return Bounds(value, rounding.add_(slack, alpha=8), norm_bound)


def flops(problem: Problem) -> int:
    return 2 * problem.batch * problem.m * problem.n * problem.k * (1 + problem.gated)


def traffic(problem: Problem) -> int:
    """Scales are left out: they add at most 3%."""
    m, n, k = problem.mnk
    operands = m * k * parse(problem.x).bits + (1 + problem.gated) * n * k * parse(problem.weight).bits
    return problem.batch * (operands + (1 + problem.residual) * m * n * parse(problem.out).bits) // 8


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
