"""The products. `wb.matmul` is the first of them too.

linear         out = activation(alpha · x · weightᵀ + bias + beta · residual)
gated_linear   out = activation(x · weightᵀ + bias) · (x · upᵀ + up_bias) / out_scale

If a problem is `normed`, x first goes through `rms_norm`. If it is `chained`, it is a step of a model: the kernels
before it do not write its weight, and that is read just once.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..core import Machine, Problem, Signature, cdiv
from ..core.signature import Argument, PublicCall
from ..formats import packing, parse
from ..formats.reference import Quantized, dequantize
from .bounds import Bounds
from .quantize import random_operand
from .rms_norm import normalized

DEQUANTIZED_AT_ONCE = 2**20
BUCKETS = (1, 2, 4, 16, 32, 64, 128, 256, 512, 1024, 2048)


def _check(problem: Problem) -> None:
    x, weight, out = parse(problem.x), parse(problem.weight), parse(problem.out)
    if not x.quantized and not weight.quantized and x != weight:
        raise ValueError(f"weight is {problem.weight!r} and x is {problem.x!r}; unquantized, they must be the same")
    if x.quantized and problem.option("normed"):
        raise ValueError(f"x is {problem.x!r}; only an unquantized x can be normed")
    if out.quantized and not (problem.gated and out.is_fp8 and out.per_tensor):
        raise ValueError(f"out is {problem.out!r}; it must be fp16, bf16 or fp32, or for gated_linear e4m3 or e5m2")


def _call(problem: Problem) -> PublicCall:
    (m, n, k), batch = problem.mnk, (problem.batch,) * (problem.batch > 1)
    x = Argument((*batch, m, k), problem.x, problem.layout[0] == "t")
    weight = Argument((*batch, n, k), problem.weight, problem.layout[1] == "n")
    keywords: dict[str, object] = {"tf32": True} if problem.x == "tf32" else {}
    keywords |= {"accumulate": "fast"} if problem.accumulate == "fast" else {}
    keywords |= {"activation": problem.activation} if problem.activation or problem.gated else {}
    if problem.gated:
        return PublicCall("gated_linear", [x, weight, weight], keywords)
    return PublicCall("linear", [x, weight, *[Argument((n,), problem.out)] * problem.bias], keywords)


SIGNATURES = {
    name: Signature(
        {"m": "m", "n": "n", "k": "k", "batch": "batch"},
        varying="m",
        buckets=BUCKETS,
        fields=("weight", "out", "layout", "bias", "activation", "accumulate", *more),
        options={"normed": False, "chained": False},
        check=_check,
        call=_call,
    )
    for name, more in (("linear", ("residual",)), ("gated_linear", ()))
}


class LinearArgs(NamedTuple):
    """Tensors have any strides, and share up to two leading batch axes; a broadcast axis has stride 0.

    Quantized operands are codes, with scales in the blocks that the problem's formats name. Weights of fewer than 8
    bits are packed along K. Scales are fp32, but for those of packed or asymmetric weights, which may be narrower.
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
    weight_zeros: torch.Tensor | None = None  # like the scales, in uint8
    up_zeros: torch.Tensor | None = None
    weight_factors: torch.Tensor | None = None  # [..., n, 1], fp32: a second level of scales, as NVFP4 has
    up_factors: torch.Tensor | None = None
    order: torch.Tensor | None = None  # [k], int32, contiguous: the term of x that each of the weight's meets
    norm_weight: torch.Tensor | None = None  # [k], of x's dtype, if the problem is normed
    norm_eps: float = 1e-2
    counts: torch.Tensor | None = None  # [groups], int32, contiguous: only for grouped_linear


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


