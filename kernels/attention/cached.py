"""The cache's two ops in Triton, for sm_80 onward and any head size.

To fill the cache, a block takes one token. To decode, `splits` blocks share the tokens of one head of keys, up to a
position that they read on the device, and attention's second launch joins their states.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, Tiling, kernel, scratch
from workbench.ops.cached_attention import CacheArgs, key_heads, traffic

from ..common.operands import grid, require
from ..common.triton_parts import follow_previous_grid, to_fp8
from .forward import FEWEST_KEYS, MOST_SPLITS, attention_join
from .shared import LOG2_E, LOWEST, padded_head, store_rows

LARGEST_HEAD = 256


@triton.jit
def load_heads(
    start: tl.tensor, count: tl.tensor, weight: tl.tensor, rotary: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`count` heads in a row, as [ROWS, HEAD]; normed if there is a weight, and rotated if there is a table's row."""
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD)[None, :]
    inside, is_low = (rows < count) & (cols < SIZE), cols < SIZE // 2
    own = tl.load(start + rows * SIZE + cols, inside, 0.0)
    if rotary is not None:
        partners, low = (cols + SIZE // 2) % SIZE, cols % (SIZE // 2)
        wide, other = own.to(tl.float32), tl.load(start + rows * SIZE + partners, inside, 0.0).to(tl.float32)
        if weight is not None:
            factor = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / SIZE + eps)
            wide = tl.where(inside, wide * factor * tl.load(weight + cols, cols < SIZE, 0.0).to(tl.float32), 0.0)
            other = tl.where(inside, other * factor * tl.load(weight + partners).to(tl.float32), 0.0)
        turned = wide * tl.load(rotary + low) + tl.where(is_low, -other, other) * tl.load(rotary + SIZE // 2 + low)
        own = turned.to(own.dtype)
    return own


@triton.jit
def store_heads(
    target: tl.tensor, scales: tl.tensor, heads: tl.tensor, places: tl.tensor, there: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Each at its row of the target; quantized, if that has scales."""
    cols = tl.arange(0, heads.shape[1])[None, :]
    if scales is not None:
        wide = heads.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True) / 448.0, 2.0**-126)
        tl.store(scales + places, scale, there)
        heads = to_fp8(wide / scale, target.dtype.element_ty)
    tl.store(target + places * SIZE + cols, heads, there & (cols < SIZE))


@triton.jit
def load_cached(
    cache: tl.tensor, scales: tl.tensor, places: tl.tensor, there: tl.tensor, like: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    cols = tl.arange(0, like.shape[1])[None, :]
    rows = tl.load(cache + places * SIZE + cols, there & (cols < SIZE), 0.0)
    if scales is not None:
        rows = (rows.to(tl.float32) * tl.load(scales + places, there, 0.0)).to(like.dtype)
    return rows


@triton.jit(do_not_specialize=["tokens", "length"])
def fill_cache(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    rotary: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    length: tl.tensor,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = GROUP * KEY_HEADS
    token, rows = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    qkv, rotary = qkv + token * (HEADS + 2 * KEY_HEADS) * SIZE, rotary + token % tokens * SIZE
    out += token * (HEADS + KEY_HEADS) * SIZE
    follow_previous_grid(OVERLAP)
    for head in range(0, HEADS, ROWS):
        q = load_heads(qkv + head * SIZE, HEADS - head, q_weight, rotary, eps, ROWS, SIZE, HEAD)
        store_heads(out, None, q, head + rows, head + rows < HEADS, SIZE)
    for head in range(0, KEY_HEADS, ROWS):
        start, there = qkv + (HEADS + head) * SIZE, head + rows < KEY_HEADS
        places = (token // tokens * KEY_HEADS + head + rows) * length + token % tokens
        k = load_heads(start, KEY_HEADS - head, k_weight, rotary, eps, ROWS, SIZE, HEAD)
        v = load_heads(start + KEY_HEADS * SIZE, KEY_HEADS - head, None, None, eps, ROWS, SIZE, HEAD)
        store_heads(out, None, k, HEADS + head + rows, there, SIZE)
        store_heads(keys, key_scales, k, places, there, SIZE)
        store_heads(values, value_scales, v, places, there, SIZE)


@triton.jit(do_not_specialize=["length", "window", "splits"])
def attend_to_cache(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    rotary: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, positions: tl.tensor,
    sinks: tl.tensor, all_sums: tl.tensor, facts: tl.tensor, scale: tl.tensor, length: tl.tensor, window: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK_N: tl.constexpr, SIZE: tl.constexpr,
    HEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    unit, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    qkv += unit // KEY_HEADS * KEY_HEADS * (GROUP + 2) * SIZE
    head, rows, factor = unit % KEY_HEADS, tl.arange(0, ROWS), scale * LOG2_E
    follow_previous_grid(OVERLAP)
    end = tl.minimum(tl.maximum(tl.load(positions + unit // KEY_HEADS), 0), length - 1)
    rotary += end.to(tl.int64) * SIZE
    q = load_heads(qkv + head * GROUP * SIZE, GROUP, q_weight, rotary, eps, ROWS, SIZE, HEAD)
    k = load_heads(qkv + (GROUP * KEY_HEADS + head) * SIZE, 1, k_weight, rotary, eps, 1, SIZE, HEAD)
    v = load_heads(qkv + ((GROUP + 1) * KEY_HEADS + head) * SIZE, 1, None, None, eps, 1, SIZE, HEAD)
    place, owns = unit * length + end + tl.zeros((1, 1), tl.int64), split == 0
    store_heads(keys, key_scales, k, place, owns, SIZE)
    store_heads(values, value_scales, v, place, owns, SIZE)

    # The first split starts from the new token.
    largest = tl.where(owns, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * factor, LOWEST)
    divisor = tl.zeros((ROWS,), tl.float32) + tl.where(owns, 1.0, 0.0)
    sums = tl.zeros((ROWS, HEAD), tl.float32) + tl.where(owns, v.to(tl.float32), 0.0)
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP + rows, (rows < GROUP) & owns, float("-inf")).to(tl.float32) * LOG2_E
        faded, largest = tl.exp2(largest - tl.maximum(largest, sink)), tl.maximum(largest, sink)
        divisor, sums = divisor * faded + tl.exp2(sink - largest), sums * faded[:, None]
    for first in range(max(end + 1 - window, 0) + split * BLOCK_N, end, splits * BLOCK_N):
        tokens = first + tl.arange(0, BLOCK_N)
        places, there = unit * length + tokens[:, None], tokens[:, None] < end
        scores = tl.dot(q, load_cached(keys, key_scales, places, there, q, SIZE).T, input_precision="ieee")
        scores = tl.where(tokens[None, :] < end, scores * factor, float("-inf"))
        top = tl.maximum(largest, tl.max(scores, 1))
        weights, fade, largest = tl.exp2(scores - top[:, None]), tl.exp2(largest - top), top
        divisor = divisor * fade + tl.sum(weights, 1)
        cached = load_cached(values, value_scales, places, there, q, SIZE)
        sums = tl.dot(weights.to(q.dtype), cached, sums * fade[:, None], input_precision="ieee")
    store_rows(all_sums, sums, tl.program_id(0), 0, GROUP, SIZE)
    facts += 2 * (tl.program_id(0).to(tl.int64) * GROUP + rows)
    tl.store(facts, largest, mask=rows < GROUP)
    tl.store(facts + 1, divisor, mask=rows < GROUP)


def _declines(problem: Problem, machine: Machine) -> str:
    if problem.option("cache") and machine.arch < 89:
        return f"an e4m3 cache needs a GPU of sm_89 or later, and this is sm_{machine.arch}"
    return f"a head's size may be at most {LARGEST_HEAD}" if problem.k > LARGEST_HEAD else ""


TRAITS: dict[str, Any] = {"archs": range(80, 1000), "needs": "a GPU of sm_80 or later", "declines": _declines}


def _operands(args: CacheArgs) -> tuple[Any, ...]:
    cache = args.keys, args.values, args.key_scales, args.value_scales
    return args.qkv, *cache, args.rotary, args.q_weight, args.k_weight, args.eps


def _constants(problem: Problem, machine: Machine) -> dict[str, Any]:
    return {"SIZE": problem.k, "HEAD": padded_head(problem), "OVERLAP": machine.arch >= 90}


def _heads(problem: Problem) -> dict[str, int]:
    return {"GROUP": problem.option("group"), "KEY_HEADS": key_heads(problem)}


@kernel("fill_cache", Space(rows=[8, 4, 16], num_warps=[4, 2]), priority=10, **TRAITS)
def triton_fill_cache(problem: Problem, args: CacheArgs, config: Config) -> list[Launch]:
    require(config, rows=(1, 2, 4, 8, 16, 32), num_warps=(1, 2, 4, 8))
    constants = (
        _constants(problem, args.machine) | _heads(problem) | {"ROWS": config.rows, "num_warps": config.num_warps}
    )
    values = *_operands(args), args.out, problem.n, args.keys.stride(1) // problem.k
    return [Launch(fill_cache, grid(problem.batch * problem.n), values, constants, overlap=args.machine.arch >= 90)]


def _decoding_space(problem: Problem, machine: Machine) -> Space:
    filling = 2 * machine.sms // (problem.batch * key_heads(problem))
    splits = max(1, min(filling, 2 * min(problem.n, problem.option("window")) // FEWEST_KEYS, MOST_SPLITS.value))
    block_n = [64, 32] if problem.k <= 128 and problem.x != "fp32" else [32, 16]
    return Space(splits=[splits, max(1, splits // 2)], block_n=block_n, num_warps=4, num_stages=[2, 3])


@kernel("decode_attention", _decoding_space, priority=10, **TRAITS)
def triton_decode_attention(problem: Problem, args: CacheArgs, config: Config) -> list[Launch]:
    require(config, splits=range(1, MOST_SPLITS.value + 1), block_n=(16, 32, 64, 128))
    require(config, num_warps=(1, 2, 4, 8), num_stages=range(1, 9))
    group, heads, common = problem.option("group"), problem.batch * problem.m, _constants(problem, args.machine)
    parts = [scratch((config.splits * heads, width), torch.float32) for width in (problem.k, 2)]
    blocks, overlap = heads // group * config.splits, common["OVERLAP"]
    tile = {"ROWS": max(16, triton.next_power_of_2(group)), "BLOCK_N": config.block_n}
    attend = Launch(
        attend_to_cache,
        grid(blocks),
        (
            *_operands(args),
            args.positions,
            args.sinks,
            *parts,
            args.scale,
            problem.n,
            problem.option("window"),
            config.splits,
        ),
        common | _heads(problem) | tile | {"num_warps": config.num_warps, "num_stages": config.num_stages},
        overlap=overlap,
        tiling=Tiling(blocks, 1 - group / tile["ROWS"], traffic(problem)),
    )
    values = *parts, args.out, scratch((heads,), torch.float32), config.splits, group, 1, 0
    return [attend, Launch(attention_join, grid(heads), values, common, overlap=overlap)]
