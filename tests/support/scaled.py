"""Quantized and gated calls, with guard bands, judged against float64 on the same codes."""

import math
from dataclasses import dataclass, field

import torch

import workbench as wb
from workbench.ops import linear

from .cases import SENTINEL, laid_out


def fenced(tensor, layout):
    """Codes get the byte 0x7F around them, which is FP8's NaN and int8's largest."""
    if tensor.element_size() > 1:
        return laid_out(tensor, layout)[0]
    return laid_out(tensor.view(torch.int8), layout, 0x7F)[0].view(tensor.dtype)


@dataclass(frozen=True)
class ScaledCase:
    problem: wb.Problem
    layouts: tuple = ("plain",) * 4  # of x, the weights, the output and the scales
    config: dict = field(default_factory=dict)

    def __str__(self):
        parts = [self.problem.label.replace("×", "x"), *self.layouts, *(f"{k}={v}" for k, v in self.config.items())]
        return "-".join(parts).replace(" ", "-")

    def _operand(self, values, scales, name, layout):
        if scales is None:
            return fenced(values, layout)
        scales = scales[:1] if name.endswith("tensor") else scales
        return wb.QTensor.from_codes(
            fenced(values, layout), fenced(scales, self.layouts[3]), name, dtype=torch.bfloat16
        )

    def check(self, kernel, device):
        problem = self.problem
        args = linear.inputs(problem, None, device, seed=problem.m + problem.k)
        x = self._operand(args.x, args.x_scales, problem.x, self.layouts[0])
        weight = self._operand(args.weight, args.weight_scales, problem.weight, self.layouts[1])
        options = {"activation": problem.activation, "accumulate": problem.accumulate, "kernel": kernel}
        options["config"] = self.config or None
        if args.out_scale is None:
            options["out"], buffer = laid_out(torch.full_like(args.out, math.nan), self.layouts[2], SENTINEL)
        else:
            options |= {"out_dtype": args.out.dtype, "out_scale": args.out_scale}
        if problem.gated:
            up = self._operand(args.up, args.up_scales, problem.weight, self.layouts[1])
            out = wb.gated_linear(x, weight, up, gate_bias=args.bias, up_bias=args.up_bias, **options)
        else:
            out = wb.linear(x, weight, args.bias, residual=args.residual, **options)
        assert not wb.last_choice().source.startswith("emulated")
        args = args._replace(out=out if args.out_scale is None else out.codes)
        assert not linear.expected(problem, args).judge(args)[1]
        if args.out_scale is None:
            out.fill_(SENTINEL)
            assert (buffer == SENTINEL).all(), "it wrote outside its output"
