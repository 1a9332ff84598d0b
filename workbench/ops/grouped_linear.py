"""out = activation(x · weightᵀ + bias), where each group of x's rows has a weight and a bias of its own.

`counts` gives the groups' rows, in turn. A negative count is 0, a group ends where x does, and rows after the last
group give zeros. A problem's rows are routed at random; with `hot`, half of them go to so many groups.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch

from ..core import Machine, Problem, Signature
from ..formats import parse
from . import linear
from .bounds import Bounds
from .linear import LinearArgs

EVEN = 2**30  # as `hot`: no group is favoured
OF_GROUPS = ("weight", "weight_scales", "weight_zeros", "weight_factors", "bias")


def check_routing(problem: Problem) -> None:
    if EVEN != (hot := problem.option("hot")) > problem.batch // 2:
        raise ValueError(f"hot is {hot}; it must be at most half of the {problem.batch} groups")


def _check(problem: Problem) -> None:
    plain_product(problem, 1)
    check_routing(problem)


SIGNATURES = {
    "grouped_linear": Signature(
        {"m": "rows", "n": "n", "k": "k", "batch": "groups"},
        fields=("weight", "out", "bias", "activation"),
        options={"hot": EVEN},
        varying="rows",
        unseen=("hot",),
        buckets=linear.BUCKETS,
        check=_check,
    )
}


def plain_product(problem: Problem, m: int, **changes: Any) -> Problem:
    """Of one group with so many rows."""
    fields: dict[str, Any] = {"op": "linear", "m": m, "batch": 1, "options": {}}
    return replace(problem, **fields | changes)


def _chances(groups: int, hot: int, chosen: int) -> torch.Tensor:
    if hot == EVEN:
        return torch.full((groups,), 1 / groups, dtype=torch.float64, device="cpu")
    share = min(0.5, hot / chosen)  # a token meets an expert once at most
    each = [share / hot] * hot + [(1 - share) / (groups - hot)] * (groups - hot)
    return torch.tensor(each, dtype=torch.float64, device="cpu")


def _chosen(problem: Problem) -> int:
    return int(dict(problem.options).get("chosen", 1))


def chances(problem: Problem) -> torch.Tensor:
    """Of each group, for a row."""
    return _chances(problem.batch, problem.option("hot"), _chosen(problem))


def with_skew(problem: Problem, counts: torch.Tensor) -> Problem:
    """With the `hot`, a power of two, at which as many pairs of rows share a group as in these counts.

    Skew that chance explains, by three deviations, is none. So one layer's calls make few problems.
    """
    rows, chosen, groups = counts.cpu().double(), _chosen(problem), problem.batch
    seen, pairs = float((rows * (rows - 1)).sum() / 2), float(rows.sum() * (rows.sum() - chosen) / 2)
    if seen <= (even := max(pairs, 0) / groups) + 3 * even**0.5:
        return problem
    hots = [EVEN, *(2**power for power in range((groups // 2).bit_length()))]
    hot = min(hots, key=lambda hot: abs(pairs * float(_chances(groups, hot, chosen).square().sum()) - seen))
    return replace(problem, options=dict(problem.options) | {"hot": hot})


@lru_cache(maxsize=4096)
def groups_met(problem: Problem, rows: int) -> int:
    """On average, by so many rows."""
    return max(1, round(float((1 - (1 - chances(problem)) ** rows).sum())))


@lru_cache(maxsize=4096)
def usual_rows(problem: Problem) -> int:
    """In the group of a row that is picked at random."""
    return round(1 + (problem.m - 1) * float(chances(problem).square().sum()))


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out",)


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> LinearArgs:
    """The weights' tensors, and the bias, have the groups as their first axis. x and the output have no such axis."""
    rows = linear.inputs(plain_product(problem, problem.m), machine, device, seed)
    batched = plain_product(problem, 1, batch=max(2, problem.batch), residual=True)
    stacked = linear.inputs(batched, machine, device, seed)
    parts: dict[str, Any] = {name: getattr(stacked, name) for name in OF_GROUPS}
    parts["bias"] = stacked.residual[:, 0] if problem.bias and stacked.residual is not None else None
    routes = chances(problem).multinomial(problem.m, True, generator=torch.Generator().manual_seed(seed))
    counts = routes.bincount(minlength=problem.batch).int().to(device)
    found: dict[str, Any] = {name: None if each is None else each[: problem.batch] for name, each in parts.items()}
    return rows._replace(**found, counts=counts)


def group_of(args: LinearArgs, group: int, rows: slice) -> LinearArgs:
    own: dict[str, Any] = {name: each[group] for name in OF_GROUPS if (each := getattr(args, name)) is not None}
    x_scales = args.x_scales if args.x_scales is None or len(args.x_scales) == 1 else args.x_scales[rows]
    return args._replace(**own, x=args.x[rows], x_scales=x_scales, out=args.out[rows], counts=None)


def ends_of(counts: torch.Tensor, rows: int) -> torch.Tensor:
    return counts.clamp(0, rows).cumsum(0).clamp(max=rows)


def spans(counts: torch.Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """The groups that have rows. It waits for the device."""
    ends = ends_of(counts, rows).tolist()
    return ((group, slice(start, end)) for group, (start, end) in enumerate(pairwise([0, *ends])) if start < end)


def by_definition(problem: Problem, args: LinearArgs) -> None:
    assert args.counts is not None
    plain, (rows, _) = plain_product(problem, 1), args.out.zero_().shape
    if not (args.x.is_cuda and torch.cuda.is_current_stream_capturing()):
        for group, span in spans(args.counts, rows):
            linear.by_definition(plain, group_of(args, group, span))
        return
    # A graph cannot ask for the counts, so there every group multiplies every row.
    owners = torch.searchsorted(ends_of(args.counts, rows), torch.arange(rows, device=args.x.device), right=True)
    for group in range(problem.batch):
        every = group_of(args, group, slice(None))._replace(out=torch.empty_like(args.out))
        linear.by_definition(plain, every)
        torch.where(owners[:, None] == group, every.out, args.out, out=args.out)


def expected(problem: Problem, args: LinearArgs) -> Bounds:
    assert args.counts is not None
    value, bound, squares = (args.out.new_zeros(args.out.shape, dtype=torch.float64) for _ in range(3))
    for group, span in spans(args.counts, len(value)):
        own = linear.expected(plain_product(problem, 1), group_of(args, group, span))
        value[span], bound[span], squares[span.start, 0] = own.value, own.element_bound, own.norm_bound**2
    return Bounds(value, bound, float(squares.sum().sqrt()))


def flops(problem: Problem) -> int:
    return 2 * problem.m * problem.n * problem.k


def weight_bytes(problem: Problem, n: int, k: int) -> int:
    """Of one group, with its scales."""
    once, twice = (linear.traffic(plain_product(problem, m, n=n, k=k, out="bf16")) for m in (1, 2))
    return 2 * once - twice


def traffic(problem: Problem) -> int:
    row = (problem.k * parse(problem.x).bits + problem.n * parse(problem.out).bits) // 8
    return groups_met(problem, problem.m) * weight_bytes(problem, problem.n, problem.k) + problem.m * row


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "n": 1, "k": 1},
        {"m": 5, "n": 91, "k": 320, "batch": 16},
        {"m": 150, "n": 136, "k": 256, "batch": 7, "options": {"hot": 1}},
        {"m": 40, "n": 33, "k": 1003, "batch": 3},
    ]
