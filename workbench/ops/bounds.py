"""How far an output may lie from its float64 value, by element and by norm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..formats import Format, reference

OUTLIER = 8  # one element's error, over its typical one
PEER_ROOM = 4  # for the extra roundings of a peer's unfused steps


@dataclass(frozen=True)
class Bounds:
    value: torch.Tensor  # in float64
    element_bound: torch.Tensor
    norm_bound: float

    @classmethod
    def around(cls, value: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> "Bounds":
        """Allows one rounding to `dtype`, and the `slack` that each element's sum typically loses."""
        number = torch.finfo(dtype)
        step = number.eps / 2 if dtype == torch.float64 else max(number.eps / 2, 2**-21)
        rounding = value.abs().to(slack.dtype).mul_(step).add_(number.tiny * number.eps)
        norm_bound = float(torch.linalg.vector_norm(rounding + slack, dtype=torch.float64))
        return cls(value, rounding.add_(slack, alpha=OUTLIER), norm_bound)

    def judge(self, args: Any, *, peer: bool = False) -> tuple[float, str]:
        return self.judge_tensor(args.out, peer)

    def values_in(self, args: Any, name: str) -> torch.Tensor:
        values: torch.Tensor = getattr(args, name)
        return values

    def judge_tensor(self, out: torch.Tensor, peer: bool) -> tuple[float, str]:
        """A peer is judged by norm alone."""
        difference = (out.double() - self.value).abs_()
        distance = float(torch.linalg.vector_norm(difference))
        error = distance / (float(torch.linalg.vector_norm(self.value)) or 1.0)
        outside = ~(difference <= self.element_bound)  # true for NaN too
        if not peer and (count := int(outside.sum())):
            first = tuple(int(i) for i in torch.unravel_index(outside.flatten().byte().argmax(), out.shape))
            given, right = float(out[first]), float(self.value[first])
            return error, f"{count} of {out.numel()} outputs are wrong; {list(first)} is {given:.6g}, not {right:.6g}"
        if not distance <= self.norm_bound * (PEER_ROOM if peer else 1):
            return error, f"the relative error is {error:.2g}, more than rounding explains"
        return error, ""


def half_steps(values: torch.Tensor, form: Format) -> torch.Tensor:
    """The most that quantizing to 8 bits can move each."""
    steps = reference.spread(reference.quantize(values.float(), form).scales, form, tuple(values.shape))
    if form.is_integer:
        return steps / 2
    number = torch.finfo(form.dtype)
    return torch.maximum(values.abs(), steps * number.tiny) * number.eps / 2


@dataclass(frozen=True)
class CodeBounds(Bounds):
    """Of an output that is computed, and then quantized to 8 bits. A last bit can move a code, or its block's scale."""

    form: Format
    scales: str  # their field

    @classmethod
    def of(cls, before: Bounds, form: Format, scales: str) -> "CodeBounds":
        rounding = half_steps(before.value, form) * (1 + 2**-6)
        norm_bound = before.norm_bound + float(torch.linalg.vector_norm(rounding.expand_as(before.value)))
        return cls(before.value, before.element_bound + rounding, norm_bound, form, scales)

    def values_in(self, args: Any, name: str) -> torch.Tensor:
        parts = reference.Quantized(getattr(args, name), getattr(args, self.scales))
        return reference.dequantize(parts, self.form, torch.float64)


@dataclass(frozen=True)
class SeveralBounds:
    by_name: Mapping[str, Bounds]
    internal: tuple[str, ...] = ()  # only our own kernels read these, so a peer need not give them

    def judge(self, args: Any, *, peer: bool = False) -> tuple[float, str]:
        """The largest error, and the first fault."""
        judged = {name: each for name, each in self.by_name.items() if not (peer and name in self.internal)}
        found = {name: each.judge_tensor(each.values_in(args, name), peer) for name, each in judged.items()}
        faults = [f"in {name}, {fault}" for name, (_, fault) in found.items() if fault]
        return max(error for error, _ in found.values()), next(iter(faults), "")
