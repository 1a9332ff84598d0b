"""The check of a user's function, of which only a reference is known.

The truth is the reference on float64 inputs. What the reference itself loses in the inputs' own dtypes says how much
rounding this operation causes, and so how far a kernel may land.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

LENIENCY = 4  # times the reference's own error, or the output's rounding
OUTLIER = 8  # one element, over the typical one


def _rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / math.sqrt(max(1, values.numel()))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _distance(given: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """0 where both are the same infinity or NaN, and infinite where only one is such."""
    same = (given == truth) | (given.isnan() & truth.isnan())
    return (given - truth).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


@dataclass(frozen=True)
class Truth:
    exact: Sequence[torch.Tensor]  # from float64 inputs, if the reference takes those
    plain: Sequence[torch.Tensor]
    tolerance: float | None  # relative, in place of the one that is worked out
    leniency: float = LENIENCY

    def judge(self, outputs: Sequence[torch.Tensor]) -> tuple[float, str]:
        """The largest relative error by norm, and what is wrong, if anything."""
        shapes, wanted = ([tuple(each.shape) for each in tensors] for tensors in (outputs, self.plain))
        if shapes != wanted:
            return math.inf, f"its outputs have the shapes {shapes}, and the reference's {wanted}"
        found = [self._judge_one(*each) for each in zip(outputs, self.exact, self.plain, strict=True)]
        faults = [
            (f"in output {place}, " if len(found) > 1 else "") + fault
            for place, (_, fault) in enumerate(found)
            if fault
        ]
        return max(error for error, _ in found), next(iter(faults), "")

    def _judge_one(self, output: torch.Tensor, exact: torch.Tensor, plain: torch.Tensor) -> tuple[float, str]:
        given, truth = _wide(output.to(exact.device)), _wide(exact)
        sizes, distance = truth.abs().nan_to_num_(0, 0), _distance(given, truth)
        scale = _rms(sizes) or 1.0
        error = _rms(distance) / scale
        if output.is_floating_point() or output.is_complex():
            rounding = max(torch.finfo(output.dtype).eps / 2, 2**-22)
            own_error = _rms(_distance(_wide(plain), truth).nan_to_num_(0, 0)) / scale
            allowed = self.tolerance or self.leniency * max(rounding, own_error)
            outside = distance > allowed * (sizes + OUTLIER / LENIENCY * scale)
        elif self.tolerance:
            allowed, outside = self.tolerance, distance > self.tolerance * (sizes + scale)
        else:  # whole numbers are right or wrong, though float64 may round a tie the other way
            allowed, outside = math.inf, (output != exact) & (output != plain)
        if count := int(outside.sum()):
            first = tuple(int(i) for i in torch.unravel_index(outside.flatten().byte().argmax(), outside.shape))
            values = f"{list(first)} is {float(given[first]):.6g}, not {float(truth[first]):.6g}"
            return error, f"{count} of {outside.numel()} values are wrong; {values}"
        return error, (
            f"the relative error is {error:.2g}, and {allowed:.2g} is allowed" if not error <= allowed else ""
        )
