"""cuBLAS, through torch, as the peer for unquantized products."""

import torch

from workbench.backends.torch_private import addmm_activation
from workbench.core import Config, Launch, Problem, kernel
from workbench.core.problem import PRODUCTS
from workbench.ops.linear import LinearArgs, activate, compute

from .pytorch import by_definition, fp32_precision


def _by_cublas(problem: Problem, args: LinearArgs) -> None:
    """The fewest calls that torch offers: cuBLAS fuses one addend, and relu or tanh gelu after a bias."""
    x, weight, out, activation = args.x, args.weight.mT, args.out, args.activation
    given = [(args.bias, 1.0), (args.residual, args.beta)]
    addends = [(addend, factor) for addend, factor in given if addend is not None]
    simple = x.dim() <= 3 and out.is_contiguous()
    with fp32_precision(problem.x):
        if not simple or (out.dtype != x.dtype and out.dtype != torch.float32):
            out.copy_(compute(problem, args, torch.float32))
            return
        product, fused = (torch.mm, torch.addmm) if x.dim() == 2 else (torch.bmm, torch.baddbmm)
        if addends and addends[0][0].dtype == x.dtype == out.dtype:
            addend, factor = addends.pop(0)
            if addend.dim() == 1 and x.dim() == 2 and not addends and activation in ("relu", "gelu_tanh"):
                addmm_activation.out(addend, x, weight, alpha=args.alpha, use_gelu=activation != "relu", out=out)
                return
            fused(addend, x, weight, beta=factor, alpha=args.alpha, out=out)
        else:
            product(x, weight, *[out.dtype] * (out.dtype != x.dtype), out=out)
            if args.alpha != 1:
                out *= args.alpha
    for addend, factor in addends:
        out.add_(addend, alpha=factor)
    activate(out, activation)


def _gated_by_cublas(problem: Problem, args: LinearArgs) -> None:
    assert args.up is not None
    if args.out_scale is not None:
        by_definition(problem, args)
        return
    up = args._replace(weight=args.up, bias=args.up_bias, out=torch.empty_like(args.out), activation=None, up=None)
    _by_cublas(problem, args._replace(up=None))
    _by_cublas(problem, up)
    args.out.mul_(up.out)


@kernel(PRODUCTS, archs=range(1, 1000), needs="a GPU", priority=-10, peer=True)
def cublas(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_gated_by_cublas if problem.gated else _by_cublas, (), (problem, args))]
