"""What a report has each of its two models do: generate text, or pass over the user's inputs."""

import math
import time
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..core.problem import check_size
from .calibration import Batch, device_of, moved
from .decoding.pace import pace
from .decoding.support import obstacle
from .generation import KernelTime, generate, profiled, speed
from .outputs import Output
from .quality import closeness, quality

if TYPE_CHECKING:
    import pandas as pd

PROFILED_TOKENS = 8


class Side(NamedTuple):
    figures: dict[str, float]
    kernels: list[KernelTime]
    sample: str | None = None
    profile: "pd.DataFrame | None" = None


class Timing(NamedTuple):
    figures: dict[str, float]
    profile: "pd.DataFrame | None" = None


class Generating:
    def __init__(
        self, model: Any, ids: torch.Tensor, tokenizer: Any, prompt_tokens: int, new_tokens: int, compiled: bool
    ) -> None:
        if check_size("new_tokens", new_tokens) < 2:
            raise ValueError("new_tokens is 1; it must be 2 or more, since the first counts as prefill")
        places = getattr(model.config, "max_position_embeddings", None) or math.inf
        if (room := places - new_tokens) < 1:
            raise ValueError(f"new_tokens is {new_tokens}; the model has room for {places - 1} after a prompt")
        self._prompt = ids.flatten()[None, : int(min(check_size("prompt_tokens", prompt_tokens), room))]
        self._ids, self._tokenizer, self._new_tokens, self._compiled = ids, tokenizer, new_tokens, compiled
        self._exact: list[Output] = []
        self.heading = (
            f"{', compiled' * compiled}: a prompt of {self._prompt.numel()} tokens and {new_tokens} new ones; "
            f"quality on {len(ids)} × {ids.shape[1]} tokens"
        )

    def judged(self, model: nn.Module) -> Side:
        prompt = self._prompt.to(device_of(model))
        sample = generate(model, prompt, self._new_tokens)[0].tolist()
        kernels, peak = profiled(model, lambda: generate(model, prompt, min(self._new_tokens, PROFILED_TOKENS)))
        figures = {"peak_memory_mb": peak / 1e6} | quality(model, self._ids, self._exact)
        return Side(figures, kernels, self._tokenizer.decode(sample) if self._tokenizer else None)

    def timed(self, model: nn.Module, runs: int) -> Timing:
        found = speed(model, prompt := self._prompt.to(device_of(model)), self._new_tokens, self._compiled, runs)
        figures = {"prefill_tokens_s": found.prefill, "decode_tokens_s": found.decode}
        if obstacle(model):
            return Timing(figures)
        decoded = pace(model, prompt, self._new_tokens, runs)
        return Timing(figures | {"decoder_tokens_s": decoded.tokens_s}, decoded.profile)


class Passing:
    def __init__(self, batches: list[Batch]) -> None:
        self._batches, self._exact = batches, list[Output]()
        self.heading = f": one pass over the first input; quality on {len(batches)} input{'s' * (len(batches) > 1)}"

    def judged(self, model: nn.Module) -> Side:
        figures, first = closeness(model, self._batches, self._exact), moved(self._batches[0], device_of(model))
        kernels, peak = profiled(model, lambda: first.run(model))
        return Side({"peak_memory_mb": peak / 1e6} | figures, kernels)

    def timed(self, model: nn.Module, runs: int) -> Timing:
        first, marks = moved(self._batches[0], device := device_of(model)), []
        for _ in range(runs + 1):
            first.run(model)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            marks.append(time.perf_counter())
        return Timing({"pass_ms": 1e3 * median(end - start for start, end in pairwise(marks))})
