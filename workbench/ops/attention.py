"""out = softmax(scale · q · kᵀ) · v, for m queries and n keys of size k; and its gradients.

`batch` counts the query heads of all sequences, and `group` of them share one head of keys and values. If `causal`, the
last query sees every key, and each before it one fewer; and of those, only the latest `window`. A query that sees none
gives zeros.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..core import Machine, Problem, Signature, Size
from ..core.signature import Argument, PublicCall
from ..formats import parse
from .bounds import Bounds, SeveralBounds
from .quantize import random_operand

LARGEST_HEAD = 256
ENDLESS = 2**30  # a window
SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**25}
GRADIENTS = ("q_gradient", "k_gradient", "v_gradient")


def _check(problem: Problem) -> None:
    if problem.k > LARGEST_HEAD:
        raise ValueError(f"k is {problem.k}; a head's size must be at most {LARGEST_HEAD}")
    if problem.batch % problem.option("group"):
        raise ValueError(f"batch is {problem.batch}; it must be a multiple of group, {problem.option('group')}")
    if problem.option("window") > ENDLESS or (problem.option("window") < ENDLESS and not problem.option("causal")):
        raise ValueError(f"window is {problem.option('window')}; it must be at most {ENDLESS:,}, and needs causal")


def window_of(problem: Problem) -> int | None:
    """None if it hides no key."""
    return window if (window := problem.option("window")) < min(problem.n, ENDLESS) else None


def _call(problem: Problem) -> PublicCall:
    q = Argument((1, problem.batch, problem.m, problem.k), problem.x)
    keys = Argument((1, problem.batch // problem.option("group"), problem.n, problem.k), problem.x)
    return PublicCall("attention", [q, keys, keys], {name: value for name, value in problem.options if name != "group"})


SIGNATURES = {
    name: Signature(
        {"m": "queries", "n": "keys", "k": "head_size", "batch": "all_heads"},
        formats=("bf16", "fp16", "fp32"),
        options={"causal": False, "group": 1, "window": ENDLESS},
        shaping=("head_size",),
        varying=varying,
        check=_check,
        call=call,
    )
    for name, varying, call in (("attention", "keys", _call), ("attention_backward", "", None))
}


class OpenKeys(NamedTuple):
    """What each call supplies to a plan that serves a whole bucket. Strides are multiples of 16 bytes."""

    length: Size
    k_strides: tuple[Size, Size]  # of sequences and of heads
    v_strides: tuple[Size, Size]


class AttentionArgs(NamedTuple):
    """Tensors are [sequences, heads, length, size]. Outputs and `log_sums` are contiguous; the rest have any strides.

    The backward pass reads `out` and `log_sums`, and writes the gradients of q, k and v.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    log_sums: torch.Tensor  # [sequences, heads, m], fp32: the natural log of softmax's divisor; 0 where there is none
    scale: float  # not negative
    machine: Machine
    out_gradient: Any = None
    q_gradient: Any = None
    k_gradient: Any = None
    v_gradient: Any = None
    open_keys: OpenKeys | None = None  # only ever for `triton_attention`


def outputs(problem: Problem) -> tuple[str, ...]:
    return ("out", "log_sums") if problem.op == "attention" else GRADIENTS


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> AttentionArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    queries = 1, problem.batch, problem.m, problem.k
    keys = 1, problem.batch // problem.option("group"), problem.n, problem.k
    q, k, v = (random_operand(shape, parse(problem.x), device, generator)[0] for shape in (queries, keys, keys))
    log_sums = q.new_empty(queries[:-1], dtype=torch.float32)
    args = AttentionArgs(q, k, v, torch.empty_like(q), log_sums, problem.k**-0.5, machine)
    if problem.op == "attention":
        return args
    if device != "meta":
        _forward(problem, args)
    gradients: dict[str, Any] = {name: torch.empty_like(like) for name, like in zip(GRADIENTS, (q, k, v), strict=True)}
    return args._replace(out_gradient=random_operand(queries, parse(problem.x), device, generator)[0], **gradients)


