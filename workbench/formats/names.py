"""A format is `element[/block][/asym]`, in any letter case."""

from typing import NamedTuple

import torch

from .element import Element
from .elements import ELEMENTS
from .scale_rules import ABS_MAX, MIN_MAX, PRESETS, ScaleRule

WHOLE = 0  # as a block's size: the whole axis

DTYPES = {name: each.dtype for name, each in ELEMENTS.items() if each.standalone and not each.largest}
CODES = {name: each for name, each in ELEMENTS.items() if each.standalone and each.largest}
INTEGERS = tuple(name for name, each in CODES.items() if each.is_integer)
BYTES = tuple(name for name, each in CODES.items() if each.native)
STORAGE_NAMES = {ELEMENTS[name].dtype: name for name in reversed((*DTYPES, *BYTES))}  # a dtype's first
SPELLINGS = {spelling: each for name, each in CODES.items() for spelling in (name, *each.aliases)}
NAMED_BLOCKS = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), "column": (WHOLE, 1)}
VALID = (
    f"{', '.join([*DTYPES, *PRESETS])}, or element[/block][/asym] with the element one of {', '.join(SPELLINGS)}, "
    "the block tensor, row, column, g128 (any length) or 128x128 (any sizes), and /asym for integers"
)


class Format(NamedTuple):
    name: str
    element: Element
    block_rows: int
    block_cols: int
    rule: ScaleRule

    @property
    def asym(self) -> bool:
        return self.rule.has_zeros

    @property
    def is_preset(self) -> bool:
        """Its name fixes its block and its scales' dtype."""
        return self.name in PRESETS

    @property
    def is_fp8(self) -> bool:
        return self.element.native and not self.is_integer

    @property
    def quantized(self) -> bool:
        return bool(self.largest)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.asym else self.element.dtype

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def largest(self) -> float:
        return self.element.largest

    @property
    def is_integer(self) -> bool:
        return self.element.is_integer

    @property
    def per_tensor(self) -> bool:
        return self.block_rows == WHOLE and self.block_cols == WHOLE

    @property
    def is_plain_byte(self) -> bool:
        """FP8 or symmetric int8, with ordinary scales: what the GPU kernels take."""
        return self.element.native and not self.asym and self.rule.dtype is None

    def with_block(self, block: str) -> "Format":
        return parse(f"{self.element.name}/{block}/asym" if self.asym else f"{self.element.name}/{block}")

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the same rank as the tensor. A last block may be short."""
        if self.per_tensor:
            return (1,) * len(shape)
        blocks = (self.block_rows, self.block_cols)[-len(shape) :]
        counts = [(size + block - 1) // block if block else 1 for size, block in zip(shape[-2:], blocks, strict=True)]
        return (*shape[:-2], *counts)


def _block(text: str) -> tuple[int, int] | None:
    if text in NAMED_BLOCKS:
        return NAMED_BLOCKS[text]
    sizes = ["1", text[1:]] if text.startswith("g") else text.split("x")
    if len(sizes) == 2 and all(size.isascii() and size.isdigit() and int(size) > 0 for size in sizes):
        return int(sizes[0]), int(sizes[1])
    return None


def _parse(text: str) -> Format | None:
    if text in ELEMENTS and not ELEMENTS[text].largest:
        return Format(text, ELEMENTS[text], WHOLE, WHOLE, ABS_MAX)
    if text in PRESETS:
        name, length, rule = PRESETS[text]
        return Format(text, ELEMENTS[name], 1, length, rule)
    name, *rest = text.split("/")
    asym = rest[-1:] == ["asym"]
    rest = (rest[:-1] if asym else rest) or ["tensor"]
    element, block = SPELLINGS.get(name), _block(rest[0])
    if element is None or block is None or len(rest) > 1 or (asym and not element.is_integer):
        return None
    rows, cols = block
    block_name = rest[0] if rest[0] in NAMED_BLOCKS else f"g{cols}" if rows == 1 else f"{rows}x{cols}"
    if asym:
        return Format(f"{element.name}/{block_name}/asym", element, rows, cols, MIN_MAX)
    return Format(f"{element.name}/{block_name}", element, rows, cols, ABS_MAX)


_parsed: dict[str, Format] = {}


def parse(given: object, argument: str = "format") -> Format:
    """Takes a name or a torch dtype."""
    if type(given) is str and not torch.compiler.is_compiling() and given in _parsed:
        return _parsed[given]
    text = "fp64" if given is torch.float64 else STORAGE_NAMES.get(given) if isinstance(given, torch.dtype) else given
    if isinstance(text, str) and (found := _parse(text.strip().lower())) is not None:
        if not torch.compiler.is_compiling():
            _parsed[text] = found
        return found
    raise ValueError(f"{argument} is {given!r}; it must be one of the formats {VALID}")


def parse_narrow(given: object, argument: str = "format") -> Format:
    """A format that the products take."""
    if (form := parse(given, argument)).name == "fp64":
        raise ValueError(f"{argument} is {given!r}; it must be one of the formats {VALID}")
    return form


def format_name(given: object, argument: str) -> str:
    return parse(given, argument).name
