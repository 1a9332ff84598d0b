"""Decodes a tile of a quantized weight, in Triton. formats/packing.py describes the words that it takes apart.

A `weight` is four matrices: codes, scales, zero points and the rows' factors. One that it lacks is empty.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Problem
from workbench.formats import packing, parse
from workbench.ops.linear import LinearArgs

from ..common.operands import matrices
from ..common.triton_parts import pointers
from .levels import levels, scale_type


@dataclass(frozen=True)
class Decoding:
    """All that is known of a weight at compile time."""

    terms: int  # of a tile
    bits: int
    raised: int
    magnitude: int
    table: tuple[float, ...]
    shrink: int
    scale: str
    block_rows: int
    group: int
    span: int  # of terms within which no scale can change


def decoding(problem: Problem, args: LinearArgs, terms: int) -> Decoding:
    form = parse(problem.weight)
    codes = form.bits, packing.offset(form.bits, form.dtype), *levels(form, form.by_table and not form.is_integer)
    blocks = max(form.block_rows, 1), max(form.block_cols, 1), math.gcd(terms, form.block_cols)
    return Decoding(terms, *codes, scale_type(args), *blocks)


def parts_of(args: LinearArgs, name: str) -> tuple[Any, ...] | None:
    """Of the weight, or of up. Scales of one byte go as bits, which any chip can take apart."""
    codes, scales, *rest = (getattr(args, name + part) for part in ("", "_scales", "_zeros", "_factors"))
    if scales is not None and scales.element_size() == 1:
        scales = scales.view(torch.uint8)
    return None if codes is None else tuple(matrices(each) or () for each in (codes, scales, *rest))


@triton.jit
def look_up(codes: tl.tensor, FORM: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        return tl.full(codes.shape, FORM.table[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        return tl.where(codes & HALF != 0, look_up(codes, FORM, FIRST + HALF, HALF), look_up(codes, FORM, FIRST, HALF))


@triton.jit
def load_codes(
    codes: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, start: tl.tensor, n: tl.tensor, k: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of [rows, terms] of them, in fp32. `rows` is a column."""
    BITS: tl.constexpr = FORM.bits
    TERMS: tl.constexpr = FORM.terms
    if BITS == 8:
        terms = start + tl.arange(0, TERMS)[None, :]
        places = pointers(codes, outer, inner, rows, terms)
        loaded = tl.load(places.to(tl.pointer_type(tl.uint8)), mask=(rows < n) & (terms < k), other=0)
        return loaded.to(places.dtype.element_ty, bitcast=True).to(tl.float32)
    else:
        lines = pointers(codes, outer, inner, rows, start // 8 * BITS).to(tl.pointer_type(tl.int32))
        EACH: tl.constexpr = 32 if BITS == 3 else 32 // BITS  # codes that one word, or for 3 bits three, hold
        runs = tl.arange(0, TERMS // EACH)[None, :]
        inside = (rows < n) & (start // 32 + runs * EACH // 32 < tl.cdiv(k, 32))
        if BITS == 3:
            first = tl.load(lines + 3 * runs, mask=inside, other=0)
            second = tl.load(lines + 3 * runs + 1, mask=inside, other=0)
            third = tl.load(lines + 3 * runs + 2, mask=inside, other=0)
            # The last eight codes lie in the two bits that the others leave of each byte.
            fourth = (
                first >> 6 & 0x03030303 | third >> 4 & 0x04040404 | second >> 3 & 0x18181818 | third >> 2 & 0x20202020
            )
            words = tl.join(tl.join(first, third), tl.join(second, fourth))
        else:
            words = tl.load(lines + runs, mask=inside, other=0)
        # Each join adds a last axis of two. Unlike a broadcast, it keeps a word's codes in the thread that loaded it.
        if BITS <= 2:
            words = tl.join(words, words >> 4)
        if BITS == 1:
            words = tl.join(words, words >> 2)
        words = tl.join(words, words >> BITS)
        words = tl.join(words, words >> 16)
        words = tl.reshape(tl.join(words, words >> 8), (rows.shape[0], TERMS))
        if len(FORM.table) > 0:
            return look_up(words, FORM, 0, 1 << BITS)
        else:
            # As the low bits of 2²³, an integer is a float already.
            return (words & (1 << BITS) - 1 | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + FORM.raised)


@triton.jit
def scale_values(stored: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.scale == "e8m0":
        power = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        return tl.where(stored == 255, float("nan"), power)
    elif FORM.scale == "e4m3":
        bits = stored.to(tl.int16)
        value = (bits >> 7 << 15 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
        return tl.where(bits & 127 == 127, float("nan"), value)
    else:
        return stored.to(tl.float32)


@triton.jit
def load_blocks(
    blocks: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, terms: tl.tensor, n: tl.tensor, k: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    places = pointers(blocks, outer, inner, rows // FORM.block_rows, terms // FORM.group)
    return tl.load(places, mask=(rows < n) & (terms < k), other=0)


@triton.jit
def load_scales(
    weight: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, terms: tl.tensor, n: tl.tensor, k: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """At these terms, in fp32, with all else that the decoded codes lack."""
    scales = scale_values(load_blocks(weight[1], outer, inner, rows, terms, n, k, FORM), FORM)
    if len(weight[3]) > 0:
        scales *= tl.load(pointers(weight[3], outer, inner, rows, rows * 0), mask=rows < n, other=0.0)
    return scales * 2.0**-FORM.shrink


@triton.jit
def by_term(by_span: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.span < FORM.terms:
        by_span = tl.broadcast_to(by_span[:, :, None], (by_span.shape[0], FORM.terms // FORM.span, FORM.span))
        by_span = tl.reshape(by_span, (by_span.shape[0], FORM.terms))
    return by_span


@triton.jit
def load_weights(
    weight: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, start: tl.tensor, n: tl.tensor, k: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """code - zero, and its scale, in fp32. A scale is loaded once for every span."""
    firsts = start + tl.arange(0, FORM.terms // FORM.span)[None, :] * FORM.span
    values = load_codes(weight[0], outer, inner, rows, start, n, k, FORM)
    if len(weight[2]) > 0:
        values -= by_term(load_blocks(weight[2], outer, inner, rows, firsts, n, k, FORM).to(tl.float32), FORM)
    return values, by_term(load_scales(weight, outer, inner, rows, firsts, n, k, FORM), FORM)


@triton.jit
def fp16_range(peak: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The power of two by which weights with scales of up to `peak` come to just below 2¹⁵. As in groups.cuh."""
    exponent = (peak.to(tl.int32, bitcast=True) >> 23) + (FORM.magnitude - 14)
    return (tl.minimum(tl.maximum(exponent, 1), 253) << 23).to(tl.float32, bitcast=True)


@triton.jit
def inverse(power: tl.tensor) -> tl.tensor:
    """Of a power of two, exactly."""
    return ((254 << 23) - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
