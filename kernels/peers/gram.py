"""`x.T @ x` through torch, which multiplies both triangles."""

import torch

from workbench.core import Config, Launch, Problem, kernel
from workbench.ops.gram import SIGNATURES, GramArgs, oriented

from .pytorch import fp32_precision


def _by_cublas(problem: Problem, args: GramArgs) -> None:
    x = oriented(problem, args.x).tril() if problem.option("triangular") else args.x
    x, out = (x[0, 0], args.out[0, 0]) if problem.batch == 1 else (x, args.out)
    with fp32_precision(problem.x):
        torch.matmul(x.mT, x, out=out)


@kernel("gram", formats=SIGNATURES["gram"].formats, archs=range(80, 1000), needs="sm_80", priority=-10, peer=True)
def cublas_gram(problem: Problem, args: GramArgs, config: Config) -> list[Launch]:
    return [Launch(_by_cublas, (), (problem, args))]
