"""Rounds a layer's experts, one at a time, to need little memory."""

from collections.abc import Sequence

import torch
from torch import nn

from ...functional import QTensor
from ...functional.experts import CLAMPED
from ...ops.moe import gated
from ..quantized_experts import STACKS, biases_of, gate_of, weights_of
from ..stacks import stack_of
from .aims import Aim
from .method import Rounder
from .moments import Moments

Stacks = tuple[QTensor, QTensor]
ROWS_PER_FEATURE = 2  # that GPTQ wants of an expert; with fewer, it would fit their noise


def uncalibrated_experts(name: str, module: nn.Module, format: str, rounder: Rounder) -> Stacks:
    def rounded(stack: str) -> QTensor:
        weights = (weights_of(module, stack, slice(e, e + 1))[0] for e in range(len(module.get_parameter(stack))))
        return stack_of(
            [
                rounder.fitted(name, [each], [Aim(format)], Moments(each) if rounder.needs_calibration else None)
                for each in weights
            ]
        )

    return rounded(STACKS[0]), rounded(STACKS[1])


def fitted_experts(
    name: str, module: nn.Module, format: str, rounder: Rounder, calls: Sequence[Sequence[torch.Tensor]]
) -> Stacks:
    """From each call's x and ids. An expert that met few tokens is also fitted to others, drawn at random."""
    x, ids = (torch.cat([call[place] for call in calls]) for place in (0, 1))
    shuffled = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu").to(x.device)
    shuffled = shuffled[(ids[shuffled] >= 0).any(1)]
    (bias, _), gate, found = biases_of(module), gate_of(module), []
    for expert in range(len(module.get_parameter(STACKS[0]))):
        gate_up, down = (weights_of(module, each, slice(expert, expert + 1))[0] for each in STACKS)
        is_own = (ids[shuffled] == expert).any(1)
        wanted = max(0, ROWS_PER_FEATURE * max(down.shape) - int(is_own.sum()))
        rows = x[torch.cat([shuffled[is_own], shuffled[~is_own][:wanted]])].float()
        (moments := Moments(gate_up)).add(rows)
        (first,) = rounder.fitted(f"{name}.{expert}", [gate_up], [Aim(format)], moments)
        both = (rows @ each.float().T + (0 if bias is None else bias[expert]) for each in (first.dequantize(), gate_up))
        rough, exact = (gated(each, gate, gate == CLAMPED) for each in both)
        (moments := Moments(down)).add(rough, exact)
        found.append((first, *rounder.fitted(f"{name}.{expert}", [down], [Aim(format)], moments)))
    return stack_of([each[:1] for each in found]), stack_of([each[1:] for each in found])
