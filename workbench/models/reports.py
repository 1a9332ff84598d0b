"""wb.report: a converted model beside its original."""

import html
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..core.machine import machine_of
from ..core.problem import check_size
from .calibration import batches_of, device_of, divergence, evaluating, log_probabilities
from .conversion import converted_sites, recalled, swapped
from .decoding.pace import Pace, chart, pace
from .decoding.support import obstacle
from .expert_conversion import converted_experts, with_originals
from .generation import KernelTime, Speed, generate, profiled, speed
from .methods.folds import unfolded
from .quantized_layer import original_of
from .recipes import check_model
from .texts import tokenizer_of, windows_of

if TYPE_CHECKING:
    import pandas as pd

SIDES = ("before", "after")
CPU_TURNS, GPU_RUNS = 5, 3
KERNELS_SHOWN, NAME_SHOWN = 8, 70


class _Side(NamedTuple):
    figures: dict[str, float]
    kernels: list[KernelTime]
    sample: list[int]
    profile: "pd.DataFrame | None" = None


@dataclass(frozen=True, repr=False)
class Report:
    _sides: list[_Side]
    heading: str
    samples: dict[str, str]  # each model's continuation of the prompt, if there was a tokenizer

    def frame(self) -> "pd.DataFrame":
        """A row for each figure, with the columns before and after."""
        import pandas as pd

        return pd.DataFrame({name: side.figures for name, side in zip(SIDES, self._sides, strict=True)})

    def kernels(self) -> "pd.DataFrame":
        """From `torch.profiler`: each kernel's calls and time, before and after."""
        import pandas as pd

        rows = [(name, *each) for name, side in zip(SIDES, self._sides, strict=True) for each in side.kernels]
        table = pd.DataFrame(rows, columns=["model", *KernelTime._fields])
        return table.assign(share=table.time_us / table.groupby("model").time_us.transform("sum"))

    def profiles(self) -> dict[str, "pd.DataFrame"]:
        """`wb.decoder`'s profile of a token, before and after. Empty if it does not run this model."""
        return {name: side.profile for name, side in zip(SIDES, self._sides, strict=True) if side.profile is not None}

    def _tables(self) -> list["pd.DataFrame"]:
        top = self.kernels().groupby("model").head(KERNELS_SHOWN)
        top = top.assign(kernel=top.kernel.str[:NAME_SHOWN], share=top.share.map("{:.0%}".format))
        figures = self.frame().map(lambda value: f"{value:,.0f}" if value >= 1000 else f"{value:.4g}")
        return [figures, top.astype({"time_us": int}).set_index(["model", "kernel"])]

    def __repr__(self) -> str:
        return "\n\n".join([self.heading, *(table.to_string() for table in self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(f"<div>{table.to_html()}</div>" for table in self._tables())
        tables += chart(self.profiles()) if self.profiles() else ""
        return (
            f'<p>{html.escape(self.heading)}</p><div style="display: flex; flex-wrap: wrap; gap: 24px">{tables}</div>'
        )


def _move_parts(layer: nn.Module, device: torch.device | str) -> None:
    layer._buffers.update({name: part.to(device) for name, part in layer._buffers.items() if part is not None})


@contextmanager
def as_original(model: nn.Module) -> Iterator[None]:
    """For a while, with the quantized weights off the GPU."""
    sites = converted_sites(model)
    homes = {name: site.layer.device for name, site in sites.items()}
    waiting = {name: original_of(site.layer).weight.data for name, site in sites.items()}
    try:
        originals = {}
        for name, site in sites.items():
            originals[name] = recalled(site.layer)
            _move_parts(site.layer, "cpu")
        with swapped(sites, originals), ExitStack() as restored:
            for module in converted_experts(model).values():
                restored.enter_context(with_originals(module))
            restored.enter_context(unfolded(model))
            yield
    finally:
        for name, site in sites.items():
            original_of(site.layer).weight.data = waiting[name]
            _move_parts(site.layer, homes[name])


def _predictions(model: nn.Module, ids: torch.Tensor) -> Iterator[torch.Tensor]:
    for window in ids:
        yield log_probabilities(batches_of(model, window[None])[0].run(model))


def quality(model: nn.Module, ids: torch.Tensor, exact: list[torch.Tensor]) -> dict[str, float]:
    """Against the `exact` log probabilities of each window. An empty list is filled with this model's, on the CPU."""
    surprise = kl = agreed = 0.0
    for place, (window, chances) in enumerate(zip(ids, _predictions(model, ids), strict=True)):
        if place == len(exact):
            exact.append(chances.cpu())
        wanted = exact[place].to(chances.device)
        surprise -= float(chances[:-1].gather(1, window[1:, None].to(chances.device)).double().sum())
        kl += divergence(wanted, chances)
        agreed += int((wanted.argmax(1) == chances.argmax(1)).sum())
    perplexity = math.exp(min(surprise / ids[:, 1:].numel(), 700))
    return {"perplexity": perplexity, "kl": kl / ids.numel(), "top_token_agreement": agreed / ids.numel()}


def _with_speeds(side: _Side, speeds: list[Speed], decoded: list[Pace]) -> _Side:
    figures = {f"{name}_tokens_s": median(getattr(each, name) for each in speeds) for name in ("prefill", "decode")}
    if decoded:
        middle = sorted(decoded, key=lambda each: each.tokens_s)[len(decoded) // 2]
        figures["decoder_tokens_s"], side = middle.tokens_s, side._replace(profile=middle.profile)
    return side._replace(figures=figures | side.figures)


def _check_generates(model: object, argument: str) -> None:
    if not hasattr(model, "generate") or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise TypeError(f"{argument} is a {type(model).__name__}; it must be a causal language model, with generate")


def report(
    model: nn.Module,
    text: str | torch.Tensor | None = None,
    *,
    tokenizer: Any = None,
    original: nn.Module | None = None,
    windows: int = 4,
    length: int = 512,
    prompt_tokens: int = 128,
    new_tokens: int = 32,
    compiled: bool = False,
) -> Report:
    """Speed, memory, quality and kernels of a converted language model, before and after. It is left as it was.

    `text` is a string, or token ids [windows, length]; by default, Python's own reference. A model with no originals
    needs an `original`. With `compiled`, it generates with a static cache, which transformers compiles on a GPU.
    """
    model = check_model(model)
    _check_generates(model, "model")
    if original is not None:
        _check_generates(original, "original")
    elif not (converted_sites(model) or converted_experts(model)):
        raise ValueError("model has no quantized layer; call wb.convert first")
    if check_size("new_tokens", new_tokens) < 2:
        raise ValueError("new_tokens is 1; it must be 2 or more, since the first counts as prefill")
    if tokenizer is None and (text is None or isinstance(text, str)):
        tokenizer = tokenizer_of(model)
    ids = windows_of(model, text, tokenizer, windows, length)
    room = (getattr(model.config, "max_position_embeddings", None) or math.inf) - new_tokens
    if room < 1:
        raise ValueError(f"new_tokens is {new_tokens}; the model has room for {room + new_tokens - 1} after a prompt")
    prompt = ids.flatten()[None, : int(min(check_size("prompt_tokens", prompt_tokens), room))]
    exact: list[torch.Tensor] = []

    # A CPU's pace drifts, so there the two take turns. A GPU's weights would have to move for each turn.
    turns, runs = (CPU_TURNS, 1) if device_of(model).type == "cpu" else (1, GPU_RUNS)
    paces: tuple[list[Speed], ...] = [], []
    decoded: tuple[list[Pace], ...] = [], []
    found: list[_Side] = []
    for _ in range(turns):
        for side, each in enumerate((model if original is None else original, model)):
            with (
                nullcontext() if side or original is not None else as_original(model),
                evaluating(each),
                torch.no_grad(),
            ):
                start = prompt.to(device_of(each))
                if len(found) == side:
                    sample = generate(each, start, new_tokens)[0].tolist()
                    kernels, peak = profiled(each, start, new_tokens)
                    found.append(_Side({"peak_memory_mb": peak / 1e6} | quality(each, ids, exact), kernels, sample))
                paces[side].append(speed(each, start, new_tokens, compiled, runs))
                if not obstacle(each):
                    decoded[side].append(pace(each, start, new_tokens, runs))
    sides = [_with_speeds(*each) for each in zip(found, paces, decoded, strict=True)]
    heading = (
        f"On {machine_of(str(device_of(model))).name}{', compiled' * compiled}: a prompt of {prompt.numel()} tokens "
        f"and {new_tokens} new ones; quality on {len(ids)} × {ids.shape[1]} tokens"
    )
    samples = {name: tokenizer.decode(side.sample) for name, side in zip(SIDES, sides, strict=True) if tokenizer}
    return Report(sides, heading, samples)
