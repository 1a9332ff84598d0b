"""What an op provides. A module with these members is an op."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ..core import Machine, Problem, Signature


class Expected(Protocol):
    """The right result, and how far from it a kernel may land. No kernel sets its own tolerance."""

    def judge(self, args: Any, *, peer: bool = False) -> tuple[float, str]:
        """The relative error by norm, and what is wrong, if anything."""


class Op(Protocol):
    SIGNATURES: Mapping[str, Signature]  # by the name that a Problem gives as its `op`

    def inputs(self, problem: Problem, machine: Machine, device: str, seed: int = 0) -> Any:
        """A named tuple with `machine`, the outputs, and operands filled with seeded random data."""

    def outputs(self, problem: Problem) -> tuple[str, ...]:
        """The fields that a kernel writes."""

    def by_definition(self, problem: Problem, args: Any) -> None:
        """Fills the outputs in plain PyTorch. It runs where no kernel of ours applies."""

    def expected(self, problem: Problem, args: Any) -> Expected: ...

    def flops(self, problem: Problem) -> int: ...

    def traffic(self, problem: Problem) -> int:
        """The fewest bytes that must cross the memory bus."""

    def awkward_shapes(self) -> Sequence[Mapping[str, Any]]:
        """Sizes and options that every kernel is tested on."""
