"""Draws a token from each row of logits. At temperature 0 it is the first of the largest.

Otherwise weights are exp(logit / temperature). `top_k` keeps those as large as the k-th. Of those, `top_p` keeps each
that has less than that share of the weight above it. The token is the one with the most weight over a draw from the
exponential distribution. That draw is a hash of the seed, the row, its position and the token, so nothing has a state.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..formats import parse
from .quantize import random_operand

# The settings that a problem is measured with. One kernel serves all, since they lie on the device.
RULES = {
    "greedy": (0, 0, 1),
    "temperature": (0.8, 0, 1),
    "top_k": (0.8, 50, 1),
    "top_p": (0.8, 0, 0.9),
    "both": (2, 50, 0.9),
}
ROOM = 1e-4  # relative, for a kernel's fp32 weights and sums

SIGNATURES = {
    "sample": Signature(
        {"m": "rows", "n": "vocabulary"}, formats=("fp32",), options={"rule": "greedy"}, choices={"rule": tuple(RULES)}
    )
}


class SampleArgs(NamedTuple):
    """All are contiguous."""

    logits: torch.Tensor  # [m, n]
    settings: torch.Tensor  # fp32: the temperature; top_k, or 0 for all; top_p
    seed: torch.Tensor  # [1], int64
    positions: torch.Tensor  # [m], int32
    out: torch.Tensor  # [m], int64
    machine: Machine


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out",)


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> SampleArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    logits = random_operand((problem.m, problem.n), parse("fp32"), device, generator, 2.0)[0]
    settings = torch.tensor(RULES[problem.option("rule")], dtype=torch.float32, device=device)
    rows = torch.arange(problem.m, device=device)
    return SampleArgs(logits, settings, torch.tensor([seed], device=device), 7 * rows.int(), rows, machine)


def _mixed(state: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output for this state. torch shifts signed numbers, hence the masks."""
    state = state + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        state = (state ^ (state >> shift & 2 ** (64 - shift) - 1)) * factor
    return state


def _race(args: SampleArgs, dtype: torch.dtype, room: float = 0.0) -> torch.Tensor:
    """Each token's weight over its draw; -1 for one that is not kept. No value reaches the host."""
    (m, n), logits, (temperature, top_k, top_p) = args.logits.shape, args.logits.to(dtype), args.settings.to(dtype)
    rows, tokens = (torch.arange(size, device=logits.device) for size in (m, n))
    starts = _mixed(_mixed(args.seed) + (rows << 32) + args.positions)
    uniform = ((_mixed(starts[:, None] + tokens) >> 32 & 2**32 - 1).to(dtype) + 0.5) * 2**-32
    ordered = logits.sort(descending=True).values
    weights, shares = (((each - ordered[:, :1]) / temperature).exp() for each in (logits, ordered))
    last = torch.where(top_k > 0, top_k.clamp(max=n), n).long() - 1
    in_top_k = ordered >= ordered.gather(1, last.expand(m, 1))
    sums = (shares * in_top_k).cumsum(1)
    is_kept = in_top_k & ((sums - shares < top_p * (1 + room) * sums[:, -1:]) | (top_p >= 1))
    least = ordered.gather(1, is_kept.sum(1, keepdim=True).clamp(min=1) - 1)
    scores = (weights / -torch.log1p(-uniform.clamp(max=1 - 2**-24))).masked_fill(logits < least, -1)
    return torch.where(temperature > 0, scores, (tokens == logits.argmax(1, keepdim=True)).to(dtype))


def by_definition(problem: Problem, args: SampleArgs) -> None:
    args.out.copy_(_race(args, torch.float32).argmax(1))


@dataclass(frozen=True)
class _Winners:
    allowed: torch.Tensor  # [m, n]

    def judge(self, args: SampleArgs, *, peer: bool = False) -> tuple[float, str]:
        tokens = args.out.clamp(0, self.allowed.shape[1] - 1)
        wrong = int((~self.allowed.gather(1, tokens[:, None])[:, 0] | (tokens != args.out)).sum())
        return wrong / len(tokens), f"{wrong} of {len(tokens)} tokens are wrong" if wrong else ""


def expected(problem: Problem, args: SampleArgs) -> _Winners:
    best = _race(args, torch.float64, -ROOM).amax(1, keepdim=True)
    return _Winners(_race(args, torch.float64, ROOM) >= best * (1 - ROOM))


def flops(problem: Problem) -> int:
    return problem.m * problem.n


def traffic(problem: Problem) -> int:
    return 4 * problem.m * problem.n


def awkward_shapes() -> list[dict[str, int]]:
    return [{"m": 1, "n": 1}, {"m": 40, "n": 7}, {"m": 33, "n": 1003}, {"m": 5, "n": 50257}]
