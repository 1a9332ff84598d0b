"""formats/scale_rules.py, in Triton: finds each block's scale and zero point."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from workbench.formats import Format, ScaleOptions
from workbench.formats.elements.minifloats import E4M3
from workbench.formats.scale_rules import E8M0

from ..common.triton_parts import follow_previous_grid, pointers
from .elements import Encoding, clamp, encode, encoding, exactly, neighbours, rounded

INFINITY = tl.constexpr(math.inf)


@dataclass(frozen=True)
class Rule:
    kind: str
    largest: float  # that a block's span is scaled to
    top: int  # the exponent of that, for e8m0
    span: tuple[float, float]
    whole_span: tuple[float, float]
    floor: float
    ceiling: float
    marks_lost: bool  # by a scale of NaN
    e4m3: Encoding | None


def rule_of(form: Format, options: ScaleOptions, may_clip: bool) -> Rule:
    kind = "e4m3" if form.rule.has_tensor_scale else "e8m0" if form.rule.dtype == E8M0 else "float"
    largest, element = (2**form.bits - 1) / 2 if form.asym else form.largest, form.element
    spans = element.span(may_clip), element.span(may_clip=False)
    limits = options.floor, torch.finfo(options.scale_dtype).max
    top = math.floor(math.log2(largest / 1.5))
    return Rule(kind, largest, top, *spans, *limits, element.nan_code is None, encoding(E4M3))


@triton.jit
def divided(values: tl.tensor, number: tl.constexpr) -> tl.tensor:
    return tl.div_rn(values, exactly(number, values))


@triton.jit
def float_scales(above: tl.tensor, below: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    scales = tl.maximum(divided(above, RULE.span[0]), divided(below, RULE.span[1]))
    if RULE.span[0] != RULE.whole_span[0]:
        leaning = tl.maximum(divided(above - below, RULE.whole_span[0]), divided(below - above, RULE.whole_span[1]))
        scales = tl.maximum(scales, leaning)
    return scales


@triton.jit(do_not_specialize=["counts"])
def find_scales(
    x: tl.tuple, scales: tl.tuple, zeros: tl.tuple, steps: tl.tensor, peaks: tl.tensor, tensor_scale: tl.tensor,
    sizes: tl.tuple, counts: tl.tuple,
    BLOCKS: tl.constexpr, TERMS: tl.constexpr, RULE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Of BLOCKS blocks, whose divisors go to `steps`. With `peaks`, it only leaves there the largest span."""
    m, k, inner_batch, height, width = sizes
    count, count_down, count_across = counts
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    matrix, down, across = (
        blocks // count_across // count_down,
        blocks // count_across % count_down,
        blocks % count_across,
    )
    outer, inner, exists = matrix // inner_batch, matrix % inner_batch, blocks < count
    follow_previous_grid(OVERLAP)

    highest = tl.zeros((BLOCKS, TERMS), tl.float32)
    lowest, spoilt = highest, tl.zeros((BLOCKS, TERMS), tl.int32)
    for line in range(height):
        for start in range(0, width, TERMS):
            terms = start + tl.arange(0, TERMS)[None, :]
            rows, cols = down * height + line, across * width + terms
            inside = exists & (rows < m) & (cols < k) & (terms < width)
            values = tl.load(pointers(x, outer, inner, rows, cols), mask=inside, other=0.0).to(tl.float32)
            finite = tl.abs(values) < INFINITY
            values, spoilt = tl.where(finite, values, 0.0), tl.where(finite, spoilt, 1)
            highest, lowest = tl.maximum(highest, values), tl.minimum(lowest, values)
    above, below = tl.abs(tl.max(highest, 1, keep_dims=True)), tl.abs(tl.min(lowest, 1, keep_dims=True))
    lost = (tl.max(spoilt, 1, keep_dims=True) > 0) & RULE.marks_lost
    spans = tl.maximum(above, below) if zeros is None else divided(above, 2) + divided(below, 2)

    if peaks is not None:
        tl.store(peaks + tl.program_id(0), tl.max(spans))
    else:
        if RULE.kind == "e8m0":
            codes = tl.minimum(tl.maximum((spans.to(tl.int32, bitcast=True) >> 23) - RULE.top, 0), 254)
            stored, step = tl.where(lost, 255, codes), tl.maximum(codes << 23, 1 << 22).to(tl.float32, bitcast=True)
        elif RULE.kind == "e4m3":
            SCALE: tl.constexpr = RULE.e4m3
            second = tl.load(tensor_scale)
            wanted = clamp(tl.div_rn(spans, exactly(RULE.largest, spans) * second), 2**-9, 448)
            codes = encode(wanted, None, SCALE)
            lower, upper = neighbours(wanted, SCALE)
            stored = tl.where(lost, 127, codes)
            step = tl.where(codes == encode(lower, None, SCALE), lower, upper) * second
        else:
            wanted = float_scales(above, below, RULE) if zeros is None else divided(spans, RULE.largest)
            step = clamp(wanted, RULE.floor, RULE.ceiling).to(scales[0].dtype.element_ty).to(tl.float32)
            stored = tl.where(lost, float("nan"), step)
        tl.store(pointers(scales, outer, inner, down, across), stored, mask=exists)
        tl.store(steps + blocks, step, mask=exists)
        if zeros is not None:
            points = rounded(clamp(tl.div_rn(below, step), 0, 2 * RULE.largest))
            tl.store(pointers(zeros, outer, inner, down, across), points, mask=exists)


@triton.jit(do_not_specialize=["count"])
def find_tensor_scale(
    peaks: tl.tensor, tensor_scale: tl.tensor, count: tl.tensor, RULE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    follow_previous_grid(OVERLAP)
    largest = tl.zeros((4096,), tl.float32)
    for start in range(0, count, 4096):
        places = start + tl.arange(0, 4096)
        largest = tl.maximum(largest, tl.load(peaks + places, mask=places < count, other=0.0))
    found = divided(tl.max(largest, 0, keep_dims=True), RULE.largest * 448)
    tl.store(tensor_scale + tl.arange(0, 1), tl.maximum(found, exactly(2.0**-117, found)))
