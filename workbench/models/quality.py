"""A model's outputs beside those of its original."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn

from .calibration import Batch, batches_of, device_of, moved
from .outputs import Output, output_of

Metric = Callable[[Any], Any]  # of a model: a number, or numbers by name


def _beside(model: nn.Module, batches: Sequence[Batch], exact: list[Output]) -> Iterator[tuple[Output, Output]]:
    """An empty `exact` is filled with this model's, on the CPU."""
    for place, batch in enumerate(batches):
        found = output_of(moved(batch, device_of(model)).run(model))
        if place == len(exact):
            exact.append(found.to("cpu"))
        if (due := exact[place].values.shape) != found.values.shape:
            raise ValueError(
                f"original gives {due[1]} values a row, and model {found.values.shape[1]}; they must agree"
            )
        yield exact[place].to(found.values.device), found


def _agreed(wanted: Output, found: Output) -> int:
    return int((wanted.values.argmax(1) == found.values.argmax(1)).sum())


def quality(model: nn.Module, ids: torch.Tensor, exact: list[Output]) -> dict[str, float]:
    """Of a language model, on windows of token ids."""
    surprise = kl = agreed = 0.0
    batches = [batches_of(model, window[None])[0] for window in ids]
    for window, (wanted, found) in zip(ids, _beside(model, batches, exact), strict=True):
        surprises = nn.functional.cross_entropy(found.values[:-1], window[1:].to(found.values.device), reduction="none")
        surprise += float(surprises.double().sum())
        kl, agreed = kl + wanted.loss(found), agreed + _agreed(wanted, found)
    perplexity = math.exp(min(surprise / ids[:, 1:].numel(), 700))
    return {"perplexity": perplexity, "kl": kl / ids.numel(), "top_token_agreement": agreed / ids.numel()}


def closeness(model: nn.Module, batches: Sequence[Batch], exact: list[Output]) -> dict[str, float]:
    """Of any model."""
    missed = whole = kl = agreed = rows = 0.0
    for wanted, found in _beside(model, batches, exact):
        counted = wanted.values.isfinite()  # a masked logit is -inf in both
        missed += float((found.values - wanted.values)[counted].double().square().sum())
        whole += float(wanted.values[counted].double().square().sum())
        kl, agreed, rows = kl + wanted.loss(found), agreed + _agreed(wanted, found), rows + len(wanted.values)
    of_logits = {"kl": kl / rows, "top_agreement": agreed / rows} if exact[0].are_logits else {}
    return {"relative_error": math.sqrt(missed / (whole or 1.0))} | of_logits


def check_metric(metric: object) -> None:
    if metric is not None and not callable(metric):
        raise TypeError(f"metric is {metric!r}; it must be a function that takes a model, and gives a number")


def scores(model: nn.Module, metric: Metric | None) -> dict[str, float]:
    if metric is None:
        return {}
    name = getattr(metric, "__name__", "")
    named = given if isinstance(given := metric(model), Mapping) else {name if name.isidentifier() else "metric": given}
    for each in named.values():
        if not (isinstance(each, Real) or (isinstance(each, torch.Tensor) and each.numel() == 1)):
            raise TypeError(f"metric gives a {type(each).__name__}; it must give a number, or a dict of them")
    return {str(name): float(each) for name, each in named.items()}
