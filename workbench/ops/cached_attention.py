"""Attention over a cache of keys and values, straight from a merged projection's output.

`qkv` holds each token's heads of queries, then of keys, then of values. Queries and keys are normed if the problem is
`normed`, and rotated by their position: term i with term i + size / 2. An e4m3 cache has a scale for each of its rows.

fill_cache         Stores `tokens` keys and values from position 0 on, and gives the rotated queries and keys.
decode_attention   Stores one token at each sequence's position, which lies on the device. It attends to itself,
                   unquantized, and to the cached tokens before it: to `window` tokens in all, at most. With `sinks`,
                   each head's softmax has one more score, whose value is zero.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core import Machine, Problem, Signature
from ..formats import parse, reference
from .attention import ENDLESS
from .bounds import Bounds, CodeBounds, SeveralBounds
from .quantize import random_operand
from .rms_norm import normalized

CACHES = (None, "e4m3")
CACHED = parse("e4m3/row")
STORED = {"keys": "key_scales", "values": "value_scales"}


def _check(problem: Problem) -> None:
    if problem.k % 2:
        raise ValueError(f"k is {problem.k}; a head's size must be even")
    if problem.m % problem.option("group"):
        raise ValueError(f"m is {problem.m}; it must be a multiple of group, {problem.option('group')}")
    if max(problem.n, dict(problem.options).get("window", 1)) > ENDLESS:
        raise ValueError(f"a length or a window may be at most {ENDLESS:,}")


SIGNATURES = {
    name: Signature(
        {"m": "heads", "n": length, "k": "head_size", "batch": "sequences"},
        formats=("bf16", "fp16", "fp32"),
        options={"group": 1, "normed": False, "cache": None, **more},
        choices={"cache": CACHES},
        shaping=("head_size", *shaping),
        check=_check,
    )
    for name, length, more, shaping in (
        ("decode_attention", "length", {"window": ENDLESS, "sinks": False}, ("heads", "sequences")),
        ("fill_cache", "tokens", {}, ()),
    )
}


class CacheArgs(NamedTuple):
    """All are contiguous, but `fill_cache` may get the start of a longer cache.

    `decode_attention` may read all but `qkv` while the previous kernel still runs, so that one must not write them.
    """

    qkv: torch.Tensor  # [sequences, tokens, heads + 2 · key heads, size]
    out: torch.Tensor  # [sequences, tokens, heads, size]; for `fill_cache`, the keys' heads follow
    keys: torch.Tensor  # [sequences, key heads, n, size]
    values: torch.Tensor
    rotary: torch.Tensor  # [n or more, size], fp32: each position's cosines, and then its sines
    machine: Machine
    key_scales: torch.Tensor | None = None  # [sequences, key heads, n, 1], fp32
    value_scales: torch.Tensor | None = None
    q_weight: torch.Tensor | None = None  # [size], of qkv's dtype
    k_weight: torch.Tensor | None = None
    eps: float = 1e-2
    positions: Any = None  # [sequences], int32, below n
    scale: float = 1.0  # of the scores
    sinks: torch.Tensor | None = None  # [heads], of qkv's dtype


def key_heads(problem: Problem) -> int:
    return int(problem.m // problem.option("group"))


def outputs(problem: Problem) -> tuple[str, ...]:
    if problem.op == "decode_attention":
        return ("out",)
    return ("out", *STORED, *(STORED.values() if problem.option("cache") else ()))


def inputs(problem: Problem, machine: Machine, device: str, seed: int = 0) -> CacheArgs:
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    (heads, n, size), form, decoding = problem.mnk, parse(problem.x), problem.op == "decode_attention"
    leading, cache = (problem.batch, 1 if decoding else n), (problem.batch, key_heads(problem), n, size)
    qkv = random_operand((*leading, heads + 2 * cache[1], size), form, device, generator)[0]
    fields: dict[str, Any] = {"rotary": random_operand((n, size), parse("fp32"), device, generator, 0.7)[0]}
    for name, scales in STORED.items():
        fields[name], fields[scales], _ = random_operand(
            cache, CACHED if problem.option("cache") else form, device, generator
        )
    if problem.option("normed"):
        fields |= {name: random_operand((size,), form, device, generator)[0] for name in ("q_weight", "k_weight")}
    if decoding:
        behind = torch.arange(problem.batch, dtype=torch.int32, device=device) % min(n, 3)
        fields |= {"positions": n - 1 - behind, "scale": size**-0.5}
    if decoding and problem.option("sinks"):
        fields["sinks"] = random_operand((heads,), form, device, generator, 4.0)[0]
    return CacheArgs(qkv, qkv.new_empty(*leading, heads + cache[1] * (not decoding), size), machine=machine, **fields)


def _heads(problem: Problem, args: CacheArgs, dtype: torch.dtype) -> list[torch.Tensor]:
    """The rotated queries and keys, and the values."""
    table = args.rotary[: problem.n] if args.positions is None else args.rotary[args.positions][:, None]
    cos, sin = table[..., None, :].to(dtype).chunk(2, -1)
    *turning, v = args.qkv.to(dtype).split([problem.m, key_heads(problem), key_heads(problem)], 2)
    found = []
    for heads, weight in zip(turning, (args.q_weight, args.k_weight), strict=True):
        low, high = (heads if weight is None else normalized(heads, weight, args.eps)).chunk(2, -1)
        found.append(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
    return [*found, v]


def _new_rows(args: CacheArgs) -> tuple[Any, ...]:
    """Indexes a cache, as [sequences, key heads, tokens, size] or, for one token, without that axis."""
    if args.positions is None:
        return (...,)
    return torch.arange(len(args.keys), device=args.keys.device), slice(None), args.positions


def _as_cached(args: CacheArgs, heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2) if args.positions is None else heads[:, 0]


def _store(args: CacheArgs, name: str, heads: torch.Tensor) -> None:
    cache, scales, rows = getattr(args, name), getattr(args, STORED[name]), _new_rows(args)
    new = _as_cached(args, heads).to(args.qkv.dtype)
    if scales is None:
        cache[rows] = new
    else:
        codes, scales[rows], *_ = reference.quantize(new, CACHED)
        cache.view(torch.uint8)[rows] = codes.view(torch.uint8)


def _attended(problem: Problem, args: CacheArgs, q: torch.Tensor, *new: torch.Tensor) -> list[torch.Tensor]:
    """The weights, and the keys and values with the new token last."""
    ago = args.positions[:, None] - torch.arange(problem.n, device=q.device)
    hidden = ((ago < 1) | (ago >= problem.option("window")))[:, None, :, None]
    found = []
    for (name, scales), own in zip(STORED.items(), new, strict=True):
        cached = getattr(args, name).to(q.dtype) * (1 if args.key_scales is None else getattr(args, scales))
        found.append(torch.cat([cached.masked_fill(hidden, 0), own.transpose(1, 2)], 2))  # unused rows may be NaN
    scores = q.reshape(*args.keys.shape[:2], -1, problem.k) @ found[0].mT * args.scale
    scores[..., :-1].masked_fill_(hidden.mT, -math.inf)
    if args.sinks is None:
        return [scores.softmax(-1), *found]
    sinks = args.sinks.view(*scores.shape[1:3], 1).expand(len(scores), -1, -1, -1).to(scores.dtype)
    return [torch.cat([scores, sinks], -1).softmax(-1)[..., :-1], *found]


def by_definition(problem: Problem, args: CacheArgs) -> None:
    q, k, v = _heads(problem, args, torch.float32)
    if problem.op == "fill_cache":
        args.out.copy_(torch.cat([q, k], 2))
    else:
        weights, _, values = _attended(problem, args, q, k, v)
        args.out.copy_((weights @ values).view(args.out.shape))
    _store(args, "keys", k)
    _store(args, "values", v)


def _rounded(heads: torch.Tensor, dtype: torch.dtype) -> Bounds:
    """A rotation's two products may cancel."""
    return Bounds.around(heads, (2**-21 * heads.square().mean(-1, keepdim=True).sqrt()).float().expand_as(heads), dtype)


