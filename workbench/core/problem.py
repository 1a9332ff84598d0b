"""A Problem: one matrix product or other op, described by everything that can change which kernel is best."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..formats import format_name, parse, parse_narrow
from ..formats.names import is_w4a8
from .signature import SIGNATURES, Signature

PRODUCTS = ("linear", "gated_linear")
LAYOUTS = ("nt", "nn", "tn", "tt")
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
ACCUMULATIONS = ("accurate", "fast")
LARGEST_SIZE, MOST_ELEMENTS = 2**40, 2**56


def check_one_of(argument: str, given: object, valid: Sequence[object]) -> None:
    if given not in valid:
        raise ValueError(f"{argument} is {given!r}; it must be one of {', '.join(map(repr, valid))}")


def check_flag(argument: str, given: object) -> None:
    if not isinstance(given, bool):
        raise TypeError(f"{argument} is a {type(given).__name__}; it must be True or False")


def check_size(argument: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{argument} is {given!r}; it must be a whole number")
    if given < 1:
        raise ValueError(f"{argument} is {given}; it must be 1 or more")
    if given > LARGEST_SIZE:
        raise ValueError(f"{argument} is {given:,}, which is too large; it must be 2^40 at most")
    return operator.index(given)


def _device(given: Any) -> str:
    if given == "" or given is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(given).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdigit()):
        raise ValueError(f"device is {given!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    return str(given)


def _usual_out(x: str) -> str:
    return "bf16" if parse(x).quantized else x.replace("tf32", "fp32")


Pairs = tuple[tuple[str, Any], ...]


class Key(NamedTuple):
    """Names a problem on any device. Defaults are left out, so a new field changes no stored key."""

    op: str
    sizes: Pairs  # by the op's own names
    traits: Pairs  # x's format, and the other fields
    options: Pairs = ()

    def to_record(self) -> dict[str, Any]:
        """The arguments of `Problem`."""
        return {"op": self.op, "sizes": dict(self.sizes), **dict(self.traits), "options": dict(self.options)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Key":
        traits = tuple(pair for pair in record.items() if pair[0] not in cls._fields)
        return cls(record["op"], tuple(record["sizes"].items()), traits, tuple(record["options"].items()))


@dataclass(frozen=True, repr=False)
class Problem:
    """`batch` products of x [m, k] and weight [n, k].

    `weight` and `out` default to x's format, and `device` to the GPU if there is one. `layout` says how the operands of
    `a @ b` are stored: "n" is row-major and "t" transposed, so a linear layer is "nt". The ops "quantize" and
    "dequantize" turn x [m, k] from its format into `out`'s, and have no n. An op's own `options` are given as a dict,
    and so may its `sizes` be, by its own names for them. `bias`, `residual` and `activation` describe the epilogue, and
    `accumulate` is as for `wb.linear`.
    """

    m: int = 0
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
    options: Any = ()  # kept as sorted pairs, without the defaults
    sizes: InitVar[Mapping[str, int] | None] = None

    def __post_init__(self, sizes: Mapping[str, int] | None) -> None:
        x = format_name(self.x, "x")
        weight = format_name(self.weight or x, "weight")
        check_one_of("op", self.op, tuple(SIGNATURES))
        check_one_of("layout", self.layout, LAYOUTS)
        check_one_of("activation", self.activation, ACTIVATIONS)
        check_one_of("accumulate", self.accumulate, ACCUMULATIONS)
        check_flag("bias", self.bias)
        check_flag("residual", self.residual)
        checked = self._checked_sizes({} if sizes is None else sizes)
        out = format_name(self.out or _usual_out(x), "out")
        self.__dict__.update(checked, x=x, weight=weight, out=out.replace("tf32", "fp32"), device=_device(self.device))
        self.__dict__["options"] = self._checked_options()
        if not parse(x).is_fp8:
            self.__dict__["accumulate"] = "accurate"  # only FP8 has a choice
        self._check_against_signature()

    def _checked_sizes(self, named: object) -> dict[str, int]:
        places = self.signature.places
        if not isinstance(named, Mapping):
            raise TypeError(f"sizes is {named!r}; it must be a dict")
        for name in named:
            if name not in places:
                raise ValueError(f"sizes has {name!r}; those of {self.op} are: {', '.join(places)}")
            if getattr(self, places[name]) != DEFAULTS[places[name]]:
                raise ValueError(f"sizes has {name!r}, which is also given as {places[name]}")
        checked = {
            place: check_size(name, named[name]) if name in named else check_size(place, getattr(self, place))
            for name, place in places.items()
        }
        *_, second, largest = sorted([1, *(size for place, size in checked.items() if place != "batch")])
        if checked.get("batch", 1) * second * largest > MOST_ELEMENTS:
            raise ValueError(f"the sizes {checked} are too large together; a tensor may have 2^56 elements at most")
        return checked

    def _checked_options(self) -> Pairs:
        defaults, choices = self.signature.options, self.signature.choices
        is_pairs = isinstance(self.options, tuple | list) and all(
            isinstance(pair, tuple | list) and len(pair) == 2 for pair in self.options
        )
        if not (is_pairs or isinstance(self.options, Mapping)):
            raise TypeError(f"options is {self.options!r}; it must be a dict")
        given = dict(self.options)
        for name, value in given.items():
            if name not in defaults:
                raise ValueError(f"options has {name!r}; those of {self.op} are: {', '.join(defaults) or 'none'}")
            if name in choices:
                check_one_of(name, value, choices[name])
            elif isinstance(defaults[name], bool):
                check_flag(name, value)
            else:
                given[name] = check_size(name, value)
        return tuple(sorted((name, value) for name, value in given.items() if value != defaults[name]))

    def _usual(self) -> dict[str, Any]:
        return DEFAULTS | {"weight": self.x, "out": _usual_out(self.x)}

    def _check_against_signature(self) -> None:
        signature = self.signature
        read = {"x", "op", "device", "options", *signature.sizes, *signature.fields}
        for name, usual in self._usual().items():
            if name not in read and getattr(self, name) != usual:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but {self.op} has none")
        if signature.formats:
            check_one_of("x", self.x, signature.formats)
        else:
            for name in ("x", "weight", "out"):
                parse_narrow(getattr(self, name), name)
        if signature.check:
            signature.check(self)

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.op]

    def size(self, name: str) -> int:
        size: int = getattr(self, self.signature.places[name])
        return size

    def resized(self, name: str, size: int) -> "Problem":
        """Unchecked, and so much quicker than `replace`."""
        made = object.__new__(Problem)
        vars(made).update({each: getattr(self, each) for each in DEFAULTS}, **{self.signature.places[name]: size})
        return made

    def option(self, name: str) -> Any:
        return dict(self.options).get(name, self.signature.options[name])

    @property
    def gated(self) -> bool:
        return self.op == "gated_linear"

    @property
    def has_weight(self) -> bool:
        return self.op in SIGNATURES and "weight" in self.signature.fields

    @property
    def weight_only(self) -> bool:
        return self.has_weight and parse(self.weight).quantized and not parse(self.x).quantized

    @property
    def w4a8(self) -> bool:
        return self.has_weight and is_w4a8(parse(self.x), parse(self.weight))

    @property
    def scaled_along_k(self) -> bool:
        """Whether a scale changes within a sum, so that it cannot wait for the epilogue."""
        return bool(parse(self.x).block_cols or parse(self.weight).block_cols)

    @property
    def promoted(self) -> bool:
        """Whether the tensor cores' sums move into fp32 every 128 terms."""
        return self.scaled_along_k or (parse(self.x).is_fp8 and self.accumulate == "accurate")

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @cached_property
    def key(self) -> Key:
        signature, usual = self.signature, self._usual()
        sizes = tuple((name, getattr(self, place)) for place, name in signature.sizes.items())
        traits = [(name, value) for name in sorted(signature.fields) if (value := getattr(self, name)) != usual[name]]
        return Key(self.op, sizes, (("x", self.x), *traits), self.options)

    @property
    def arguments(self) -> str:
        """As one would type them, but for the device."""
        given = {name: getattr(self, name) for name in DEFAULTS} | {"options": dict(self.options)}
        usual = self._usual() | {"x": "", "device": self.device, "options": {}}
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value != usual[name])

    @cached_property
    def label(self) -> str:
        """A short name for tables and plots."""
        extras = {
            f"by {parse(self.weight).label}": self.weight != self.x,
            f"to {parse(self.out).label}": self.out != _usual_out(self.x),
            "gated": self.gated,
            "fast": self.accumulate == "fast",
            self.layout: self.layout != "nt",
            "bias": self.bias,
            "residual": self.residual,
            str(self.activation): self.activation,
        }
        words = [f"{self.batch} of"] if self.batch > 1 else []
        words += "×".join(str(size) for size in self.mnk if size), parse(self.x).label
        words += [self.op.replace("_", " ")] if self.signature.formats else []
        for name, value in self.options:
            words.append(name if value is True else value if isinstance(value, str) else f"{name} {value}")
        return " ".join([*words, *(word for word, applies in extras.items() if applies)])

    def __reduce_ex__(self, protocol: Any) -> Any:
        definition = self.op in SIGNATURES and self.signature.definition
        return (_after, (definition,), vars(self)) if definition else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Problem({self.arguments}, device={self.device!r})"


def _after(definition: object) -> Problem:
    """A blank one, for pickle to fill once it has unpacked the op."""
    return object.__new__(Problem)


DEFAULTS = {each.name: each.default for each in fields(Problem)}


@dataclass(frozen=True, repr=False)
class Task(Problem):
    """A call of the user's function, of whose mathematics nothing is known."""

    _: KW_ONLY
    op: str = "function"
    call: str = ""  # its name and arguments

    def __post_init__(self, sizes: Mapping[str, int] | None) -> None:
        pass

    @cached_property
    def key(self) -> Key:
        return Key(self.op, (), (("call", self.call),))

    @property
    def arguments(self) -> str:
        return f"call={self.call!r}"

    @cached_property
    def label(self) -> str:
        return self.call
