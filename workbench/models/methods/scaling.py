"""AWQ and SmoothQuant: a scale for each input channel moves from x into the weights, and its inverse is folded away."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...core import cdiv
from ...functional import quantize
from .aims import Aim
from .links import Link
from .method import Method
from .moments import Magnitudes

SAMPLE_ROWS = 2048  # on which each candidate is tried
WIDEST = 2.0**8  # the furthest that a scale lies from 1


class Sample(Magnitudes):
    """Also keeps rows, evenly from so many batches."""

    def __init__(self, weight: torch.Tensor, batches: int) -> None:
        super().__init__(weight)
        self.kept: list[torch.Tensor] = []
        self._each = cdiv(SAMPLE_ROWS, batches)

    def add(self, x: torch.Tensor) -> None:
        super().add(x)
        # From a place that moves, or every window's first token would be kept, and its huge values decide.
        step = max(1, len(x) // self._each)
        self.kept.append(x[len(self.kept) % step :: step].clone())


def _loss(x: torch.Tensor, weights: Sequence[torch.Tensor], aims: Sequence[Aim], scales: torch.Tensor) -> float:
    total, rows = 0.0, x / scales
    for weight, aim in zip(weights, aims, strict=True):
        scaled = (weight * scales).to(weight.dtype)
        error = aim.nearest(scaled).dequantize(torch.float32) - scaled
        found = rows @ error.T
        if aim.x_format:
            found.addmm_(quantize(rows, aim.x_format).dequantize() - rows, (scaled + error).T)
        total += float(found.square().sum())
    return total


class Scaler(Method):
    needs_calibration = True

    def candidates(self, sample: Sample, weight_absmax: torch.Tensor) -> Iterator[torch.Tensor]:
        raise NotImplementedError

    def scales(self, link: Link, sample: Sample, weights: Sequence[torch.Tensor], aims: Sequence[Aim]) -> torch.Tensor:
        """The candidate that loses least when both operands are rounded to nearest."""
        x, found = torch.cat(sample.kept).float(), []
        for sizes in self.candidates(sample, torch.stack([each.abs().amax(0) for each in weights]).amax(0).float()):
            logs = link.tied(sizes.log().nan_to_num(0, 0, 0))
            found.append((logs - logs.median()).exp().clamp(1 / WIDEST, WIDEST))
        losses = torch.tensor([_loss(x, weights, aims, each) for each in found] if len(found) > 1 else [0.0])
        return found[int(losses.nan_to_num(torch.inf).argmin())]


def _strengths(given: float | None) -> list[float]:
    return [step / 10 for step in range(10)] if given is None else [given]


@dataclass(frozen=True)
class _Strong(Scaler):
    strength: float | None = None

    def __post_init__(self) -> None:
        if self.strength is not None and not (isinstance(self.strength, int | float) and 0 <= self.strength <= 1):
            raise ValueError(f"strength is {self.strength!r}; it must be from 0 to 1, or None to search for it")


class Awq(_Strong):
    """Scales by x's mean magnitude to the power `strength`, so that the weights of large inputs are rounded finely."""

    def candidates(self, sample: Sample, weight_absmax: torch.Tensor) -> Iterator[torch.Tensor]:
        return (sample.absmean**each for each in _strengths(self.strength))


class Smooth(_Strong):
    """Scales by max|x|^strength / max|w|^(1 − strength), so that a quantized x has no outlying channel."""

    def candidates(self, sample: Sample, weight_absmax: torch.Tensor) -> Iterator[torch.Tensor]:
        yield from [torch.ones_like(weight_absmax)] * (self.strength is None)
        yield from (sample.absmax**each / weight_absmax ** (1 - each) for each in _strengths(self.strength))
