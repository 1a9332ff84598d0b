"""A format is `element[/block][/asym][/scale:type]`, in any letter case."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .codebooks import codebook_named, codebook_of, labels
from .element import Element
from .elements import ELEMENTS
from .scale_rules import RULES, USUAL, ScaleOptions, ScaleRule

WHOLE = 0  # as a block's size: the whole axis
PLAIN_BITS = (8, 4, 3, 2)  # of the integers that kernels decode by arithmetic
TABLE_BITS = 4  # at most, of the codes that they look up
K_STEP = 32  # the fewest terms that the tensor cores take in 8 bits
NARROW_RANGE = 1, 128  # of an element's largest value, for its scales to fit any float that the tensor fits

DTYPES = {name: each.dtype for name, each in ELEMENTS.items() if each.standalone and not each.largest}
WIDE = {name: each.dtype for name, each in ELEMENTS.items() if not each.standalone and not each.largest}
CODES = {name: each for name, each in ELEMENTS.items() if each.standalone and each.largest}
INTEGERS = tuple(name for name, each in CODES.items() if each.is_integer and each.bits in PLAIN_BITS)
BYTES = tuple(name for name, each in CODES.items() if each.native)
STORAGE_NAMES = {ELEMENTS[name].dtype: name for name in reversed((*DTYPES, *BYTES))}  # a dtype's first
DTYPE_NAMES = STORAGE_NAMES | {dtype: name for name, dtype in WIDE.items()}
SPELLINGS = {spelling: each for name, each in CODES.items() for spelling in (name, *each.aliases)}
NAMED_BLOCKS = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), "column": (WHOLE, 1)}
PRESETS = {"mxfp8": "e4m3/g32/scale:e8m0", "mxfp4": "e2m1/g32/scale:e8m0", "nvfp4": "e2m1/g16/scale:e4m3"}
SHORT_NAMES = {name: preset for preset, name in PRESETS.items()}
VALID = (
    f"{', '.join([*DTYPES, *PRESETS])}, or element[/block][/asym][/scale:type] with the element int2 to int8, fp8, "
    "any eXmY of up to 8 bits, such as e4m3, nf4, or a wb.codebook; the block tensor, row, column, g128 (any length) "
    f"or 128x128 (any sizes); /asym for integers; and the type one of {', '.join(RULES)}"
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
        return self.name in PRESETS

    @property
    def label(self) -> str:
        """Its name, but with the user's for a codebook."""
        return self.name.replace(self.element.name, self.element.label, 1)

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

    @property
    def has_float_scales(self) -> bool:
        return self.rule.dtype is None or self.rule.dtype.itemsize > 1

    @property
    def is_plain_integer(self) -> bool:
        """Of a width, and with scales, that the integer kernels take."""
        return self.element.is_integer and self.element.bits in PLAIN_BITS and self.has_float_scales

    @property
    def by_table(self) -> bool:
        """Whether kernels look its codes up."""
        return self.bits <= TABLE_BITS and not (self.is_plain_integer or self.asym)

    def with_block(self, block: str) -> "Format":
        element, _, *rest = PRESETS.get(self.name, self.name).split("/")
        return parse("/".join([element, block, *rest]))

    def scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """For a tensor of this dtype. As in checkpoints, narrow codes have scales of the tensor's own."""
        is_narrow = self.bits < 8 and NARROW_RANGE[0] <= self.largest < NARROW_RANGE[1]
        return self.rule.dtype or (dtype if is_narrow else torch.float32)

    def options(self, dtype: torch.dtype) -> ScaleOptions:
        if (own := self.scale_dtype(dtype)) == torch.float16:
            return ScaleOptions(own, floor=2.0**-24)
        return ScaleOptions(own)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the same rank as the tensor. A last block may be short."""
        if self.per_tensor:
            return (1,) * len(shape)
        blocks = (self.block_rows, self.block_cols)[-len(shape) :]
        counts = [(size + block - 1) // block if block else 1 for size, block in zip(shape[-2:], blocks, strict=True)]
        return (*shape[:-2], *counts)


def is_w4a8(x: Format, weight: Format) -> bool:
    """Whether the tensor cores can take both as 8-bit codes, with x's scale and a weight's group outside the sum."""
    by_rows = x.is_plain_byte and not x.block_cols and x.block_rows <= 1
    return by_rows and weight.is_plain_integer and weight.bits == 4 and weight.block_cols % K_STEP == 0


def _block(text: str) -> tuple[int, int] | None:
    if text in NAMED_BLOCKS:
        return NAMED_BLOCKS[text]
    sizes = ["1", text[1:]] if text.startswith("g") else text.split("x")
    if len(sizes) == 2 and all(size.isascii() and size.isdigit() and int(size) > 0 for size in sizes):
        return int(sizes[0]), int(sizes[1])
    return None


def _rule(element: Element, suffixes: list[str]) -> tuple[ScaleRule, str] | None:
    """And the end of the format's name."""
    kinds = [each.removeprefix("scale:") for each in suffixes if each.startswith("scale:")]
    asym, kind = "asym" in suffixes and element.is_integer, kinds[0] if kinds else ""
    if len(suffixes) != asym + bool(kind) or (kind and kind not in RULES):
        return None
    kind = "" if (kind, element.bits) == ("fp32", 8) else kind  # which they have anyway
    rule = RULES[kind] if kind else USUAL
    return replace(rule, has_zeros=True) if asym else rule, "/asym" * asym + f"/scale:{kind}" * bool(kind)


