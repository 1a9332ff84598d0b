"""A format is `element[/block][/asym]`, in any letter case."""

from typing import NamedTuple

import torch

WHOLE = 0  # as a block's size: the whole axis


class Element(NamedTuple):
    dtype: torch.dtype  # of an unpacked code
    bits: int
    largest: float = 0.0  # of a symmetric code; 0 for the formats that need no scale


ELEMENTS = {
    "fp64": Element(torch.float64, 64),  # only for ops that name it
    "fp32": Element(torch.float32, 32),
    "tf32": Element(torch.float32, 32),
    "fp16": Element(torch.float16, 16),
    "bf16": Element(torch.bfloat16, 16),
    "e4m3": Element(torch.float8_e4m3fn, 8, 448),
    "e5m2": Element(torch.float8_e5m2, 8, 57344),
    "int8": Element(torch.int8, 8, 127),
    "int4": Element(torch.int8, 4, 7),
    "int3": Element(torch.int8, 3, 3),
    "int2": Element(torch.int8, 2, 1),
    "e2m1": Element(torch.uint8, 4, 6),  # only within mxfp4 and nvfp4
}
DTYPES = {name: element.dtype for name, element in ELEMENTS.items() if not element.largest and name != "fp64"}
INTEGERS = ("int8", "int4", "int3", "int2")
STORAGE_NAMES = {ELEMENTS[name].dtype: name for name in ("fp32", "fp16", "bf16", "e4m3", "e5m2", "int8")}
WHOLE_FORMATS = {"mxfp8": ("e4m3", 32), "mxfp4": ("e2m1", 32), "nvfp4": ("e2m1", 16)}
NAMED_BLOCKS = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), "column": (WHOLE, 1)}
VALID = (
    "fp32, tf32, fp16, bf16, mxfp8, mxfp4, nvfp4, or element[/block][/asym] with the element e4m3 (or fp8), "
    "e5m2, int8, int4, int3 or int2, the block tensor, row, column, g128 (any length) or 128x128 (any sizes), "
    "and /asym for integers"
)


class Format(NamedTuple):
    name: str
    element: str
    block_rows: int = WHOLE
    block_cols: int = WHOLE
    asym: bool = False

    @property
    def quantized(self) -> bool:
        return bool(self.largest)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.asym else ELEMENTS[self.element].dtype

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element].bits

    @property
    def largest(self) -> float:
        return ELEMENTS[self.element].largest

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("int")

    @property
    def per_tensor(self) -> bool:
        return self.block_rows == WHOLE and self.block_cols == WHOLE

    @property
    def is_plain_byte(self) -> bool:
        """FP8 or symmetric int8, with ordinary scales: what the GPU kernels take."""
        return self.bits == 8 and not self.asym and self.name not in WHOLE_FORMATS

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
    if text in DTYPES or text == "fp64":
        return Format(text, text)
    if text in WHOLE_FORMATS:
        return Format(text, WHOLE_FORMATS[text][0], 1, WHOLE_FORMATS[text][1])
    element, *rest = text.split("/")
    element = "e4m3" if element == "fp8" else element
    asym = rest[-1:] == ["asym"]
    rest = (rest[:-1] if asym else rest) or ["tensor"]
    block = _block(rest[0])
    known = element in ELEMENTS and ELEMENTS[element].largest and element != "e2m1"
    if not known or block is None or len(rest) > 1 or (asym and not element.startswith("int")):
        return None
    rows, cols = block
    block_name = rest[0] if rest[0] in NAMED_BLOCKS else f"g{cols}" if rows == 1 else f"{rows}x{cols}"
    return Format(f"{element}/{block_name}" + "/asym" * asym, element, rows, cols, asym)


_parsed: dict[str, Format] = {}


def parse(given: object, argument: str = "format") -> Format:
    """Takes a name or a torch dtype."""
    text = "fp64" if given is torch.float64 else STORAGE_NAMES.get(given) if isinstance(given, torch.dtype) else given
    if isinstance(text, str):
        if torch.compiler.is_compiling():
            found = _parse(text.strip().lower())
        elif (found := _parsed.get(text) or _parse(text.strip().lower())) is not None:
            _parsed[text] = found
        if found is not None:
            return found
    raise ValueError(f"{argument} is {given!r}; it must be one of the formats {VALID}")


def parse_narrow(given: object, argument: str = "format") -> Format:
    """A format that the products take."""
    if (form := parse(given, argument)).element == "fp64":
        raise ValueError(f"{argument} is {given!r}; it must be one of the formats {VALID}")
    return form


def format_name(given: object, argument: str) -> str:
    return parse(given, argument).name
