"""A Codebook: an element whose codes are places in a list of values.

Unless it is one of the package's own, its name spells its values out. So a format's name is all that a worker, the
store or a state_dict needs, and the name that a user gave it is only a label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from .element import ELEMENTS, Element, constants

PREFIX = "codebook:"
MOST_VALUES = 256
LARGEST_RANGE = 2.0**-40, 2.0**40  # so that scales stay within fp32

labels: dict[str, "Codebook"] = {}  # the user's, as they now stand
_made: dict[str, "Codebook"] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Codebook(Element):
    values: tuple[float, ...] = ()  # by code
    codes: tuple[int, ...] = ()  # by rising value
    halfways: tuple[float, ...] = ()  # between those

    @classmethod
    def of(cls, name: str, values: Sequence[float], **traits: Any) -> "Codebook":
        exact = tuple(float(np.float32(each)) for each in values)
        rising, codes = zip(*sorted((value, code) for code, value in enumerate(exact)), strict=True)
        # Rounded down, so that a comparison in fp32 finds the nearer value.
        middles = np.array([(low + high) / 2 for low, high in pairwise(rising)])
        halfways = np.where((near := middles.astype(np.float32)) > middles, np.nextafter(near, -np.inf), near)
        traits |= {"values": exact, "codes": codes, "halfways": tuple(halfways.tolist())}
        return cls(name, torch.uint8, (len(exact) - 1).bit_length(), max(map(abs, exact)), **traits)

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """A tie goes to the lower value."""
        places = torch.bucketize(scaled.nan_to_num(0).contiguous(), constants(self.halfways, scaled), out_int32=True)
        return constants(self.codes, scaled, torch.uint8)[places]

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """A code past the last value is NaN."""
        return constants((*self.values, *[math.nan] * (2**self.bits - len(self.values))), codes)[codes.int()]

    def rising(self) -> Sequence[float]:
        return [self.values[code] for code in self.codes]

    @property
    def label(self) -> str:
        if self.name in ELEMENTS:
            return self.name
        return next((label for label, each in reversed(labels.items()) if each is self), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return codebook_of, (self.values,)


def codebook_of(values: Any) -> Codebook:
    """The same values always give the same object."""
    try:
        numbers = torch.as_tensor(values, dtype=torch.float32).detach().cpu() + 0.0  # which takes the sign from -0
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"values is {values!r}; it must be a list, an array or a tensor of numbers") from None
    if numbers.dim() != 1 or not 2 <= len(numbers) <= MOST_VALUES:
        raise ValueError(
            f"values has shape {tuple(numbers.shape)}; it must hold 2 to {MOST_VALUES} numbers, on one axis"
        )
    if not LARGEST_RANGE[0] <= float(numbers.abs().max()) <= LARGEST_RANGE[1]:
        raise ValueError(f"the largest of values is {numbers.abs().max():g}; it must lie between 2^-40 and 2^40")
    if len(set(listed := tuple(numbers.tolist()))) < len(listed):
        raise ValueError(f"values holds {max(listed, key=listed.count):g} twice, in fp32; they must all differ")
    own = (each for each in ELEMENTS.values() if isinstance(each, Codebook) and each.values == listed)
    name = PREFIX + ":".join(np.format_float_positional(each, trim="-") for each in numbers.numpy())
    return next(own, None) or _made.get(name) or _made.setdefault(name, Codebook.of(name, listed))


def codebook_named(name: str) -> Codebook | None:
    """By its label, or by the name that spells it out."""
    if (found := labels.get(name) or _made.get(name)) or not name.startswith(PREFIX):
        return found
    try:
        return codebook_of([float(each) for each in name.removeprefix(PREFIX).split(":")])
    except ValueError:
        return None
