"""What a model returns, and how far a quantized model's lies from the original's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..backends.torch_private import tree_leaves

KL, SQUARED_ERROR = "KL", "relative squared error"


class Output(NamedTuple):
    values: torch.Tensor  # [rows, width], in fp32
    are_logits: bool

    @property
    def loss_name(self) -> str:
        return KL if self.are_logits else SQUARED_ERROR

    def to(self, device: torch.device | str) -> "Output":
        return self._replace(values=self.values.to(device))

    def _energy(self) -> float:
        return float(self.values.detach().double().square().sum(1).mean()) or 1.0

    def loss(self, rough: "Output") -> float:
        """Summed over the rows. For logits, it is KL(these ‖ rough)."""
        if not self.are_logits:
            return float((rough.values - self.values).double().square().sum()) / self._energy()
        exact, other = self.values.log_softmax(1), rough.values.log_softmax(1)
        return float(torch.where(exact > -torch.inf, exact.exp() * (exact - other), 0).sum(1).double().sum())

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        """Random, with the loss's Hessian as its covariance.

        The gradient of a drawn label has that too, but a sure model seldom draws the labels that count.
        """
        signs = torch.empty_like(self.values, device=generator.device).bernoulli_(generator=generator)
        signs = signs.to(self.values.device).mul_(2).sub_(1)
        if not self.are_logits:
            return signs * (2 / self._energy()) ** 0.5
        chances = self.values.detach().softmax(1)
        signs *= chances.sqrt()
        return signs.addcmul_(chances, signs.sum(1, keepdim=True), value=-1)


def output_of(returned: Any) -> Output:
    """Its logits, or else its first floating-point tensor. One with no name is taken for logits, unless it is a map."""
    is_named = isinstance(returned, Mapping)
    logits = returned.get("logits") if is_named else getattr(returned, "logits", None)
    parts = [each for name, each in returned.items() if name != "loss"] if is_named else returned
    floats = (each for each in tree_leaves([logits, parts]) if isinstance(each, torch.Tensor) and each.dim())
    if (found := next((each for each in floats if each.is_floating_point()), None)) is None:
        raise TypeError(f"model returns a {type(returned).__name__}; it must hold a floating-point tensor")
    are_logits = (found is logits or not is_named) and found.dim() <= 3 and found.shape[-1] > 1
    return Output(found.reshape(-1, found.shape[-1]).float(), are_logits)
