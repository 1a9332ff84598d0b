"""What an op provides. A module with these functions is an op."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..core import Machine, Problem


@dataclass(frozen=True)
class Expected:
    """The float64 result, and how far from it a right kernel can land. No kernel sets its own tolerance."""

    value: torch.Tensor
    element_bound: torch.Tensor
    norm_bound: float

    def judge(self, out: torch.Tensor, *, peer: bool = False) -> tuple[float, str]:
        """The relative error by norm, and what is wrong, if anything.

        A peer is judged by norm alone, with room for the extra roundings of its unfused steps.
        """
        difference = (out.double() - self.value).abs_()
        distance = float(torch.linalg.vector_norm(difference))
        error = distance / (float(torch.linalg.vector_norm(self.value)) or 1.0)
        outside = ~(difference <= self.element_bound)  # true for NaN too
        if not peer and (count := int(outside.sum())):
            first = tuple(int(i) for i in torch.unravel_index(outside.flatten().byte().argmax(), out.shape))
            given, right = float(out[first]), float(self.value[first])
            return error, f"{count} of {out.numel()} outputs are wrong; {list(first)} is {given:.6g}, not {right:.6g}"
        if not distance <= self.norm_bound * (4 if peer else 1):
            return error, f"the relative error is {error:.2g}, more than rounding explains"
        return error, ""


class Op(Protocol):
    def inputs(self, problem: Problem, machine: Machine, device: str, seed: int = 0) -> Any:
        """A named tuple with `out`, `machine` and the operands, filled with seeded random data."""

    def expected(self, problem: Problem, args: Any) -> Expected: ...

    def flops(self, problem: Problem) -> int: ...

    def traffic(self, problem: Problem) -> int:
        """The fewest bytes that must cross the memory bus."""

    def awkward_shapes(self) -> list[dict[str, int]]:
        """Sizes that every kernel is tested on."""
