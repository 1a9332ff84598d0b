"""The decoder's peer: the step that a server runs, as one CUDA graph and with none of a server's overhead.

Projections are merged, the steps between them are compiled by torch, and attention is the faster of flash and cuDNN.
Weights are random and the length is fixed, so it is for timing only.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.machine import machine_of
from ..measure.harness import side_stream
from ..measure.timer import Turn, captured

Layer = Callable[[torch.Tensor], torch.Tensor]
compiled = partial(torch.compile, dynamic=False)


def _random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, 0.02)


def cublas(n: int, k: int) -> Layer:
    return partial(F.linear, weight=_random(n, k))


def humming(n: int, k: int) -> Layer:
    from humming.layer import HummingLayer

    from ..kernels.peers.weight_only import humming_choice

    form = {"dtype": "int4", "group_size": 128}
    layer: Any = HummingLayer(shape_n=n, shape_k=k, weight_config=form, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(_random(n, k))
    layer.transform()
    if not (machine := machine_of("cuda")).card_arch:
        return layer
    for_older_chip = cache(lambda rows: json.dumps(humming_choice(layer, rows, machine)))
    return lambda x: layer(x, tuning_config=for_older_chip(len(x)))


@compiled
def _added_and_normed(stream: torch.Tensor, change: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (total := stream + change), F.rms_norm(total, weight.shape, weight, 1e-5)


@compiled
def _rotated(heads: torch.Tensor, table: torch.Tensor, appended: torch.Tensor) -> torch.Tensor:
    """Gives the queries, a group's as the rows of one head. `appended` stands for the cache's new rows."""
    key_heads = appended.shape[1] // 2
    turned = heads * table[0] + heads.roll(heads.shape[2] // 2, 2) * table[1]
    is_value = torch.arange(2 * key_heads, device=heads.device)[:, None] >= key_heads
    appended.copy_(torch.where(is_value, heads[:, -2 * key_heads :], turned[:, -2 * key_heads :]))
    return turned[:, : -2 * key_heads].unflatten(1, (key_heads, -1)).contiguous()


@compiled
def _gated(both: torch.Tensor) -> torch.Tensor:
    half = both.shape[1] // 2
    return F.silu(both[:, :half]) * both[:, half:]


class ServerStep:
    def __init__(self, config: Any, make: Callable[[int, int], Layer]) -> None:
        hidden, inner, self._size = config.hidden_size, config.intermediate_size, config.head_dim
        self._key_heads, width = config.num_key_value_heads, config.num_attention_heads * self._size
        shapes = (
            (width + 2 * self._key_heads * self._size, hidden),
            (hidden, width),
            (2 * inner, hidden),
            (hidden, inner),
        )
        self._blocks = [[make(*shape) for shape in shapes] for _ in range(config.num_hidden_layers)]
        self._embedding, self._head = _random(config.vocab_size, hidden), cublas(config.vocab_size, hidden)
        self._norm = _random(hidden) + 1

    def _token(self, tokens: torch.Tensor, caches: torch.Tensor, table: torch.Tensor, appended: torch.Tensor) -> None:
        stream = self._embedding[tokens]
        change = torch.zeros_like(stream)
        for (qkv, out, gate_up, down), (keys, values) in zip(self._blocks, caches, strict=True):
            stream, x = _added_and_normed(stream, change, self._norm)
            queries = _rotated(qkv(x).unflatten(1, (-1, self._size)), table, appended)
            mixed = F.scaled_dot_product_attention(queries, keys, values)
            stream, x = _added_and_normed(stream, out(mixed.flatten(1)), self._norm)
            change = down(_gated(gate_up(x)))
        torch.argmax(self._head(_added_and_normed(stream, change, self._norm)[1]), 1, out=tokens)

    def turns(self, batch: int, context: int) -> list[Turn]:
        """One token's graph with each attention."""
        caches = _random(len(self._blocks), 2, batch, self._key_heads, context, self._size)
        small = _random(2, self._size), _random(batch, 2 * self._key_heads, self._size)
        token, found = partial(self._token, torch.zeros(batch, dtype=torch.int64, device="cuda"), caches, *small), []
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            torch.cuda.synchronize()
            with torch.no_grad(), sdpa_kernel(backend), torch.cuda.stream(side_stream(torch.cuda.current_device())):
                token()
                found.append(captured(token))
        torch.cuda.synchronize()
        return found
