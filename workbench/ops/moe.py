"""A layer of experts: out = Σ weight · down(activation(gate(x)) · up(x)), over each token's `chosen` slots in turn.

A slot whose id names no expert is skipped. A quantized x format applies to the inputs of both products, within the op,
so x itself is always in the output's dtype. If `clamped`, the gate is gpt-oss's. `hot` is as for grouped_linear.
"""

from typing import Any, NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..formats import parse, reference
from . import grouped_linear, linear
from .bounds import Bounds, half_steps
from .grouped_linear import EVEN, OF_GROUPS, plain_product, weight_bytes
from .linear import LinearArgs
from .quantize import random_operand

LIMIT, SHARPNESS = 7.0, 1.702  # gpt-oss's
CLAMPED = "clamped"  # that gate, as kernels name it
DRAWS = 12
PARTS = ("", "_scales", "_zeros", "_factors", "_bias")  # of each weight


def takes_x(x: str) -> bool:
    """A scale that rows share would depend on the routing."""
    return parse(x).block_rows == 1 if parse(x).quantized else x != "tf32"


def _check(problem: Problem) -> None:
    plain_product(problem, 1)
    grouped_linear.check_routing(problem)
    if problem.option("chosen") > problem.batch:
        raise ValueError(f"chosen is {problem.option('chosen')}; it must be at most the {problem.batch} experts")
    if not takes_x(problem.x) or not (parse(problem.x).quantized or problem.out == problem.x):
        raise ValueError(f"x is {problem.x!r}; it must be the output's format, or be quantized by rows or in groups")
    if problem.n % (rows := parse(problem.weight).block_rows or 1):
        raise ValueError(f"inner is {problem.n}; it must be a multiple of {rows}, so that no block spans gate and up")
    if problem.option("clamped") and problem.activation:
        raise ValueError(f"activation is {problem.activation!r}, but a clamped gate has its own")


SIGNATURES = {
    "moe": Signature(
        {"m": "tokens", "n": "inner", "k": "hidden", "batch": "experts"},
        fields=("weight", "out", "bias", "residual", "activation"),
        options={"chosen": 1, "hot": EVEN, "clamped": False},
        varying="tokens",
        unseen=("hot",),
        buckets=linear.BUCKETS,
        check=_check,
    )
}


class MoeArgs(NamedTuple):
    """Weights are stored as for a product, and any strides will do. A block's rows never span gate and up.

    Where they are interleaved, an unquantized gate_up, and its bias, have an axis of two after the experts'.
    """

    x: torch.Tensor  # [tokens, hidden]
    out: torch.Tensor  # the same, contiguous
    ids: torch.Tensor  # [tokens, chosen], int64, contiguous
    weights: torch.Tensor  # [tokens, chosen]
    gate_up: torch.Tensor  # [experts, 2 · inner, hidden], the gate first
    down: torch.Tensor  # [experts, hidden, inner]
    machine: Machine
    gate_up_scales: torch.Tensor | None = None
    gate_up_zeros: torch.Tensor | None = None
    gate_up_factors: torch.Tensor | None = None
    gate_up_bias: torch.Tensor | None = None  # [experts, 2 · inner]
    down_scales: torch.Tensor | None = None
    down_zeros: torch.Tensor | None = None
    down_factors: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None  # added to the output, which it may be


def slots(problem: Problem) -> int:
    return int(problem.m * problem.option("chosen"))


def grouped(problem: Problem, name: str, **changes: Any) -> Problem:
    """The product of all slots by gate_up, or by down."""
    n, k = (2 * problem.n, problem.k) if name == "gate_up" else (problem.k, problem.n)
    options = {"hot": problem.option("hot")}
    traits = {
        "op": "grouped_linear",
        "batch": problem.batch,
        "activation": None,
        "residual": False,
        "options": options,
    } | changes
    return plain_product(problem, slots(problem), n=n, k=k, **traits)


def products(problem: Problem) -> tuple[Problem, Problem]:
    """As kernels run them: the first is gated, so it has as many columns as the gate."""
    return grouped(problem, "gate_up").resized("n", problem.n), grouped(problem, "down")