def scale_dtype(problem: Problem, name: str) -> torch.dtype:
    """As `wb.quantize` gives them, for a weight of x's dtype, or beside 8-bit x the output's."""
    wide = problem.x if problem.weight_only else problem.out if problem.w4a8 and problem.on_gpu else "fp32"
    return parse(name).scale_dtype(torch.float32 if parse(wide).quantized else parse(wide).dtype)


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> LinearArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    m, n, k = problem.mnk
    batch, out_form = (problem.batch,) * (problem.batch > 1), parse(problem.out)

    def operand(rows: int, name: str, k_major: bool) -> list[Any]:
        # Outputs near 1 keep fp16 in range, and let the bias and the activation matter.
        values, *blocks = random_operand((*batch, rows, k), parse(name), device, generator, k**-0.25)
        assert values is not None
        if blocks[0] is not None:
            blocks[0] = blocks[0].to(scale_dtype(problem, name))
        laid_out = values if k_major else values.mT.contiguous().mT
        return [laid_out, *(None if each is None else each.expand(*batch, -1, -1) for each in blocks)]

    def factors(deviations: float) -> torch.Tensor | None:
        """As for a weight whose largest value is so large."""
        form = parse(problem.weight)
        size = deviations * k**-0.25 / (448 * form.largest or 1)
        return torch.full((), size, device=device).expand(*batch, n, 1) if form.rule.has_tensor_scale else None

    def addend(*shape: int) -> torch.Tensor:
        return random_operand(shape, parse("bf16") if out_form.quantized else out_form, device, generator)[0]

    x, x_scales, _ = operand(m, problem.x, problem.layout[0] == "n")
    weight, weight_scales, zeros = operand(n, problem.weight, problem.layout[1] == "t")
    out = torch.empty((*batch, m, n), dtype=out_form.dtype, device=device)
    bias, residual = addend(n) if problem.bias else None, addend(*batch, m, n) if problem.residual else None
    args = LinearArgs(x, weight, out, bias, residual, 1.0, 1.0, problem.activation, machine, x_scales, weight_scales)
    args = args._replace(weight_zeros=zeros, weight_factors=factors(4))
    if problem.option("normed"):
        args = args._replace(norm_weight=random_operand((k,), parse(problem.x), device, generator, k**-0.25)[0])
    if not problem.gated:
        return args
    up, up_scales, up_zeros = operand(n, problem.weight, problem.layout[1] == "t")
    out_scale = torch.full((), 0.03, device=device) if out_form.quantized else None
    up_bias = addend(n) if problem.bias else None
    args = args._replace(up=up, up_scales=up_scales, up_zeros=up_zeros, up_factors=factors(5))
    return args._replace(up_bias=up_bias, out_scale=out_scale)


def x_values(problem: Problem, args: LinearArgs, dtype: torch.dtype) -> torch.Tensor:
    """In the weight's order of K."""
    x = args.x if args.x_scales is None else dequantize(Quantized(args.x, args.x_scales), parse(problem.x), dtype)
    if args.norm_weight is not None:
        x = normalized(x.to(dtype), args.norm_weight, args.norm_eps)
    return (x if args.order is None else x[..., args.order]).to(dtype)


