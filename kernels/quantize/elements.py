"""formats/elements, in Triton: each step is the reference's, so that the bits are too."""

from dataclasses import dataclass

import triton
import triton.language as tl

from workbench.formats.codebooks import Codebook
from workbench.formats.element import Element
from workbench.formats.elements.minifloats import Minifloat

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest even integer in the low bits


@dataclass(frozen=True)
class Encoding:
    kind: str
    bits: int
    largest: float
    mantissa: int = 0
    least_exponent: int = 0
    rising: tuple[float, ...] = ()
    codes: tuple[int, ...] = ()
    halfways: tuple[float, ...] = ()


def encoding(element: Element) -> Encoding | None:
    """None for an element that has a rule of its own."""
    size = element.bits, float(element.largest)
    if isinstance(element, Minifloat):
        return Encoding("minifloat", *size, element.mantissa, element.least_exponent)
    if isinstance(element, Codebook):
        return Encoding("codebook", *size, 0, 0, tuple(element.rising()), element.codes, element.halfways)
    return Encoding("integer", *size) if element.is_integer else None


@triton.jit
def exactly(number: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A bare number might be taken for fp64."""
    return tl.full(like.shape, number, tl.float32)


@triton.jit
def clamp(values: tl.tensor, least: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(values, exactly(least, values)), exactly(most, values))


@triton.jit
def rounded(values: tl.tensor) -> tl.tensor:
    """As int32. They are below 2²²."""
    return (values + ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    return (exponents + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponents_of(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return tl.maximum((values.to(tl.int32, bitcast=True) >> 23 & 255) - 127, ELEMENT.least_exponent)


@triton.jit
def encode(scaled: tl.tensor, zeros: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The nearest codes, in int32, of values that are not NaN. Integers have `zeros`, and come out unsigned."""
    if ELEMENT.kind == "integer":
        return tl.minimum(tl.maximum(rounded(clamp(scaled, -512, 512)) + zeros, 0), (1 << ELEMENT.bits) - 1)
    elif ELEMENT.kind == "minifloat":
        size = clamp(tl.abs(scaled), 0, ELEMENT.largest)
        exponents = exponents_of(size, ELEMENT)
        steps = rounded(size * power_of_two(ELEMENT.mantissa - exponents))
        sign = scaled.to(tl.int32, bitcast=True) >> 31 & 1 << ELEMENT.bits - 1
        return (exponents - ELEMENT.least_exponent << ELEMENT.mantissa) + steps + sign
    else:
        codes = tl.full(scaled.shape, ELEMENT.codes[0], tl.int32)
        for place in tl.static_range(len(ELEMENT.halfways)):
            codes = tl.where(scaled > exactly(ELEMENT.halfways[place], scaled), ELEMENT.codes[place + 1], codes)
        return codes


@triton.jit
def neighbours(scaled: tl.tensor, ELEMENT: tl.constexpr) -> tl.tuple:
    """Its values at or below these, and at or above."""
    if ELEMENT.kind == "integer":
        return tl.floor(scaled), tl.ceil(scaled)
    elif ELEMENT.kind == "minifloat":
        within = clamp(scaled, -ELEMENT.largest, ELEMENT.largest)
        step = power_of_two(exponents_of(within, ELEMENT) - ELEMENT.mantissa)
        steps = tl.div_rn(within, step)
        return tl.floor(steps) * step, tl.ceil(steps) * step
    else:
        LAST: tl.constexpr = len(ELEMENT.rising) - 1
        below, above = exactly(ELEMENT.rising[0], scaled), exactly(ELEMENT.rising[LAST], scaled)
        for place in tl.static_range(LAST):
            higher, lower = (
                exactly(ELEMENT.rising[place + 1], scaled),
                exactly(ELEMENT.rising[LAST - 1 - place], scaled),
            )
            below, above = tl.where(scaled >= higher, higher, below), tl.where(scaled <= lower, lower, above)
        return below, above
