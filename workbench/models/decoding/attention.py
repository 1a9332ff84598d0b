"""One block's cache, and the attention of a prompt and of a new token."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F

from ...core import Problem
from ...core.machine import machine_of
from ...formats import STORAGE_NAMES
from ...functional import attention
from ...functional.decoding import run_op
from ...ops.attention import LARGEST_HEAD
from ...ops.cached_attention import CACHED, ENDLESS, STORED, CacheArgs
from .blocks import Block
from .program import Part, Run

QUERIES_AT_ONCE = 1024  # under a window's mask


def _causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, window: int, sinks: Any) -> torch.Tensor:
    length, group = q.shape[2], q.shape[1] // k.shape[1]
    q, k, v = (each.float() if each.is_cpu else each for each in (q, k, v))
    if sinks is None and (q.is_cpu or q.element_size() == 2) and q.shape[3] <= LARGEST_HEAD:
        return attention(q, k, v, causal=True, window=window, scale=scale)
    k, v = (each.repeat_interleave(group, 1) for each in (k, v))  # not all of torch's quick kernels take groups
    if length <= window and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    pieces, places, step = [], torch.arange(length, device=q.device), QUERIES_AT_ONCE
    for start in range(0, length, step):
        rows, seen = slice(start, start + step), slice(max(0, start + 1 - window), start + step)
        ago, keys, values = places[rows, None] - places[seen], k[:, :, seen], v[:, :, seen]
        mask = (ago >= 0) & (ago < window)
        if sinks is not None:  # a key and a value of zeros, with the sink added to its score
            keys, values = (F.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            mask = F.pad(mask.to(q.dtype).log(), (0, 1)).repeat(1, len(sinks), 1, 1)
            mask[..., -1] = sinks[:, None]
        pieces.append(F.scaled_dot_product_attention(q[:, :, rows], keys, values, mask, scale=scale))
    return torch.cat(pieces, 2)


class CachedAttention:
    def __init__(self, block: Block, batch: int, rotary: torch.Tensor, cache: str | None) -> None:
        self._size, self._scale, self._window = block.head_size, block.scale, min(block.window or ENDLESS, ENDLESS)
        self._sinks = block.sinks
        self._heads, self._key_heads = (layer.out_features // block.head_size for layer in block.qkv[:2])
        like, shape = block.attention_norm.weight, (batch, self._key_heads, len(rotary), self._size)
        self._cache: dict[str, Any] = {
            name: like.new_empty(shape, dtype=CACHED.dtype if cache else like.dtype) for name in STORED
        }
        self._cache |= {name: rotary.new_empty(*shape[:3], 1) for name in STORED.values() if cache}
        self._fixed: dict[str, Any] = {"rotary": rotary, "machine": machine_of(str(like.device))}
        if block.head_norms:
            self._fixed |= {"q_weight": block.head_norms[0].weight, "k_weight": block.head_norms[1].weight}
            self._fixed["eps"] = block.head_norms[0].eps
        self._options = {"group": self._heads // self._key_heads, "normed": bool(block.head_norms), "cache": cache}

    def _run(self, op: str, args: CacheArgs, **more: int) -> None:
        sequences, _, length, _ = args.keys.shape
        traits: dict[str, Any] = {
            "op": op,
            "batch": sequences,
            "device": args.qkv.device.type,
            "options": self._options | more,
        }
        run_op(Problem(self._heads, length, self._size, STORAGE_NAMES[args.qkv.dtype], **traits), args)

    def step(self, run: Run, qkv: torch.Tensor, out: torch.Tensor, positions: torch.Tensor) -> None:
        qkv, out = (each.view(len(qkv), 1, -1, self._size) for each in (qkv, out))
        args = CacheArgs(
            qkv, out, positions=positions, scale=self._scale, sinks=self._sinks, **self._cache, **self._fixed
        )
        run(
            Part("attention"),
            partial(self._run, "decode_attention", args, window=self._window, sinks=self._sinks is not None),
        )

    def prefill(self, qkv: torch.Tensor, out: torch.Tensor, lengths: Sequence[int]) -> None:
        """The sequences' tokens follow each other, with no padding."""
        sequence = token = 0
        for length, equals in groupby(lengths):
            count = len(list(equals))
            heads, mixed = (
                each[token : token + count * length].view(count, length, -1, self._size) for each in (qkv, out)
            )
            rotated = heads.new_empty(count, length, self._heads + self._key_heads, self._size)
            cache: dict[str, Any] = {
                name: each[sequence : sequence + count, :, :length] for name, each in self._cache.items()
            }
            self._run("fill_cache", CacheArgs(heads, rotated, **cache, **self._fixed))
            q, k = rotated.transpose(1, 2).split([self._heads, self._key_heads], 1)
            v = heads[:, :, -self._key_heads :].transpose(1, 2)
            mixed.copy_(_causal(q, k, v, self._scale, self._window, self._sinks).transpose(1, 2))
            sequence, token = sequence + count, token + count * length
