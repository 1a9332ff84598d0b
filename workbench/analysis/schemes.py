"""A Scheme: the formats of a product's two operands, and the public call that they stand for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..formats import STORAGE_NAMES, Format, parse, parse_narrow
from ..formats.names import CODES, PRESETS
from ..functional import QTensor, linear, quantize

Entry = str | tuple[str, str]

USUAL: tuple[Entry, ...] = (
    "bf16",
    *(f"{name}/{block}" for name, element in CODES.items() for block in element.usual_blocks),
    *PRESETS,
)


def convert(tensor: torch.Tensor, form: Format) -> torch.Tensor | QTensor:
    return quantize(tensor, form.name) if form.quantized else tensor.to(form.dtype)


class Scheme(NamedTuple):
    label: str
    x: Format
    weight: Format

    def call(self, x: torch.Tensor, weight: torch.Tensor | QTensor, **options: Any) -> torch.Tensor:
        """What a layer does for each batch. Its weight is already converted, and x is not."""
        return linear(convert(x, self.x), weight, tf32=self.x.name == "tf32", **options)

    def regrouped(self, length: int) -> tuple[Format, Format] | None:
        """With one scale for each `length` values. None if neither operand has a choice of block."""
        x, weight = (form.with_block(f"g{length}") if _has_block(form) else form for form in (self.x, self.weight))
        return (x, weight) if _has_block(x) or _has_block(weight) else None


def _has_block(form: Format) -> bool:
    return form.quantized and not form.is_preset


def _partner(weight: Format, x_dtype: torch.dtype) -> Format:
    """x's format, when only the weight's is named."""
    if weight.quantized and not (weight.is_preset or weight.element.native):
        return parse(STORAGE_NAMES[x_dtype])
    if weight.block_rows > 1:  # tokens do not share a scale
        return weight.with_block(f"g{weight.block_cols}")
    return weight


def _scheme(entry: object, argument: str, x_dtype: torch.dtype) -> Scheme:
    if not isinstance(entry, (tuple, list)):
        weight = parse_narrow(entry, argument)
        return Scheme(weight.label, _partner(weight, x_dtype), weight)
    if len(entry) != 2:
        raise ValueError(f"{argument} is {entry!r}; it must be a format, or a pair (x's format, the weight's)")
    x, weight = (parse_narrow(name, f"{argument}[{place}]") for place, name in enumerate(entry))
    if x != weight and (not (x.quantized or weight.quantized) or "tf32" in (x.name, weight.name)):
        raise ValueError(
            f"{argument} is {entry!r}; the two must be the same, or else one quantized and neither of them tf32"
        )
    return Scheme(f"{x.label} × {weight.label}", x, weight)


def schemes_of(formats: object, x_dtype: torch.dtype) -> list[Scheme]:
    entries = [formats] if isinstance(formats, (str, torch.dtype)) else formats
    if not isinstance(entries, Iterable):
        raise TypeError(f"formats is {formats!r}; it must be a list such as ['e4m3/row', ('bf16', 'int8/row')]")
    found = [_scheme(entry, f"formats[{place}]", x_dtype) for place, entry in enumerate(entries)]
    if not found:
        raise ValueError(f"formats is {formats!r}; it must name at least one format")
    return list(dict.fromkeys(found))
