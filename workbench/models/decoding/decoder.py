"""wb.decoder."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...core import Problem
from ...core.machine import machine_of
from ...core.problem import check_one_of, check_size
from ...measure.op_harness import floors_us
from ...ops.cached_attention import CACHES
from ...selection import choice
from ..calibration import device_of
from ..recipes import check_model
from .network import Network
from .program import Step
from .requests import end_tokens, ending, packed, sampling_settings, seed_of, token_ids
from .support import obstacle, state_of

if TYPE_CHECKING:
    import pandas as pd

_building = threading.Lock()  # that merges the model's weights, and captures on a stream that all decoders share


class Decoder:
    """Generates from a language model, whose weights it shares. It is for one thread at a time."""

    def __init__(self, model: nn.Module, batch: int, length: int, cache: str | None) -> None:
        self.model: Any = model
        self.batch, self.length, self.cache = batch, length, cache
        self._state: object = None
        self._cached: list[int] = []  # tokens, of each sequence
        self._follow_model()

    @contextmanager
    def _running(self) -> Iterator[None]:
        device = device_of(self.model)
        on_card = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), on_card:
            yield

    def _follow_model(self) -> None:
        """It may have been converted, moved or tuned since."""
        if self._state != (state_of(self.model), choice.revision()):
            if reason := obstacle(self.model):
                raise ValueError(f"the decoder cannot run model: {reason}")
            self._state, self._cached = None, []
            vars(self).pop("_network", None)  # its memory may be needed
            with _building, self._running():
                self._network = Network(self.model, self.batch, self.length, self.cache)
            self._state = state_of(self.model), choice.revision()

    def _check_room(self, needed: int) -> None:
        if needed > self.length:
            raise ValueError(f"that needs a cache of {needed:,} tokens, and the decoder's length is {self.length:,}")

    def _start(self, ids: torch.Tensor, lengths: list[int], settings: list[float], seed: int) -> None:
        network, self._cached = self._network, []
        network.settings.copy_(torch.tensor(settings, dtype=torch.float32))
        network.seed.fill_(seed)
        network.prefill(ids.to(network.device), lengths)
        self._cached = lengths

    def _advance(self) -> None:
        cached, self._cached = self._cached, []  # an interrupted token leaves nothing to go on from
        self._network.rotary.move_to(cached)
        self._network.token()
        self._cached = [each + 1 for each in cached]

    def _packed(self, ids: object, attention_mask: object) -> tuple[torch.Tensor, list[int]]:
        self._follow_model()
        tokens, lengths = packed(ids, attention_mask, self._network.words)
        if len(lengths) > self.batch:
            raise ValueError(f"ids has {len(lengths)} sequences, and the decoder's batch is {self.batch}")
        return tokens, lengths

    def prefill(self, ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        """Starts afresh from ids [B, L], less those that the mask zeroes. Returns the last logits: [B, V], in fp32."""
        tokens, lengths = self._packed(ids, attention_mask)
        self._check_room(max(lengths))
        with self._running():
            self._start(tokens, lengths, sampling_settings(), 0)
            return self._network.logits[: len(lengths)].clone()

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        """Adds one token to each sequence, from ids [B]. Returns their logits: [B, V], in fp32."""
        if not self._cached:
            raise ValueError("there is no text to go on from; call prefill first")
        ids, count = token_ids(ids, self._network.words), len(self._cached)
        if ids.shape != (count,):
            raise ValueError(
                f"ids has shape {tuple(ids.shape)}; it must have shape ({count},), as prefill had sequences"
            )
        self._check_room(max(self._cached) + 1)
        with self._running():
            self._network.tokens[:count] = ids
            self._advance()
            return self._network.logits[:count].clone()

    def _latest(self) -> Callable[[], torch.Tensor]:
        """Gives the tokens that were last drawn, on the host. Only that waits for the device."""
        tokens = self._network.tokens[: len(self._cached)]
        copied = tokens.to("cpu", non_blocking=True, copy=True)
        done = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

        def arrived() -> torch.Tensor:
            if done:
                done.synchronize()
            return copied

        return arrived

    def _new_tokens(self, count: int) -> Generator[torch.Tensor]:
        """A GPU stays one token ahead of the host, which is taken back if the text ends first."""
        queued, lead = deque([self._latest()]), int(self._network.device.type == "cuda")
        try:
            for made in range(count):
                while len(queued) <= lead and made + len(queued) < count:
                    self._advance()
                    queued.append(self._latest())
                yield queued.popleft()()
        finally:
            if queued:
                self._network.positions.sub_(len(queued))
                self._cached = [each - len(queued) for each in self._cached]

    def _check_logits(self) -> None:
        if self._network.logits[: len(self._cached)].isnan().any():
            raise FloatingPointError("the logits hold NaN, so no token can be drawn; a weight or a format overflows")

    def generate(
        self,
        ids: torch.Tensor,
        max_new_tokens: int,
        *,
        attention_mask: torch.Tensor | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: Any = ...,
        pad_token_id: Any = ...,
        streamer: Any = None,
    ) -> torch.Tensor:
        """The prompts [B, L] and their new tokens, as transformers returns them. At temperature 0 it is greedy.

        A sequence ends at `eos_token_id`, which may be a list or None, and is then padded. Both ids are the model's by
        default. With no `seed`, one is drawn from torch's generator. A `streamer` is one of transformers'.
        """
        with ending(streamer):
            tokens, lengths = self._packed(ids, attention_mask)
            count, settings = check_size("max_new_tokens", max_new_tokens), sampling_settings(temperature, top_k, top_p)
            self._check_room(max(lengths) + count - 1)
            ends, pad = end_tokens(self.model.generation_config, eos_token_id, pad_token_id)
            seed, ended, columns = seed_of(seed, temperature), [False] * len(lengths), []
            if streamer is not None:
                streamer.put(ids.cpu())
            with self._running():
                self._start(tokens, lengths, settings, seed)
                with closing(self._new_tokens(count)) as drawn:
                    for column in map(torch.Tensor.tolist, drawn):
                        if temperature and 0 in column:  # which a row of NaN draws; looking would cost a wait
                            self._check_logits()
                        columns.append([pad if over else token for token, over in zip(column, ended, strict=True)])
                        if streamer is not None:
                            streamer.put(torch.tensor(columns[-1], device="cpu"))
                        ended = [over or token in ends for token, over in zip(columns[-1], ended, strict=True)]
                        if all(ended):
                            break
                if temperature:
                    self._check_logits()
        return torch.cat([ids, torch.tensor(columns, device=ids.device).T], 1)

    def problems(self) -> list[Problem]:
        """Those of a token, for `wb.tune`. The next prompt then runs with the winners."""
        self._follow_model()
        return list(dict.fromkeys(step.problem for step in self._network.steps if step.problem))

    def timed_steps(self) -> list[tuple[Step, float]]:
        """In microseconds, at the present length, which it leaves as it is."""
        self._follow_model()
        network = self._network
        with self._running():
            if not self._cached:
                network.positions.zero_()
            network.positions.clamp_(max=self.length - 1)  # a full cache's last row will never be read again
            network.pace.zero_()
            try:
                return list(zip(network.steps, network.token.times_us(), strict=True))
            finally:
                network.pace.fill_(1)

    def profile(self) -> "pd.DataFrame":
        """Where the next token's time would go: for each part and kernel, its calls, time_us, floor_us and share."""
        import pandas as pd

        timed, rows = self.timed_steps(), []
        machine, seen = machine_of(str(self._network.device)), min(1 + sum(self._cached) // self.batch, self.length)
        for (part, _, kernel, problem, _), time_us in timed:
            if problem and problem.op == "decode_attention":
                problem = problem.resized("length", seen)
            rows.append((part.name, kernel, 1, time_us, max(floors_us(problem, machine)) if problem else 0.0))
        table = pd.DataFrame(rows, columns=["part", "kernel", "calls", "time_us", "floor_us"])
        table = table.groupby(["part", "kernel"], sort=False, as_index=False).sum()
        return table.assign(share=table.time_us / table.time_us.sum())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no text."""
        return Decoder, (self.model, self.batch, self.length, self.cache)

    def __repr__(self) -> str:
        return f"Decoder({type(self.model).__name__}, batch={self.batch}, length={self.length}, cache={self.cache!r})"


def decoder(model: nn.Module, *, batch: int = 1, length: int = 4096, cache: str | None = None) -> Decoder:
    """Runs a Llama, Mistral, Mixtral, Qwen2, Qwen3, OLMoE or gpt-oss model's token on our kernels, converted or not.

    It has room for `batch` sequences of `length` tokens. The cache is in the model's dtype, or in "e4m3".
    """
    check_one_of("cache", cache, CACHES)
    return Decoder(check_model(model), check_size("batch", batch), check_size("length", length), cache)