class _Slab(NamedTuple):
    """Some queries of some heads, with all their keys. Heads have two axes here: those of the keys, and the group."""

    rows: tuple[Any, ...]
    heads: tuple[Any, ...]
    group: int
    dtype: torch.dtype
    hidden: torch.Tensor | None  # [queries, keys]

    def of_queries(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(1, (-1, self.group))[self.rows]

    def of_keys(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.heads][:, None]

    def operands(self, args: AttentionArgs) -> tuple[torch.Tensor, ...]:
        return tuple(each.to(self.dtype) for each in (self.of_queries(args.q), *map(self.of_keys, (args.k, args.v))))

    def masked(self, scores: torch.Tensor, fill: float) -> torch.Tensor:
        return scores if self.hidden is None else scores.masked_fill_(self.hidden, fill)


def _slabs(problem: Problem, args: AttentionArgs, dtype: torch.dtype) -> Iterator[_Slab]:
    """So that memory stays linear in the length."""
    (sequences, heads, n, _), group, device = args.k.shape, problem.option("group"), args.q.device
    rows = max(1, SCORES_AT_ONCE[device.type] // (group * n))
    together = max(1, rows // problem.m)
    for row in range(0, problem.m, rows):
        last_seen = torch.arange(row, min(row + rows, problem.m), device=device)[:, None] + n - problem.m
        hidden = torch.arange(n, device=device) > last_seen if problem.option("causal") else None
        if hidden is not None and (window := window_of(problem)):
            hidden |= torch.arange(n, device=device) <= last_seen - window
        for sequence in range(sequences):
            for head in range(0, heads, together):
                these = sequence, slice(head, head + together)
                yield _Slab((*these, slice(None), slice(row, row + rows)), these, group, dtype, hidden)


def _softmax(slab: _Slab, q: torch.Tensor, k: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, and the log of their divisor."""
    scores = slab.masked((q @ k.mT).mul_(scale), -math.inf)
    # Not exp(scores - log_sums): beside large scores the log of the sum is rounded, and the weights would not add to 1.
    weights, log_sums = scores.softmax(-1), scores.logsumexp(-1, keepdim=True)
    if slab.hidden is not None:
        sees_none = slab.hidden.all(1, keepdim=True)
        weights.masked_fill_(sees_none, 0)
        log_sums.masked_fill_(sees_none, 0)
    return weights, log_sums[..., 0]


def _forward(problem: Problem, args: AttentionArgs) -> None:
    for slab in _slabs(problem, args, torch.float32):
        q, k, v = slab.operands(args)
        weights, log_sums = _softmax(slab, q, k, args.scale)
        slab.of_queries(args.out).copy_(weights @ v)
        slab.of_queries(args.log_sums).copy_(log_sums)


def _backward_terms(slab: _Slab, args: AttentionArgs) -> tuple[torch.Tensor, ...]:
    """The weights, the gradient of the scores, and the gradient of the output."""
    q, k, v = slab.operands(args)
    out, gradient = (slab.of_queries(each).to(slab.dtype) for each in (args.out, args.out_gradient))
    weights = slab.masked((q @ k.mT).mul_(args.scale).sub_(slab.of_queries(args.log_sums)[..., None]).exp_(), 0)
    return weights, (gradient @ v.mT).sub_((out * gradient).sum(-1, keepdim=True)).mul_(weights), gradient


def _add_gradients(slab: _Slab, totals: list[torch.Tensor], *terms: torch.Tensor) -> None:
    weights, slopes, q, k, gradient = terms
    slab.of_queries(totals[0]).add_(slopes @ k)
    slab.of_keys(totals[1]).add_((slopes.mT @ q).sum(1, keepdim=True))
    slab.of_keys(totals[2]).add_((weights.mT @ gradient).sum(1, keepdim=True))


def _zero_gradients(args: AttentionArgs, dtype: torch.dtype) -> list[torch.Tensor]:
    return [each.new_zeros(each.shape, dtype=dtype) for each in (args.q, args.k, args.v)]


def _gradients(problem: Problem, args: AttentionArgs, dtype: torch.dtype) -> list[torch.Tensor]:
    totals = _zero_gradients(args, dtype)
    for slab in _slabs(problem, args, dtype):
        (q, k, _), (weights, slopes, gradient) = slab.operands(args), _backward_terms(slab, args)
        _add_gradients(slab, totals, weights, slopes.mul_(args.scale), q, k, gradient)
    return totals


def by_definition(problem: Problem, args: AttentionArgs) -> None:
    if problem.op == "attention":
        _forward(problem, args)
    else:
        for name, total in zip(GRADIENTS, _gradients(problem, args, torch.float32), strict=True):
            getattr(args, name).copy_(total)


def _rounding(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Tensor cores take the weights, and the scores' gradient, rounded to the operands' dtype."""
    number = torch.finfo(dtype)
    return values.abs().add_(number.tiny).mul_(number.eps / 2)


def _expected_forward(problem: Problem, args: AttentionArgs) -> SeveralBounds:
    out, log_sums = (each.new_empty(each.shape, dtype=torch.float64) for each in (args.out, args.log_sums))
    slack, log_slack = out.float(), log_sums.float()
    for slab in _slabs(problem, args, torch.float64):
        q, k, v = slab.operands(args)
        weights, logs = _softmax(slab, q, k, args.scale)
        largest_score = args.scale * q.norm(dim=-1) * k.norm(dim=-1).amax(-1, keepdim=True)
        slab.of_queries(out).copy_(weights @ v)
        # Only in fp32 do the scores' and the sums' own errors count beside that rounding.
        summing = 2**-22 * (largest_score[..., None] + 4) * weights if problem.x == "fp32" else 0
        slab.of_queries(slack).copy_((_rounding(weights, args.q.dtype).add_(summing).square_() @ v.square()).sqrt_())
        slab.of_queries(log_sums).copy_(logs)
        slab.of_queries(log_slack).copy_(2**-21 * (largest_score + math.sqrt(problem.n)))
    bounds = Bounds.around(out, slack, args.q.dtype), Bounds.around(log_sums, log_slack, torch.float32)
    return SeveralBounds(dict(zip(outputs(problem), bounds, strict=True)), internal=("log_sums",))


def _expected_backward(problem: Problem, args: AttentionArgs) -> SeveralBounds:
    variances, dtype = _zero_gradients(args, torch.float32), args.q.dtype
    for slab in _slabs(problem, args, torch.float32):
        (q, k, v), (weights, slopes, gradient) = slab.operands(args), _backward_terms(slab, args)
        # The scores' gradient is a difference of two fp32 sums, which may cancel.
        cancelled = 2**-21 * weights * gradient.norm(dim=-1)[..., None] * v.norm(dim=-1)[..., None, :]
        errors = _rounding(weights, dtype), _rounding(slopes, dtype).add_(cancelled).mul_(args.scale)
        _add_gradients(slab, variances, *(each.square() for each in (*errors, q, k, gradient)))
    found = zip(GRADIENTS, _gradients(problem, args, torch.float64), variances, strict=True)
    return SeveralBounds({name: Bounds.around(value, variance.sqrt_(), dtype) for name, value, variance in found})


def expected(problem: Problem, args: AttentionArgs) -> SeveralBounds:
    return (_expected_forward if problem.op == "attention" else _expected_backward)(problem, args)


def scores_seen(problem: Problem) -> float:
    """Those of one head that are not masked."""
    m, n = problem.m, problem.n
    causal, earlier = (min(m, keys) * keys - min(m, keys) ** 2 / 2 for keys in (n, n - (window_of(problem) or n)))
    return causal - earlier if problem.option("causal") else m * n


def flops(problem: Problem) -> int:
    """As FlashAttention counts: two products forward and five backward."""
    return int((4 if problem.op == "attention" else 10) * problem.batch * scores_seen(problem) * problem.k)


def traffic(problem: Problem) -> int:
    keys = min(problem.n, problem.m + problem.option("window") - 1)
    rows = problem.batch * problem.m + problem.batch // problem.option("group") * keys
    return (2 if problem.op == "attention" else 4) * rows * problem.k * 2


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "n": 1, "k": 16},
        {"m": 1, "n": 300, "k": 64, "batch": 4, "options": {"causal": True, "group": 2}},
        {"m": 129, "n": 3, "k": 32, "batch": 2},
        {"m": 200, "n": 200, "k": 128, "options": {"causal": True}},
        {"m": 70, "n": 333, "k": 80, "batch": 3, "options": {"causal": True, "group": 3}},
        {"m": 270, "n": 77, "k": 20, "options": {"causal": True}},
        {"m": 131, "n": 257, "k": 7, "batch": 2, "options": {"group": 2}},
        {"m": 70, "n": 90, "k": 200, "options": {"causal": True}},
        {"m": 300, "n": 450, "k": 16, "batch": 2, "options": {"causal": True, "group": 2, "window": 290}},
        {"m": 150, "n": 70, "k": 24, "options": {"causal": True, "window": 5}},
    ]
