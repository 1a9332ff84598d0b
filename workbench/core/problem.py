"""A Problem: one matrix product, described by everything that can change which kernel is best."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from ..formats import DTYPES, STORAGE_NAMES, format_name

OPS = ("linear",)
LAYOUTS = ("nt", "nn", "tn", "tt")
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
ACCUMULATIONS = ("accurate", "fast")


def check_one_of(argument: str, given: object, valid: Sequence[object]) -> None:
    if given not in valid:
        raise ValueError(f"{argument} is {given!r}; it must be one of {', '.join(map(repr, valid))}")


def _size(argument: str, given: Any) -> int:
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
    """

    m: int
    n: int
    k: int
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
        if weight != x:
            raise ValueError(f"weight is {weight!r} and x is {x!r}; they must have the same format")
        check_one_of("op", self.op, OPS)
        check_one_of("layout", self.layout, LAYOUTS)
        check_one_of("activation", self.activation, ACTIVATIONS)
        check_one_of("accumulate", self.accumulate, ACCUMULATIONS)
        for flag in ("bias", "residual"):
            if not isinstance(getattr(self, flag), bool):
                raise TypeError(f"{flag} is a {type(getattr(self, flag)).__name__}; it must be True or False")
        sizes = {name: _size(name, getattr(self, name)) for name in ("m", "n", "k", "batch")}
        out = STORAGE_NAMES[DTYPES[format_name(self.out or x, "out")]]
        self.__dict__.update(sizes, x=x, weight=weight, out=out, device=_device(self.device))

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
            f"to {self.out}" * (DTYPES[self.out] != DTYPES[self.x]),
            self.layout * (self.layout != "nt"),
            "bias" * self.bias,
            "residual" * self.residual,
            self.activation,
        ]
        batch = f"{self.batch} of " * (self.batch > 1)
        return " ".join([f"{batch}{self.m}×{self.n}×{self.k}", self.x, *filter(None, extras)])

    def __repr__(self) -> str:
        return f"Problem({self.key}, device={self.device!r})"
