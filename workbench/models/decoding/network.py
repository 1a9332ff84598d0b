"""The model's forward pass on our kernels, for a prompt and for one token of each sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ...core import Problem
from ...core.machine import machine_of
from ...functional.decoding import norm_in_place, run_op
from ...ops.sample import SampleArgs
from ..quantized_embedding import QuantizedEmbedding
from .attention import CachedAttention
from .blocks import Block, Norm
from .families import FAMILIES
from .mlps import mlp_of
from .program import Part, Recorder, Run, program_of, run_now
from .projections import Merged, Projection
from .rotary import Rotary
from .stacking import immovable


class Activations(NamedTuple):
    """A row for each token. All blocks use the same ones."""

    stream: torch.Tensor
    qkv: torch.Tensor
    mixed: torch.Tensor
    inner: torch.Tensor

    def narrowed(self, widths: Sequence[int]) -> "Activations":
        """For a block that was pruned."""
        rows = len(self.stream)
        return Activations(
            *(each.view(-1)[: rows * width].view(rows, width) for each, width in zip(self, widths, strict=True))
        )


class Layer:
    def __init__(self, block: Block, attention: CachedAttention, immovable: set[int]) -> None:
        self.attention, self._norm, self._whole_norms = attention, block.attention_norm, block.whole_norms
        self._qkv, self._out = Merged(block.qkv, immovable), Projection.of(block.out)
        self._mlp, self._parts = mlp_of(block.mlp, block.mlp_norm), [layer.out_features for layer in block.qkv]
        self.widths = block.out.out_features, sum(self._parts), block.out.in_features, self._mlp.width

    def forward(self, run: Run, values: Activations, attend: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        stream, qkv, mixed, inner = values.narrowed(self.widths)
        self._qkv(run, "qkv", stream, qkv, self._norm)
        for norm, heads in zip(self._whole_norms or (), qkv.split(self._parts, 1), strict=False):
            run(Part("norm"), partial(norm_in_place, heads, *norm))
        attend(qkv, mixed)
        self._out(run, "out", mixed, stream, add=True)
        self._mlp(run, stream, inner)


class Network:
    """`token()` takes `tokens` at `positions`. It leaves their `logits`, and the next tokens and positions."""

    def __init__(self, model: Any, batch: int, length: int, cache: str | None) -> None:
        body, family = model.model, FAMILIES[type(model).__name__]
        blocks = [family.block(layer) for layer in body.layers[: model.config.num_hidden_layers]]
        table = body.embed_tokens
        self._table = table if isinstance(table, QuantizedEmbedding) else table.weight.detach()
        self.words, self.device = table.num_embeddings, (device := self._table.device)
        self.rotary = Rotary(body.rotary_emb, length, device)
        fixed = immovable(model)
        self._layers = [Layer(each, CachedAttention(each, batch, self.rotary.table, cache), fixed) for each in blocks]

        self.tokens = torch.zeros(batch, dtype=torch.int64, device=device)
        self.positions = torch.zeros(batch, dtype=torch.int32, device=device)
        self.pace = torch.ones(1, dtype=torch.int32, device=device)  # 0 holds the positions still
        self.logits = torch.empty(batch, model.lm_head.out_features, dtype=torch.float32, device=device)
        self.settings, self.seed = self.logits.new_zeros(3), self.tokens.new_zeros(1)
        self._values = self._activations(batch)

        run, stream = Recorder(), self._values.stream
        run(Part("embedding"), self._look_up(self.tokens, stream), is_native=False)
        for layer in self._layers:
            layer.forward(run, self._values, partial(layer.attention.step, run, positions=self.positions))
        before_head = len(run.steps)
        Projection.of(model.lm_head)(run, "head", stream, self.logits, Norm.of(body.norm))
        sampling = SampleArgs(
            self.logits, self.settings, self.seed, self.positions, self.tokens, machine_of(str(device))
        )
        run(
            Part("sampling"),
            partial(run_op, Problem(batch, self.logits.shape[1], x="fp32", op="sample", device=device.type), sampling),
        )
        run(Part("sampling"), partial(self.positions.add_, self.pace), is_native=False)
        self.steps, self._from_head = run.steps, run.steps[before_head:]
        self.token = program_of(run.steps, device)

    def _look_up(self, ids: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
        if isinstance(table := self._table, QuantizedEmbedding):
            return lambda: out.copy_(table(ids))
        # On a GPU, index_select would take a few rows one by one.
        return partial(torch.gather, table, 0, ids[:, None].expand_as(out), out=out)

    def _activations(self, rows: int) -> Activations:
        widths = zip(*(layer.widths for layer in self._layers), strict=True)
        return Activations(
            *(torch.empty(rows, max(each), dtype=self._table.dtype, device=self.device) for each in widths)
        )

    def prefill(self, ids: torch.Tensor, lengths: Sequence[int]) -> None:
        """`ids` are the sequences' tokens, one after another. It ends as `token` does."""
        last = torch.tensor([end - 1 for end in accumulate(lengths)], device=self.device)
        spare = [-1] * (len(self.tokens) - len(lengths))  # rows with nothing in their cache
        self.positions.copy_(torch.tensor([length - 1 for length in lengths] + spare))
        self.rotary.start(max(lengths))
        values = self._activations(len(ids))
        self._look_up(ids, values.stream)()
        for layer in self._layers:
            layer.forward(run_now, values, partial(layer.attention.prefill, lengths=lengths))
        self._values.stream.zero_()[: len(lengths)] = values.stream[last]
        for step in self._from_head:
            step.run()
