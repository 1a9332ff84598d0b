"""A Problem: one matrix product, described by everything that can change which kernel is best."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from ..formats import STORAGE_NAMES, format_name, parse

PRODUCTS = ("linear", "gated_linear")
OPS = (*PRODUCTS, "quantize", "dequantize")
LAYOUTS = ("nt", "nn", "tn", "tt")
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
ACCUMULATIONS = ("accurate", "fast")


def check_one_of(argument: str, given: object, valid: Sequence[object]) -> None:
    if given not in valid:
        raise ValueError(f"{argument} is {given!r}; it must be one of {', '.join(map(repr, valid))}")


def check_size(argument: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{argument} is {given!r}; it must be a whole number")
    if given < 1:
        raise ValueError(f"{argument} is {given}; it must be 1 or more")
    return operator.index(given)


def _device(given: Any) -> str:
    if given == "" or given is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(given).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdigit()):
        raise ValueError(f"device is {given!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    return str(given)


@dataclass(frozen=True, repr=False)
class Problem:
    """`batch` products of x [m, k] and weight [n, k].

    `weight` and `out` default to x's format, and `device` to the GPU if there is one. `layout` says how
    the operands of `a @ b` are stored: "n" is row-major and "t" transposed, so a linear layer is "nt".
    The ops "quantize" and "dequantize" turn x [m, k] from its format into `out`'s, and have no n.
    """

    m: int
    n: int = 0
    k: int = 0
    x: str = "bf16"
    weight: str = ""
    _: KW_ONLY
    op: str = "linear"
    batch: int = 1
    device: str = ""
    out: str = ""
    layout: str = "nt"
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    accumulate: str = "accurate"

    def __post_init__(self) -> None:
        x = format_name(self.x, "x")
        weight = format_name(self.weight or x, "weight")
        check_one_of("op", self.op, OPS)
        check_one_of("layout", self.layout, LAYOUTS)
        check_one_of("activation", self.activation, ACTIVATIONS)
        check_one_of("accumulate", self.accumulate, ACCUMULATIONS)
        for flag in ("bias", "residual"):
            if not isinstance(getattr(self, flag), bool):
                raise TypeError(f"{flag} is a {type(getattr(self, flag)).__name__}; it must be True or False")
        sized = ("m", "n", "k", "batch") if self.op in PRODUCTS else ("m", "k", "batch")
        sizes = {name: check_size(name, getattr(self, name)) for name in sized}
        form = parse(x)
        out = format_name(self.out or ("bf16" if form.quantized else STORAGE_NAMES[form.dtype]), "out")
        self.__dict__.update(sizes, x=x, weight=weight, out=out.replace("tf32", "fp32"), device=_device(self.device))
        self._check_formats()
        if not form.element.startswith("e"):
            self.__dict__["accumulate"] = "accurate"  # only FP8 has a choice

    def _check_formats(self) -> None:
        x, weight, out = parse(self.x), parse(self.weight), parse(self.out)
        if self.op not in PRODUCTS:
            if (x.quantized, out.quantized) != (self.op == "dequantize", self.op == "quantize") or self.n:
                raise ValueError(
                    f"x is {self.x!r}, out is {self.out!r} and n is {self.n}; to {self.op}, give no n, and a quantized "
                    f"format as {'out' if self.op == 'quantize' else 'x'} alone"
                )
        elif not x.quantized and not weight.quantized and x != weight:
            raise ValueError(f"weight is {self.weight!r} and x is {self.x!r}; unquantized, they must be the same")
        elif out.quantized and not (self.gated and self.out in ("e4m3/tensor", "e5m2/tensor")):
            raise ValueError(f"out is {self.out!r}; it must be fp16, bf16 or fp32, or for gated_linear e4m3 or e5m2")
        if self.residual and self.op != "linear":
            raise ValueError(f"residual is True, but {self.op} has none")

    @property
    def gated(self) -> bool:
        return self.op == "gated_linear"

    @property
    def weight_only(self) -> bool:
        return self.op in PRODUCTS and parse(self.weight).quantized and not parse(self.x).quantized

    @property
    def scaled_along_k(self) -> bool:
        """Whether a scale changes within a sum, so that it cannot wait for the epilogue."""
        return bool(parse(self.x).block_cols or parse(self.weight).block_cols)

    @property
    def promoted(self) -> bool:
        """Whether the tensor cores' sums move into fp32 every 128 terms."""
        return self.scaled_along_k or (parse(self.x).element in ("e4m3", "e5m2") and self.accumulate == "accurate")

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @cached_property
    def key(self) -> str:
        """Names the problem on any device. Defaults are left out, so a new field changes no stored key."""
        usual = Problem(1, 1, 1, self.x, device=self.device)
        named = {"m", "n", "k", "x"}
        return ", ".join(
            f"{name}={value!r}"
            for name, value in asdict(self).items()
            if name in named or value != getattr(usual, name)
        )

    @property
    def label(self) -> str:
        """A short name for tables and plots."""
        extras = [
            f"by {self.weight}" * (self.weight != self.x),
            f"to {self.out}" * (self.out != Problem(1, 1, 1, self.x, device="cpu").out),
            "gated" * self.gated,
            "fast" * (self.accumulate == "fast"),
            self.layout * (self.layout != "nt"),
            "bias" * self.bias,
            "residual" * self.residual,
            self.activation,
        ]
        batch = f"{self.batch} of " * (self.batch > 1)
        return " ".join([batch + "×".join(str(size) for size in self.mnk if size), self.x, *filter(None, extras)])

    def __repr__(self) -> str:
        return f"Problem({self.key}, device={self.device!r})"


@dataclass(frozen=True, repr=False)
class Task(Problem):
    """A call of the user's function, of whose mathematics nothing is known."""

    _: KW_ONLY
    m: int = 0
    op: str = "function"
    call: str = ""  # its name and arguments

    def __post_init__(self) -> None:
        pass

    @cached_property
    def key(self) -> str:
        return f"call={self.call!r}"

    @property
    def label(self) -> str:
        return self.call

    @property
    def weight_only(self) -> bool:
        return False