def grouped_args(
    args: MoeArgs, name: str, x: torch.Tensor, out: torch.Tensor, counts: torch.Tensor | None = None
) -> LinearArgs:
    weight, scales, zeros, factors, bias = (getattr(args, name + part) for part in PARTS)
    return LinearArgs(
        x,
        weight.flatten(1, -2),
        out,
        None if bias is None else bias.flatten(1),
        None,
        1.0,
        1.0,
        None,
        args.machine,
        None,
        scales,
        weight_zeros=zeros,
        weight_factors=factors,
        counts=counts,
    )


def gated_args(
    problem: Problem, args: MoeArgs, x: torch.Tensor, out: torch.Tensor, counts: torch.Tensor | None = None
) -> LinearArgs:
    """The two halves of gate_up as gate and up. One scale may serve both."""
    whole, halves = grouped_args(args, "gate_up", x, out, counts), dict[str, Any]()
    for part, gate, up in zip(PARTS, OF_GROUPS, ("up" + each for each in PARTS), strict=True):
        if (both := getattr(args, "gate_up" + part)) is not None:
            is_apart = both.dim() > getattr(whole, gate).dim()
            halves[gate], halves[up] = (
                both.unbind(1) if is_apart else both.chunk(2, 1) if both.shape[1] > 1 else (both, both)
            )
    return whole._replace(**halves, activation=CLAMPED if problem.option("clamped") else problem.activation)


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out",)


def _drawn_ids(problem: Problem, generator: torch.Generator) -> torch.Tensor:
    """Each token's experts differ. Half of them are hot, where there are so many."""
    chosen, hot = problem.option("chosen"), problem.option("hot")
    keys = torch.rand(problem.m, problem.batch, generator=generator, device="cpu")
    if hot != EVEN:
        wanted = (chosen + torch.randint(2, (problem.m, 1), generator=generator, device="cpu")) // 2
        keys[:, :hot] += torch.where(keys[:, :hot].argsort().argsort() < wanted, 1, -1)
    return keys.topk(chosen).indices


def experts_met(problem: Problem) -> int:
    """On average."""
    missed = (1 - problem.option("chosen") * grouped_linear.chances(problem)).clamp(min=0) ** problem.m
    return round(float((1 - missed).sum()))


def _ids(problem: Problem, seed: int) -> torch.Tensor:
    """The time of a few tokens follows the experts that they meet, so of several draws this is the most usual."""
    generator, usual = torch.Generator().manual_seed(seed), experts_met(problem)
    draws = (_drawn_ids(problem, generator) for _ in range(1 if usual == problem.batch or problem.m == 1 else DRAWS))
    return min(draws, key=lambda ids: abs(len(ids.unique()) - usual))


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> MoeArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    shape = problem.m, problem.option("chosen")
    fields: dict[str, Any] = {}
    for name in ("gate_up", "down"):
        own = grouped_linear.inputs(grouped(problem, name), machine, device, seed)
        fields |= {name + part: getattr(own, each) for part, each in zip(PARTS, OF_GROUPS, strict=True)}
    x = random_operand((problem.m, problem.k), parse(problem.out), device, generator, problem.k**-0.25)[0]
    weights = random_operand(shape, parse("fp32"), device, generator, problem.n**-0.25 / shape[1])[0]
    if problem.residual:
        fields["residual"] = random_operand(x.shape, parse(problem.out), device, generator, problem.k**-0.25)[0]
    ids = torch.empty(shape, dtype=torch.int64, device=device) if device == "meta" else _ids(problem, seed).to(device)
    return MoeArgs(x, torch.empty_like(x), ids, weights, machine=machine, **fields)


def gated(both: torch.Tensor, activation: str | None, clamped: bool) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    if not clamped:
        return linear.activate(gate.clone(), activation) * up
    gate = gate.clamp(max=LIMIT)
    return gate * torch.sigmoid(SHARPNESS * gate) * (up.clamp(-LIMIT, LIMIT) + 1)