def operands(problem: Problem, args: LinearArgs, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of x and of the weight, both in the weight's order of K."""
    weight, form = args.weight, parse(problem.weight)
    if args.weight_scales is not None:
        codes = packing.restored(weight, form, args.x.shape[-1])
        weight = dequantize(Quantized(codes, args.weight_scales, args.weight_zeros, args.weight_factors), form, dtype)
    return x_values(problem, args, dtype), weight.to(dtype)


def up_branch(args: LinearArgs) -> LinearArgs:
    assert args.up is not None
    parts = {f"weight_{part}": getattr(args, f"up_{part}") for part in ("scales", "zeros", "factors")}
    return args._replace(weight=args.up, bias=args.up_bias, **parts)


def _before_activation(problem: Problem, args: LinearArgs, dtype: torch.dtype) -> torch.Tensor:
    if parse(problem.x).is_integer and not problem.scaled_along_k:
        x_scales, scales = args.x_scales, args.weight_scales
        assert x_scales is not None
        assert scales is not None
        unscaled = args._replace(x_scales=None, weight_scales=torch.ones_like(scales))
        x, weight = operands(problem, unscaled, torch.float64)
        total = (x @ weight.mT).to(dtype) * x_scales * scales.mT  # exact sums, as the kernels' are
    else:
        x, weight = operands(problem, args, dtype)
        total = x @ weight.mT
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
        total *= _before_activation(problem, up_branch(args), dtype)
    if args.out_scale is None:
        return total
    largest = parse(problem.out).largest
    return (total / args.out_scale).clamp(-largest, largest).masked_fill(total.isinf(), math.nan)


def slabs(problem: Problem, args: LinearArgs, width: int = 0) -> Iterator[LinearArgs]:
    """The product a few columns at a time, so that a quantized weight is never held whole in fp32.

    A given `width` must hold whole blocks.
    """
    form, (*batch, n, _) = parse(problem.weight), args.weight.shape
    height = form.block_rows or 1
    usual = cdiv(DEQUANTIZED_AT_ONCE, max(1, math.prod(batch)) * problem.k * height) * height if form.quantized else n
    width = width or usual
    for start in range(0, n, width):
        columns = slice(start, start + width)
        blocks = slice(start // height, cdiv(start + width, height)) if form.block_rows else slice(None)
        indices: dict[str, tuple[Any, ...]] = dict.fromkeys(("out", "residual", "bias", "up_bias"), (..., columns))
        for name in ("weight", "up"):
            indices[name] = indices[f"{name}_factors"] = ..., columns, slice(None)
            indices[f"{name}_scales"] = indices[f"{name}_zeros"] = ..., blocks, slice(None)
        given = {name: tensor for name in indices if (tensor := getattr(args, name)) is not None}
        yield args._replace(**{name: tensor[indices[name]] for name, tensor in given.items()})


def by_definition(problem: Problem, args: LinearArgs) -> None:
    for slab in slabs(problem, args):
        slab.out.copy_(compute(problem, slab, torch.float32))


def summing_error(element: str, terms: int) -> float:
    """Of an fp32 sum, relative to a typical one, on data of mixed signs."""
    # Rounding errors add up as the root of K. Tensor cores truncate, and that error adds up as K.
    return 2**-22 * (4 + math.sqrt(terms)) + (0 if element in ("fp32", "int8") else 2**-27 * terms)


def product_error(problem: Problem) -> float:
    k, x = problem.k, parse(problem.x)
    error = summing_error(x.element.name, k)
    if problem.option("normed"):
        error += torch.finfo(x.dtype).eps / 2  # x is rounded again
    if problem.weight_only and problem.on_gpu and x.bits == 16:
        return error + torch.finfo(x.dtype).eps / 2  # tensor cores take the weights rounded to x's dtype
    if x.name == "tf32":
        return error + 2**-9  # both operands are cut to 11 bits
    if x.is_fp8:
        # Hopper keeps about 14 bits of an FP8 sum: for 128 terms at a time, or for all of K if "fast".
        return error + 2**-11 + (2**-20 * k if problem.accumulate == "fast" else 0)
    return error


def _slack(problem: Problem, args: LinearArgs) -> torch.Tensor:
    """What each value may be off by before the activation."""
    x_norms, weight_norms = (
        torch.linalg.vector_norm(each, dim=-1).float() for each in operands(problem, args, torch.float64)
    )
    slack = x_norms[..., :, None] * weight_norms[..., None, :]
    slack *= abs(args.alpha) / math.sqrt(problem.k) * product_error(problem)
    for addend, factor in ((args.bias, 1.0), (args.residual, args.beta)):
        if addend is not None:
            slack += addend.float().abs() * (abs(factor) * 2**-21)
    return slack


def expected(problem: Problem, args: LinearArgs) -> Bounds:
    value, slack = compute(problem, args, torch.float64), _slack(problem, args)
    if args.up is not None:
        gate, up = (_before_activation(problem, each, torch.float32).abs_() for each in (args, up_branch(args)))
        slack = slack * up + _slack(problem, up_branch(args)) * (gate + slack)
    if args.out_scale is not None:
        slack /= args.out_scale
    return Bounds.around(value, slack, args.out.dtype)


def flops(problem: Problem) -> int:
    return 2 * problem.batch * problem.m * problem.n * problem.k * (1 + problem.gated)


def traffic(problem: Problem) -> int:
    """Scales count for weights in groups, but beside FP8 they add at most 3%, and are left out."""
    (m, n, k), weight = problem.mnk, parse(problem.weight)
    blocks = math.prod(weight.scale_shape((n, k))) if not weight.is_fp8 and weight.block_cols else 0
    weight_bits = n * k * weight.bits + blocks * 8 * (scale_dtype(problem, weight.name).itemsize + weight.asym)
    read = m * k * parse(problem.x).bits + (1 + problem.gated) * weight_bits
    return problem.batch * (read + (1 + problem.residual) * m * n * parse(problem.out).bits) // 8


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
