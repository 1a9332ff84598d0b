"""PyTorch's own products: cuBLAS as the peer on a GPU, and the plain path where no kernel of ours applies."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from workbench.core import Config, Launch, Problem, kernel
from workbench.core.kernel import CPU
from workbench.ops.linear import LinearArgs, activate, compute


@contextmanager
def _fp32_precision(element: str) -> Iterator[None]:
    backend = torch.backends.cuda.matmul
    before = backend.fp32_precision
    backend.fp32_precision = "tf32" if element == "tf32" else "ieee"
    try:
        yield
    finally:
        backend.fp32_precision = before


def _by_cublas(args: LinearArgs, element: str) -> None:
    """The fewest calls that torch offers: cuBLAS fuses one addend, and relu or tanh gelu after a bias."""
    x, weight, out, activation = args.x, args.weight.mT, args.out, args.activation
    given = [(args.bias, 1.0), (args.residual, args.beta)]
    addends = [(addend, factor) for addend, factor in given if addend is not None]
    simple = x.dim() <= 3 and out.is_contiguous()
    with _fp32_precision(element):
        if not simple or (out.dtype != x.dtype and out.dtype != torch.float32):
            out.copy_(compute(args, torch.float32))
            return
        product, fused = (torch.mm, torch.addmm) if x.dim() == 2 else (torch.bmm, torch.baddbmm)
        if addends and addends[0][0].dtype == x.dtype == out.dtype:
            addend, factor = addends.pop(0)
            if addend.dim() == 1 and x.dim() == 2 and not addends and activation in ("relu", "gelu_tanh"):
                torch._addmm_activation(addend, x, weight, alpha=args.alpha, use_gelu=activation != "relu", out=out)
                return
            fused(addend, x, weight, beta=factor, alpha=args.alpha, out=out)
        else:
            product(x, weight, *[out.dtype] * (out.dtype != x.dtype), out=out)
            if args.alpha != 1:
                out *= args.alpha
    for addend, factor in addends:
        out.add_(addend, alpha=factor)
    activate(out, activation)


def _by_definition(args: LinearArgs) -> None:
    with torch.autocast("cpu", enabled=False):
        args.out.copy_(compute(args, torch.float32))


@kernel("linear", archs=range(1, 1000), needs="a GPU", priority=-10, peer=True)
def cublas(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_by_cublas, (), (args, problem.x))]


@kernel("linear", archs=(CPU,), needs="CPU tensors", priority=-10, peer=True)
def pytorch(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_by_definition, (), (args,))]