class Routing(NamedTuple):
    """The slots, sorted by expert. Those that are skipped come last. No value reaches the host."""

    tokens: torch.Tensor  # of each sorted slot
    counts: torch.Tensor
    places: torch.Tensor  # [tokens, chosen]: where each slot went
    skipped: torch.Tensor

    @classmethod
    def of(cls, ids: torch.Tensor, experts: int) -> "Routing":
        skipped = (ids < 0) | (ids >= experts)
        owners, order = ids.long().masked_fill(skipped, experts).flatten().sort(stable=True)
        starts = torch.searchsorted(owners, torch.arange(experts + 1, device=ids.device))
        return cls(order // max(ids.shape[1], 1), starts.diff().int(), order.argsort().view(ids.shape), skipped)

    def summed(self, values: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Each token's slots, in their order."""
        total = values.new_zeros(len(weights), values.shape[1], dtype=dtype)
        for places, shares in zip(self.places.T, weights.to(dtype).masked_fill(self.skipped, 0).T, strict=True):
            total = total + shares[:, None] * values[places]
        return total


def _product(
    problem: Problem, args: MoeArgs, name: str, x: torch.Tensor, counts: torch.Tensor
) -> tuple[Problem, LinearArgs]:
    step = grouped(problem, name, out="fp32")
    given = grouped_args(args, name, x, x.new_empty(len(x), step.n, dtype=torch.float32), counts)
    if parse(problem.x).quantized:
        codes, scales, *_ = reference.quantize(x, parse(problem.x))
        given = given._replace(x=codes, x_scales=scales)
    return step, given


def _residual(args: MoeArgs) -> torch.Tensor | int:
    return 0 if args.residual is None else args.residual


def by_definition(problem: Problem, args: MoeArgs) -> None:
    routing, dtype = Routing.of(args.ids, problem.batch), args.out.dtype
    grouped_linear.by_definition(*(first := _product(problem, args, "gate_up", args.x[routing.tokens], routing.counts)))
    inner = gated(first[1].out, problem.activation, problem.option("clamped")).to(dtype)
    grouped_linear.by_definition(*(second := _product(problem, args, "down", inner, routing.counts)))
    args.out.copy_(routing.summed(second[1].out, args.weights) + _residual(args))


def expected(problem: Problem, args: MoeArgs) -> Bounds:
    """The inner values are left unrounded, and their rounding, or quantizing, is allowed for."""
    routing, form = Routing.of(args.ids, problem.batch), parse(problem.x)
    first = grouped_linear.expected(*_product(problem, args, "gate_up", args.x[routing.tokens], routing.counts))
    inner, step = gated(first.value, problem.activation, problem.option("clamped")), torch.finfo(args.out.dtype).eps / 2
    (gate, up), (of_gate, of_up) = first.value.abs().chunk(2, 1), (first.element_bound / 8).chunk(2, 1)
    errors = inner.abs() * step + of_gate * (up + 1) + of_up * gate + (half_steps(inner, form) if form.quantized else 0)
    second, values = grouped_args(args, "down", inner, inner, routing.counts), inner.new_zeros(len(inner), problem.k)
    plain, variances = plain_product(problem, 1, n=problem.k, k=problem.n, x=problem.out), torch.zeros_like(values)
    relative = linear.product_error(plain_product(problem, 1, k=problem.n))
    for group, span in grouped_linear.spans(routing.counts, len(inner)):
        weight = linear.operands(plain, own := grouped_linear.group_of(second, group, span), torch.float64)[1]
        values[span] = inner[span] @ weight.T + (0 if own.bias is None else own.bias)
        variances[span] = (errors[span] + relative * inner[span].abs()).square() @ weight.square().T
    variances += (step * values).square()  # a slot's result may be rounded too
    slack = routing.summed(variances, args.weights.double().square(), torch.float64).sqrt()
    return Bounds.around(
        routing.summed(values, args.weights, torch.float64) + _residual(args), slack.float(), args.out.dtype
    )


def flops(problem: Problem) -> int:
    return 6 * slots(problem) * problem.n * problem.k


def traffic(problem: Problem) -> int:
    expert = weight_bytes(problem, 2 * problem.n, problem.k) + weight_bytes(problem, problem.k, problem.n)
    return int(experts_met(problem) * expert + 2 * problem.m * problem.k * parse(problem.out).bits // 8)


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "n": 1, "k": 1},
        {"m": 2, "n": 192, "k": 320, "batch": 16, "options": {"chosen": 3}},
        {"m": 70, "n": 128, "k": 256, "batch": 6, "options": {"chosen": 2, "hot": 1}},
        {"m": 9, "n": 45, "k": 101, "batch": 3, "options": {"chosen": 3}},
    ]
