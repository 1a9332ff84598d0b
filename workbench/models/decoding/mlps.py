"""The second half of a block, which adds to the stream: a gated MLP, or a router and its experts."""

from functools import partial
from typing import Any

import torch

from ...core import Problem
from ...core.machine import machine_of
from ...functional import rms_norm
from ...functional.decoding import experts_onto, run_op
from ...ops.route import RouteArgs
from ..fusion import activation_of
from ..quantized_experts import operands_of
from .blocks import Gated, Norm, Routed
from .program import Part, Run
from .projections import Projection


class GatedMlp:
    def __init__(self, mlp: Gated, norm: Norm) -> None:
        self._norm, self.width = norm, mlp.down.in_features
        self._gate_up = Projection.gated(mlp.gate, mlp.up, activation_of(mlp.activation))
        self._down = Projection.of(mlp.down)

    def __call__(self, run: Run, stream: torch.Tensor, inner: torch.Tensor) -> None:
        self._gate_up(run, "gate_up", stream, inner, self._norm)
        self._down(run, "down", inner, stream, add=True)


class RoutedMlp:
    width = 0  # wb.moe has scratch of its own

    def __init__(self, mlp: Routed, norm: Norm) -> None:
        self._mlp, self._norm, self._operands = mlp, norm, operands_of(mlp.experts)
        bias = getattr(mlp.router, "bias", None)
        self._router = Projection((), mlp.router.weight.detach(), None if bias is None else bias.detach())

    def __call__(self, run: Run, stream: torch.Tensor, inner: torch.Tensor) -> None:
        mlp, tokens, experts = self._mlp, len(stream), len(self._router.weight)
        x = run(Part("norm"), partial(rms_norm, stream, self._norm.weight, eps=self._norm.eps))
        logits, weights = (stream.new_empty(tokens, width, dtype=torch.float32) for width in (experts, mlp.chosen))
        ids = torch.empty_like(weights, dtype=torch.int64)
        self._router(run, "router", x, logits)
        options: dict[str, Any] = {"chosen": mlp.chosen, "normalized": mlp.normalized}
        problem = Problem(tokens, experts, x="fp32", op="route", device=x.device.type, options=options)
        run(Part("router"), partial(run_op, problem, RouteArgs(logits, weights, ids, machine_of(str(x.device)))))
        part = Part("experts", (mlp.experts,))
        if call := experts_onto(stream, x, ids, weights, **self._operands):
            run(part, call)
        else:
            run(part, lambda: stream.add_(mlp.experts(x, ids, weights)), is_native=False)


def mlp_of(mlp: Gated | Routed, norm: Norm) -> GatedMlp | RoutedMlp:
    return GatedMlp(mlp, norm) if isinstance(mlp, Gated) else RoutedMlp(mlp, norm)
