"""The kinds of method: those that fold something into a model, and those that round a weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...formats import parse
from ...functional import QTensor
from .aims import Aim
from .moments import Moments, Statistics


class Method:
    needs_calibration = False
    uses_calibration = True

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


class Rounder(Method):
    follows_errors = False  # whether it wants the inputs that the quantized model gives, beside the exact ones

    def round(self, weight: torch.Tensor, aim: Aim, moments: Moments | None) -> QTensor:
        raise NotImplementedError

    def round_all(self, weights: Sequence[torch.Tensor], aims: Sequence[Aim], moments: Moments | None) -> list[QTensor]:
        """Of layers that share an input."""
        return [self.round(weight, aim, moments) for weight, aim in zip(weights, aims, strict=True)]

    def fitted(
        self, name: str, weights: Sequence[torch.Tensor], aims: Sequence[Aim], moments: Moments | None
    ) -> list[QTensor]:
        if moments and not (moments.are_finite() and all(each.isfinite().all() for each in weights)):
            raise ValueError(f"{name} has NaN or infinite weights or inputs; {self.name} needs finite ones")
        try:
            return self.round_all(weights, aims, moments)
        except OverflowError:
            raise ValueError(
                f"{name} has weights so large that {self.name}'s sums overflow; round it to nearest"
            ) from None


@dataclass(frozen=True)
class Rtn(Rounder):
    """Rounds to nearest."""

    uses_calibration = False

    def round(self, weight: torch.Tensor, aim: Aim, moments: Moments | None) -> QTensor:
        return aim.nearest(weight)


def checked_weight(source: str, given: object, weight: torch.Tensor, format: str) -> QTensor:
    """A QTensor of the user's, made to stand in this weight's place."""
    if not isinstance(given, QTensor):
        raise TypeError(f"{source} gives a {type(given).__name__}; it must give a wb.QTensor")
    if (given.shape, given._form.name) != (weight.shape, format):
        raise ValueError(
            f"{source} gives {given.format} of shape {tuple(given.shape)}; "
            f"it must give {parse(format).label} of shape {tuple(weight.shape)}"
        )
    return given.to(weight.device)._standing_for(weight.dtype)


@dataclass(frozen=True)
class Function(Rounder):
    """The user's own."""

    function: Callable[[torch.Tensor, str, Statistics | None], QTensor]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def round(self, weight: torch.Tensor, aim: Aim, moments: Moments | None) -> QTensor:
        # A copy, since the original must come back whatever the function does to it.
        found = self.function(weight.clone(), aim.format, moments.statistics() if moments else None)
        return checked_weight(f"the method {self.name}", found, weight, aim.format)
