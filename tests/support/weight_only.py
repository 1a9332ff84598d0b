"""Calls with quantized weights on the CPU, with guard bands, judged against float64 on the given codes."""

import math
import random
from dataclasses import dataclass, field

import torch

import workbench as wb
from workbench.core.machine import machine_of
from workbench.core.problem import ACTIVATIONS
from workbench.formats import DTYPES, parse
from workbench.formats.reference import spread
from workbench.kernels.cpu.isa import supported
from workbench.ops.linear import activate

from .cases import LAYOUTS, SENTINEL, laid_out

VECTOR_BITS = list(supported(machine_of("cpu")))


def drawn(shape, name, scale_dtype=torch.float32, act_order=False, layout="plain", dyadic=False):
    """A QTensor of uniform codes and zero points, and its values, worked out without it.

    `dyadic` scales are powers of two, so that the values are exact in 16 bits.
    """
    form = parse(name)
    low = 0 if form.dtype == torch.uint8 else -(2 ** (form.bits - 1))
    codes = torch.randint(low, low + 2**form.bits, shape).to(form.dtype)
    blocks = form.scale_shape(shape)
    sizes = 2.0 ** torch.randint(-2, 3, blocks) if dyadic else torch.rand(blocks) + 0.5
    scales = (sizes / 2**form.bits).to(form.rule.dtype or scale_dtype)
    second = torch.rand(*shape[:-1], 1) + 0.5 if form.rule.has_tensor_scale else None
    zeros = torch.randint(2**form.bits, blocks).byte() if form.asym else None
    places = torch.randperm(shape[-1]) if act_order else torch.arange(shape[-1])
    scale, zero = (
        spread(each.double(), form, shape).expand(shape)[..., places]
        for each in (scales, torch.zeros(blocks) if zeros is None else zeros)
    )
    index = places // form.block_cols if act_order else None
    held = laid_out(codes, layout, 1)[0], laid_out(scales, layout)[0]
    values = (form.element.decode(codes).double() - zero) * scale * (1 if second is None else second)
    return wb.QTensor.from_codes(*held, name, zeros, tensor_scale=second, group_index=index), values


@dataclass(frozen=True)
class WeightOnlyCase:
    m: int
    n: int
    k: int
    x: str
    weight: str
    config: dict = field(default_factory=dict)
    seed: int = 0
    kernel: str = "cpu_generated"

    def __str__(self):
        knobs = (f"{knob}={value}" for knob, value in self.config.items())
        return "-".join([f"{self.m}x{self.n}x{self.k}", self.x, self.weight, *knobs])

    def check(self):
        """The seed chooses the layouts, the epilogue, the scales' dtype and act-order."""
        chance, quantized = random.Random(self.seed), parse(self.x).quantized
        torch.manual_seed(self.seed)
        layouts = [chance.choice(("plain", "plain", *LAYOUTS)) for _ in range(4)]
        act_order = chance.random() < 0.4 and parse(self.weight).block_cols > 0 and not parse(self.x).block_cols
        act_order = act_order and parse(self.weight).is_integer
        scale_dtype = chance.choice([torch.float32, torch.float16, torch.bfloat16])
        weight, values = drawn((self.n, self.k), self.weight, scale_dtype, act_order, layouts[0])
        if quantized:
            x, x_values = drawn((self.m, self.k), self.x, layout=layouts[1])
        else:
            x = laid_out(torch.randn(self.m, self.k).to(DTYPES[self.x]), layouts[1])[0]
            x_values = x.double()
        bias = torch.randn(self.n) if chance.random() < 0.5 else None
        residual = laid_out(torch.randn(self.m, self.n).half(), layouts[2])[0] if chance.random() < 0.3 else None
        activation = chance.choice([None, *ACTIVATIONS])
        out, buffer = laid_out(torch.full((self.m, self.n), math.nan), layouts[3], SENTINEL)

        options = {"residual": residual, "activation": activation, "kernel": self.kernel, "config": self.config}
        wb.linear(x, weight, bias, out=out, **options)
        assert wb.last_choice().ours
        right = x_values @ values.T + sum(addend.double() for addend in (bias, residual) if addend is not None)
        typical = x_values.norm(dim=1)[:, None] * values.norm(dim=1) / self.k**0.5 + right.abs()
        assert ((out - activate(right, activation)).abs() <= 1e-5 * typical).all()
        out.fill_(SENTINEL)
        assert (buffer == SENTINEL).all(), "it wrote outside its output"


def ragged(x, weight, config):
    """They differ only in what is not compiled in, so one binary serves them all, or two for a short K."""
    shapes = [(1, 1, 1), (1, 91, 1003), (7, 2, 1089), (3, 136, 1280), (29, 67, 2101), (18, 130, 4224)]
    for seed, (m, n, k) in enumerate(shapes):
        blocks = {
            "block_m": (5, 256)[seed % 2],
            "block_n": (1, 50, 128)[seed % 3],
            "block_k": (128, 1024, 384)[seed % 3],
        }
        yield WeightOnlyCase(m, n, k, x, weight, config | blocks, seed + len(x + weight) + 100 * parse(weight).bits)


def streamed(m, x, weight, cols):
    for seed, (n, k) in enumerate([(1, 1), (91, 1003), (2, 1089), (136, 1280), (67, 2101), (300, 224)]):
        config = {"cols": cols, "task_cols": (4, 32, 256)[seed % 3]}
        yield WeightOnlyCase(m, n, k, x, weight, config, seed + 10 * cols + len(weight), "cpu_streaming")
