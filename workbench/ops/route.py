"""A router's choice: each token's `chosen` largest logits in falling order, and their shares of the softmax.

That is over the chosen if `normalized`, and otherwise over all. Of equal logits, the first goes first. A row that
holds NaN gets weights of NaN, whatever its ids.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..formats import parse
from .bounds import Bounds
from .quantize import random_operand


def _check(problem: Problem) -> None:
    if problem.option("chosen") > problem.n:
        raise ValueError(f"chosen is {problem.option('chosen')}; it must be at most the {problem.n} experts")


SIGNATURES = {
    "route": Signature(
        {"m": "tokens", "n": "experts"}, formats=("fp32",), options={"chosen": 1, "normalized": False}, check=_check
    )
}


class RouteArgs(NamedTuple):
    """All are contiguous."""

    logits: torch.Tensor  # [tokens, experts]
    out: torch.Tensor  # [tokens, chosen], fp32: the weights
    ids: torch.Tensor  # the same, int64
    machine: Machine


def outputs(problem: Problem) -> tuple[str, ...]:
    return "out", "ids"


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> RouteArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    logits = random_operand((problem.m, problem.n), parse("fp32"), device, generator, 2.0)[0]
    out = logits.new_empty(problem.m, problem.option("chosen"))
    return RouteArgs(logits, out, out.long(), machine)


def _chosen(problem: Problem, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (ordered, ids), chosen = logits.sort(descending=True, stable=True), problem.option("chosen")
    return ordered[:, : chosen if problem.option("normalized") else None].softmax(1)[:, :chosen], ids[:, :chosen]


def by_definition(problem: Problem, args: RouteArgs) -> None:
    for target, values in zip((args.out, args.ids), _chosen(problem, args.logits), strict=True):
        target.copy_(values)


@dataclass(frozen=True)
class _Choice:
    weights: Bounds
    ids: torch.Tensor

    def judge(self, args: RouteArgs, *, peer: bool = False) -> tuple[float, str]:
        error, fault = self.weights.judge(args, peer=peer)
        wrong = int((args.ids != self.ids).sum())
        return error, f"{wrong} of {self.ids.numel()} ids are wrong" if wrong else fault


def expected(problem: Problem, args: RouteArgs) -> _Choice:
    weights, ids = _chosen(problem, args.logits.double())
    return _Choice(Bounds.around(weights, 2**-20 * weights.float(), torch.float32), ids)


def flops(problem: Problem) -> int:
    return problem.m * problem.n


def traffic(problem: Problem) -> int:
    return int(problem.m * (4 * problem.n + 12 * problem.option("chosen")))


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "n": 1},
        {"m": 3, "n": 128, "options": {"chosen": 8, "normalized": True}},
        {"m": 9, "n": 5, "options": {"chosen": 5}},
        {"m": 7, "n": 333, "options": {"chosen": 6}},
    ]