@dataclass(frozen=True)
class _Step:
    bounds: SeveralBounds

    def judge(self, args: CacheArgs, *, peer: bool = False) -> tuple[float, str]:
        rows, new = _new_rows(args), {}
        for name in (*STORED, *STORED.values()):
            if (cache := getattr(args, name)) is not None:
                new[name] = cache.view(torch.uint8)[rows].view(cache.dtype)
                cache.view(torch.uint8)[rows] = 0xFF  # NaN, so that the next kernel too has to store the token
        return self.bounds.judge(args._replace(**new), peer=peer)


def expected(problem: Problem, args: CacheArgs) -> SeveralBounds | _Step:
    (q, k, v), dtype = _heads(problem, args, torch.float64), args.qkv.dtype
    stored: dict[str, Bounds] = {}
    for (name, scales), heads in zip(STORED.items(), (k, v), strict=True):
        bounds = _rounded(_as_cached(args, heads), dtype)
        stored[name] = bounds if args.key_scales is None else CodeBounds.of(bounds, CACHED, scales)
    if problem.op == "fill_cache":
        return SeveralBounds({"out": _rounded(torch.cat([q, k], 2), dtype), **stored})
    weights, keys, values = _attended(problem, args, q, k, v)
    out, step = weights @ values, max(torch.finfo(dtype).eps / 2, 2**-21)
    # Tensor cores take q, the keys, the weights and the values rounded to the dtype. The first two move the scores.
    moved = q.reshape(out.shape).square() @ keys.square().mT * args.scale**2
    variances = weights.square() * (1 + moved) * step**2
    slack = (variances @ values.square() + variances.sum(-1, keepdim=True) * out.square()).sqrt().float()
    bounds = Bounds.around(out.view(args.out.shape), slack.view(args.out.shape), dtype)
    return _Step(SeveralBounds({"out": bounds, **stored}))


def _tokens_read(problem: Problem) -> int:
    return int(min(problem.n, problem.option("window")) if problem.op == "decode_attention" else problem.n)


def flops(problem: Problem) -> int:
    return 4 * problem.batch * problem.m * _tokens_read(problem) * problem.k


def traffic(problem: Problem) -> int:
    row = problem.k * parse(problem.x).bits // 8
    cached = 2 * key_heads(problem) * _tokens_read(problem) * (problem.k + 4 if problem.option("cache") else row)
    tokens, heads = (1, 2) if problem.op == "decode_attention" else (problem.n, 3)
    return problem.batch * (cached + tokens * (2 * problem.m + heads * key_heads(problem)) * row)


def awkward_shapes() -> list[dict[str, object]]:
    return [
        {"m": 1, "n": 1, "k": 2},
        {"m": 9, "n": 77, "k": 64, "batch": 2, "options": {"group": 3}},
        {"m": 14, "n": 45, "k": 128, "batch": 3, "options": {"group": 7, "normed": True}},
        {"m": 8, "n": 130, "k": 128, "batch": 2, "options": {"group": 8, "cache": "e4m3"}},
        {"m": 2, "n": 19, "k": 64, "options": {"normed": True, "cache": "e4m3"}},
        {"m": 20, "n": 40, "k": 24, "options": {"group": 20, "normed": True, "cache": "e4m3"}},
    ]
