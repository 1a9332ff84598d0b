"""Awkward calls, with guard bands, judged against float64."""

import math
from dataclasses import dataclass, field

import torch

import workbench as wb
from workbench.formats import DTYPES
from workbench.ops import linear

LAYOUTS = ("plain", "transposed", "padded", "padded_transposed", "shifted", "stepped")
BAND = 64
SENTINEL = 12352.0  # exact in every format


def laid_out(values, layout, fill=math.nan):
    """The same values in another layout, inside a buffer that holds `fill` everywhere else."""
    if layout == "broadcast":
        view, buffer = laid_out(values[..., :1, :], "plain", fill)
        return view.expand(values.shape), buffer
    if layout.endswith("transposed"):
        view, buffer = laid_out(values.mT, layout.removesuffix("transposed").strip("_") or "plain", fill)
        return view.mT, buffer
    *outer, length = values.shape
    pitch = {"padded": length + -length % 8 + 8, "stepped": 2 * length + 1}.get(layout, length)
    start, count = BAND + (layout == "shifted"), math.prod(outer) * pitch
    buffer = values.new_full((start + count + BAND,), fill)
    view = buffer[start : start + count].view(*outer, pitch)[..., :: 1 + (layout == "stepped")][..., :length]
    return view.copy_(values), buffer


def assert_right(out, x, weight, bias=None, residual=None, *, alpha=1.0, beta=1.0, activation=None, element=None):
    """`weight` is [..., N, K]. The tolerance is the op's own."""
    args = linear.LinearArgs(x, weight, out, bias, residual, alpha, beta, activation, None)
    _, fault = linear.expected(wb.Problem(1, 1, x.shape[-1], element or x.dtype), args).judge(args)
    assert not fault


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    batch: int = 1
    element: str = "bf16"
    out: str = ""
    layouts: tuple = ("plain",) * 4  # of x, the weight, the output and the residual
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    config: dict = field(default_factory=dict)

    def __str__(self):
        parts = [f"{self.batch}x{self.m}x{self.n}x{self.k}", self.element, self.out, *self.layouts, self.activation]
        parts += ["bias" * self.bias, "residual" * self.residual, *(f"{k}={v}" for k, v in self.config.items())]
        return "-".join(filter(None, parts))

    def check(self, kernel, device):
        """With a batch it is a `matmul` with alpha and beta; without, a `linear`."""
        problem = wb.Problem(
            self.m, self.n, self.k, self.element, batch=self.batch, out=self.out, bias=True, residual=True
        )
        args = linear.inputs(problem, None, device, seed=self.m + self.n)
        x, weight = laid_out(args.x, self.layouts[0])[0], laid_out(args.weight, self.layouts[1])[0]
        out, buffer = laid_out(torch.full_like(args.out, math.nan), self.layouts[2], SENTINEL)
        residual = laid_out(args.residual, self.layouts[3])[0] if self.residual else None
        options = {"out": out, "kernel": kernel, "config": self.config or None, "tf32": self.element == "tf32"}
        if self.batch > 1:
            terms = {"alpha": -0.75, "beta": 0.5 * self.residual}
            returned = wb.matmul(x, weight.mT, c=residual, **terms, **options)
        else:
            bias = laid_out(args.bias[None], self.layouts[3].replace("broadcast", "plain"))[0][0] if self.bias else None
            terms = {"bias": bias, "activation": self.activation}
            returned = wb.linear(x, weight, residual=residual, **terms, **options)
        assert returned is out
        assert out.dtype == DTYPES[problem.out]
        assert_right(out, x, weight, residual=residual, element=self.element, **terms)
        out.fill_(SENTINEL)
        assert (buffer == SENTINEL).all(), "it wrote outside its output"
