"""What the peers for quantized weights share, on the CPU and on a GPU."""

from collections.abc import Callable

import torch

from workbench.core import Problem
from workbench.formats import packing, parse
from workbench.ops.linear import LinearArgs, activate, operands, up_branch

from ..cpu import codes as native_codes

Call = Callable[[], torch.Tensor]

GROUPS = (32, 64, 128, 256)


def not_in_groups(problem: Problem, bits: tuple[int, ...]) -> str:
    form = parse(problem.weight)
    grouped = form.block_rows == 1 and form.block_cols in GROUPS and problem.k % form.block_cols == 0
    fits = form.is_integer and form.bits in bits and grouped and problem.batch == 1
    return "" if fits else f"it takes one layer, of {bits} bits in whole groups of {GROUPS}"


def unsigned(problem: Problem, args: LinearArgs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, fp32 scales and zero points."""
    form, scales, zeros = parse(problem.weight), args.weight_scales, args.weight_zeros
    assert scales is not None
    raised = packing.offset(form.bits, form.dtype)
    unpack = native_codes.unpack if args.weight.is_cpu else packing.unpack
    codes = args.weight if form.bits == 8 else unpack(args.weight, form.bits, problem.k, form.dtype, packing.lanes)
    codes = codes.view(torch.uint8) + raised
    return codes, scales.float(), torch.full_like(scales, raised, dtype=torch.uint8) if zeros is None else zeros


def with_epilogue(product: Callable[[Problem, LinearArgs], Call], problem: Problem, args: LinearArgs) -> None:
    total = product(problem, args)().float() * args.alpha
    for addend, factor in ((args.bias, 1.0), (args.residual, args.beta)):
        if addend is not None:
            total.add_(addend, alpha=factor)
    args.out.copy_(activate(total, args.activation))


def dense_product(problem: Problem, args: LinearArgs, dtype: torch.dtype) -> Call:
    """Only the product. Gated, it is one product for both weights."""
    x, weight = operands(problem, args, dtype)
    if problem.gated:
        weight = torch.cat([weight, operands(problem, up_branch(args), dtype)[1]], -2)
    return lambda: x @ weight.mT


def int4_affine(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    """As torch's int4 kernels take them: a weight is (code - 8) · scale + offset."""
    return torch.stack([scales.T, ((8 - zeros.float()) * scales).T], -1).bfloat16()
