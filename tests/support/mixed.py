"""Calls of the GPU's weight-only kernels, with guard bands, judged against float64 on the given codes."""

import math
import random
from dataclasses import dataclass, field

import torch

import workbench as wb
from workbench.formats import DTYPES, parse
from workbench.ops.linear import activate

from .cases import LAYOUTS, SENTINEL, laid_out
from .weight_only import drawn


def guarded(q, device, layout="plain"):
    """On the device, with NaN on both sides of its scales."""
    q = q.to(device)
    q._scales = laid_out(q.scales, "plain" if q.format == "nvfp4" else layout)[
        0
    ]  # the CUDA kernels read those in pairs
    if q._form.bits == 8:
        q._stored = laid_out(q._stored, layout, 1 if q._form.is_integer else math.nan)[0]
    return q


@dataclass(frozen=True)
class MixedCase:
    problem: wb.Problem
    config: dict = field(default_factory=dict)
    scales: str = ""  # their dtype, if not x's
    dyadic: bool = True  # the weights are then exact in x's dtype, and only the sums may round
    act_order: bool = False
    layouts: tuple = ("plain",) * 4  # of x, the weight, the output and the residual

    def __str__(self):
        parts = [self.problem.label.replace("×", "x").replace(" ", "-"), self.scales, "act_order" * self.act_order]
        return "-".join(filter(None, [*parts, *(f"{knob}={value}" for knob, value in self.config.items())]))

    def _weights(self, device):
        p, dtype = self.problem, DTYPES.get(self.scales or self.problem.x, torch.bfloat16)
        shape = (*(p.batch,) * (p.batch > 1), p.n, p.k)
        found = [drawn(shape, p.weight, dtype, self.act_order, dyadic=self.dyadic) for _ in range(1 + p.gated)]
        return [(guarded(q, device, self.layouts[1]), values.to(device)) for q, values in found]

    def check(self, kernel, device):
        p = self.problem
        torch.manual_seed(p.m + p.n + p.k)
        batch, weights = (p.batch,) * (p.batch > 1), self._weights(device)
        x = given = (torch.randn(*batch, p.m, p.k) / p.k**0.5).to(device, DTYPES.get(p.x, torch.float32))
        if p.w4a8:
            given = wb.quantize(x * torch.logspace(-1, 1, p.m, device=device)[:, None], p.x)
            x = given.dequantize(torch.float64)
            given._stored = laid_out(given._stored, self.layouts[0], 1 if parse(p.x).is_integer else math.nan)[0]
        else:
            given = laid_out(x, self.layouts[0])[0]
        biases = [torch.randn(p.n).to(device) if p.bias else None for _ in weights]
        out, buffer = laid_out(x.new_full((*batch, p.m, p.n), math.nan, dtype=DTYPES[p.out]), self.layouts[2], SENTINEL)
        residual = laid_out(torch.randn(out.shape).half().to(device), self.layouts[3])[0] if p.residual else None
        options = {"activation": p.activation, "out": out, "kernel": kernel, "config": self.config or None}
        if p.gated:
            wb.gated_linear(given, *(q for q, _ in weights), gate_bias=biases[0], up_bias=biases[1], **options)
        else:
            wb.linear(given, weights[0][0], biases[0], residual=residual, **options)
        assert wb.last_choice().ours
        assert "emulated" not in wb.last_choice().source

        # Rounding a weight moves it by half a unit at most; over a sum, those errors add up like the terms do.
        is_exact = self.dyadic and all(torch.equal(values, values.bfloat16().double()) for _, values in weights)
        share = 2e-5 if is_exact or p.x == "fp32" or p.w4a8 else 2 * torch.finfo(x.dtype).eps
        share = 2**-9 if parse(p.x).is_fp8 else share  # the tensor cores keep about 14 bits of such a sum
        sums, slacks = [], []
        for (_, values), bias in zip(weights, biases, strict=True):
            sums.append(x.double() @ values.mT + sum(each.double() for each in (bias, residual) if each is not None))
            slacks.append(share * (x.double() ** 2 @ values.mT**2).sqrt() + 2e-6 * sums[-1].abs())
        right, slack = activate(sums[0].clone(), p.activation), 1.13 * slacks[0]  # the steepest activation's slope
        if p.gated:
            right, slack = right * sums[1], slack * (sums[1].abs() + slacks[1]) + slacks[1] * right.abs()
        number = torch.finfo(out.dtype)
        allowed = slack + number.eps * (0.501 * right.abs() + number.tiny) + 2e-6 * right.abs()
        assert ((out - right).abs() <= allowed).all(), float(((out - right).abs() / allowed).max())
        out.fill_(SENTINEL)
        assert (buffer == SENTINEL).all(), "it wrote outside its output"


def at_random(chance: random.Random, shape, weight, x=None):
    """With any epilogue, layouts and scales."""
    gated, form = chance.random() < 0.25, parse(weight)
    problem = wb.Problem(
        **shape,
        x=x or chance.choice(["bf16", "fp16"]),
        weight=weight,
        op="gated_linear" if gated else "linear",
        out=chance.choice(["fp32", "fp32", "bf16", "fp16"]),
        bias=chance.random() < 0.5,
        residual=not gated and chance.random() < 0.4,
        activation=chance.choice([None, None, "relu", "gelu", "gelu_tanh", "silu"]),
    )
    return MixedCase(
        problem,
        scales=chance.choice(["", "", "fp32", "fp16", "bf16"]),
        dyadic=chance.random() < 0.6,
        act_order=not gated and form.is_integer and form.block_cols > 0 and chance.random() < 0.3,
        layouts=tuple(chance.choice(("plain", *LAYOUTS)) for _ in range(4)),
    )
