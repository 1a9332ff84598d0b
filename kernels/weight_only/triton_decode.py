"""Decodes a tile of a quantized weight, in Triton. formats/packing.py describes the words that it takes apart."""

import math
from typing import Any

import triton
import triton.language as tl

from workbench.core import Problem
from workbench.formats import packing, parse

from ..common.triton_parts import pointers


@triton.jit
def load_codes(
    weight: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, start: tl.tensor, n: tl.tensor, k: tl.tensor,
    TERMS: tl.constexpr, BITS: tl.constexpr, RAISED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, TERMS] of them, in fp32. `rows` is a column."""
    if BITS == 8:
        terms = start + tl.arange(0, TERMS)[None, :]
        places = pointers(weight, outer, inner, rows, terms)
        codes = tl.load(places.to(tl.pointer_type(tl.uint8)), mask=(rows < n) & (terms < k), other=0)
        return codes.to(places.dtype.element_ty, bitcast=True).to(tl.float32)
    else:
        lines = pointers(weight, outer, inner, rows, start // 8 * BITS).to(tl.pointer_type(tl.int32))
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
        if BITS == 2:
            words = tl.join(words, words >> 4)
        words = tl.join(words, words >> BITS)
        words = tl.join(words, words >> 16)
        words = tl.reshape(tl.join(words, words >> 8), (rows.shape[0], TERMS))
        # As the low bits of 2²³, an integer is a float already.
        return (words & (1 << BITS) - 1 | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + RAISED)


@triton.jit
def load_blocks(
    blocks: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor, start: tl.tensor, n: tl.tensor, k: tl.tensor,
    TERMS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each code's scale or zero point. It is loaded once for every SPAN terms, within which it cannot change."""
    terms = start + tl.arange(0, TERMS // SPAN)[None, :] * SPAN
    places = pointers(blocks, outer, inner, rows // max(BLOCK_ROWS, 1), terms // max(GROUP, 1))
    values = tl.load(places, mask=(rows < n) & (terms < k), other=0).to(tl.float32)
    if SPAN < TERMS:
        values = tl.broadcast_to(values[:, :, None], (rows.shape[0], TERMS // SPAN, SPAN))
        values = tl.reshape(values, (rows.shape[0], TERMS))
    return values


@triton.jit
def load_weights(
    weight: tl.tuple, scales: tl.tuple, zeros: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor,
    start: tl.tensor, n: tl.tensor, k: tl.tensor,
    TERMS: tl.constexpr, BITS: tl.constexpr, RAISED: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(code - zero) · scale, in fp32; with no `scales`, just the difference."""
    values = load_codes(weight, outer, inner, rows, start, n, k, TERMS, BITS, RAISED)
    if zeros is not None:
        values -= load_blocks(zeros, outer, inner, rows, start, n, k, TERMS, BLOCK_ROWS, GROUP, SPAN)
    if scales is not None:
        values *= load_blocks(scales, outer, inner, rows, start, n, k, TERMS, BLOCK_ROWS, GROUP, SPAN)
    return values


@triton.jit
def fp16_range(peak: tl.tensor, weight: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """The power of two by which weights with scales of up to `peak` come to just below 2¹⁵. As in codes.cuh."""
    CODE: tl.constexpr = weight[0].dtype.element_ty
    CODE_BITS: tl.constexpr = 16 if tl.float8e5 == CODE else 9 if tl.float8e4nv == CODE else BITS
    exponent = (peak.to(tl.int32, bitcast=True) >> 23) + (CODE_BITS - 14)
    return (tl.minimum(tl.maximum(exponent, 1), 253) << 23).to(tl.float32, bitcast=True)


@triton.jit
def inverse(power: tl.tensor) -> tl.tensor:
    """Of a power of two, exactly."""
    return ((254 << 23) - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


def format_constants(problem: Problem, terms: int) -> dict[str, Any]:
    form = parse(problem.weight)
    return {
        "TERMS": terms,
        "BITS": form.bits,
        "RAISED": packing.offset(form.bits, form.dtype),
        "BLOCK_ROWS": form.block_rows,
        "GROUP": form.block_cols,
        "SPAN": math.gcd(terms, form.block_cols),
    }