def _parse(text: str) -> Format | None:
    if text in ELEMENTS and not ELEMENTS[text].largest:
        return Format(text, ELEMENTS[text], WHOLE, WHOLE, USUAL)
    name, *rest = PRESETS.get(text, text).split("/")
    block_name, *suffixes = rest if rest and _block(rest[0]) else ["tensor", *rest]
    element, block = SPELLINGS.get(name) or codebook_named(name), _block(block_name)
    if element is None or block is None or (found := _rule(element, suffixes)) is None:
        return None
    (rows, cols), (rule, end) = block, found
    block_name = block_name if block_name in NAMED_BLOCKS else f"g{cols}" if rows == 1 else f"{rows}x{cols}"
    name = f"{element.name}/{block_name}{end}"
    return Format(SHORT_NAMES.get(name, name), element, rows, cols, rule)


_parsed: dict[str, Format] = {}


def parse(given: object, argument: str = "format") -> Format:
    """Takes a name or a torch dtype."""
    if type(given) is str and not torch.compiler.is_compiling() and given in _parsed:
        return _parsed[given]
    text = DTYPE_NAMES.get(given) if isinstance(given, torch.dtype) else given
    if isinstance(text, str) and (found := _parse(text.strip().lower())) is not None:
        if not torch.compiler.is_compiling():
            _parsed[text] = found
        return found
    raise ValueError(f"{argument} is {given!r}; it must be one of the formats {VALID}")


def parse_narrow(given: object, argument: str = "format") -> Format:
    """A format that the products take."""
    if (form := parse(given, argument)).name in WIDE:
        raise ValueError(f"{argument} is {given!r}; it must be one of the formats {VALID}")
    return form


def format_name(given: object, argument: str) -> str:
    return parse(given, argument).name


def codebook(name: str, values: Any) -> None:
    """Makes `name` an element, as in "mine/g64", whose codes are places in this list of 2 to 256 numbers.

    A block's scale maps its largest magnitude to the list's. The name may be given to other values later: whatever was
    quantized, measured or stored keeps those that it had.
    """
    if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", label := name.lower()):
        raise ValueError(f"name is {name!r}; it must be a letter, and then letters, digits or underscores")
    if label in (*ELEMENTS, *SPELLINGS, *PRESETS):
        raise ValueError(f"name is {name!r}, which is one of the package's formats; choose another")
    made = codebook_of(values)
    labels.pop(label, None)
    labels[label] = made
    _parsed.clear()
