"""Quantizes to any element, with any type of scale, to nearest or stochastically; and packs the codes.

One launch finds the blocks' scales, and a second encodes. A second level of scales takes two more before those.

tile   the values that a program holds at once
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, cdiv, scratch
from workbench.core.kernel import ANY_FORMAT
from workbench.formats import Format, packing
from workbench.formats.codebooks import Codebook
from workbench.formats.reference import CEILINGS
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import grid, matrices, require
from ..common.triton_parts import follow_previous_grid, pointers
from .elements import encode, encoding, exactly, neighbours
from .scale_rules import INFINITY, find_scales, find_tensor_scale, rule_of
from .shared import quantizer, with_batch_axes


@dataclass(frozen=True)
class Storage:
    block_rows: int
    block_cols: int
    raised: int  # a symmetric integer's zero point
    flipped: int  # the bits by which signed bytes differ from raised ones
    nan_code: int | None
    ceiling: float
    places: tuple[int, ...]  # for each bit of a code: byte j says where, among a lane's bytes, that of code j goes


def _storage(form: Format, dtype: torch.dtype) -> Storage:
    places = [0] * form.bits
    for code, fields in enumerate(packing.fields(form.bits)):
        for word, start, width, place in fields:
            for bit in range(width):
                places[place + bit] |= 8 * word + start + bit << 8 * code
    raised, blocks = packing.offset(form.bits, form.dtype), (form.block_rows, form.block_cols)
    ceiling = math.inf if form.is_plain_byte else CEILINGS[dtype]
    return Storage(*blocks, raised, raised * (form.bits == 8), form.element.nan_code, ceiling, tuple(places))


@triton.jit(do_not_specialize=["counts"])
def encode_blocks(
    x: tl.tuple, out: tl.tuple, steps: tl.tuple, zeros: tl.tuple, draws: tl.tuple, sizes: tl.tuple, counts: tl.tuple,
    ROWS: tl.constexpr, UNITS: tl.constexpr, ELEMENT: tl.constexpr, STORAGE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one byte of each of a unit's words, and holds the codes 4j + b: see formats/packing.py."""
    m, k, inner_batch, row_bytes = sizes
    tiles_down, tiles_across = counts
    tile, matrix = tl.program_id(0), tl.program_id(0) // tiles_across // tiles_down
    outer, inner = matrix // inner_batch, matrix % inner_batch
    rows = (tile // tiles_across % tiles_down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = (tile % tiles_across).to(tl.int64) * UNITS
    terms = first * 32 + tl.arange(0, UNITS * 32)[None, :]
    inside = (rows < m) & (terms < k)
    down, across = rows // max(STORAGE.block_rows, 1), terms // max(STORAGE.block_cols, 1)
    follow_previous_grid(OVERLAP)

    values = tl.load(pointers(x, outer, inner, rows, terms), mask=inside, other=0.0).to(tl.float32)
    step = tl.load(pointers(steps, outer, inner, down, across), mask=inside, other=1.0)
    exact = tl.div_rn(values, step)
    scaled = tl.where(exact == exact, exact, 0.0)
    if draws is not None:
        below, above = neighbours(scaled, ELEMENT)
        draw = tl.load(pointers(draws, outer, inner, rows, terms), mask=inside, other=0.0)
        scaled = tl.where(draw * (above - below) < exact - below, above, below)
    # Only where a code might stand for more than x's dtype can hold.
    if tl.max(step) * (2 * ELEMENT.largest + 2) > STORAGE.ceiling:
        most = tl.div_rn(exactly(STORAGE.ceiling, step), step)
        tiny = exactly(2.0**-126, step)
        least, most = neighbours(-most, ELEMENT)[1] - tiny, neighbours(most, ELEMENT)[0] + tiny
        scaled = tl.minimum(tl.maximum(scaled, least), most)
    if zeros is None:
        codes = encode(scaled, STORAGE.raised, ELEMENT) ^ STORAGE.flipped
    else:
        codes = encode(scaled, tl.load(pointers(zeros, outer, inner, down, across), mask=inside).to(tl.int32), ELEMENT)
    if STORAGE.nan_code is not None:
        codes = tl.where(tl.abs(values) < INFINITY, codes, STORAGE.nan_code)

    codes = tl.reshape(tl.where(inside, codes, 0), (ROWS, UNITS, 8, 4)).to(tl.int64)
    eight, four = tl.arange(0, 8)[None, None, :, None], tl.arange(0, 4)[None, None, None, :]
    lanes = tl.zeros_like(codes)
    for bit in tl.static_range(len(STORAGE.places)):
        lanes |= (codes >> bit & 1) << (tl.full(eight.shape, STORAGE.places[bit], tl.int64) >> 8 * eight & 63)
    packed = tl.sum(lanes, 2, keep_dims=True) >> 8 * eight
    places = ((first + tl.arange(0, UNITS)[None, :, None, None]) * ELEMENT.bits + eight) * 4 + four
    lines = rows[:, :, None, None]
    stored = (lines < m) & (eight < ELEMENT.bits) & (places < row_bytes)
    tl.store(pointers(out, outer, inner, lines, places), packed.to(tl.uint8), mask=stored)


def _declines(problem: Problem, machine: Machine) -> str:
    if (form := format_of(problem)).per_tensor:
        return "a program reads whole blocks, and a whole tensor is too much for one"
    return "" if encoding(form.element) else f"it does not know how {form.element.label} rounds"


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _scale_launches(form: Format, a: ScalingArgs, steps: torch.Tensor, tile: int) -> list[Launch]:
    (_, inner, m, k), count, overlap = a.x.shape, steps.numel(), a.machine.arch >= 90
    height, width = min(form.block_rows or m, m), min(form.block_cols or k, k)
    terms = min(triton.next_power_of_2(width), tile)
    blocks = min(tile // terms, triton.next_power_of_2(count))
    programs, geometry = cdiv(count, blocks), ((m, k, inner, height, width), (count, *steps.shape[-2:]))
    fixed = {"RULE": rule_of(form, a.options, may_clip=a.draws is None), "OVERLAP": overlap}

    def launch(peaks: torch.Tensor | None) -> Launch:
        values = *map(matrices, (a.x, _as_bits(a.scales), a.zeros)), steps, peaks, a.tensor_scale, *geometry
        return Launch(find_scales, grid(programs), values, fixed | {"BLOCKS": blocks, "TERMS": terms}, overlap=overlap)

    if a.tensor_scale is None or a.is_tensor_scale_given:
        return [launch(None)]
    peaks = scratch((programs,), torch.float32)
    total = Launch(find_tensor_scale, (1,), (peaks, a.tensor_scale, programs), fixed, overlap=overlap)
    return [launch(peaks), total, launch(None)]


def _space(problem: Problem, machine: Machine) -> Space:
    """A long codebook is a long chain of comparisons for each value, which takes its time to compile."""
    form = format_of(problem)
    return Space(tile=[128] if isinstance(form.element, Codebook) and form.bits > 5 else [1024, 2048, 4096])


@quantizer("quantize", _space, formats=(ANY_FORMAT,), priority=5, declines=_declines)
def triton_any_format(problem: Problem, args: ScalingArgs, config: Config) -> list[Launch]:
    require(config, tile=[2**power for power in range(7, 14)])
    if args.given is not None or args.options.saturate_infinity:
        raise Refusal("triton_any_format finds the scales itself, and does not saturate infinity")
    form, a, overlap = format_of(problem), with_batch_axes(args), args.machine.arch >= 90
    (outer, inner, m, k), steps = a.x.shape, scratch(a.scales.shape, torch.float32)
    units = min(triton.next_power_of_2(cdiv(k, 32)), config.tile // 32)
    rows = min(triton.next_power_of_2(m), config.tile // (32 * units))
    counts = cdiv(m, rows), cdiv(k, 32 * units)
    values = *map(matrices, (a.x, _as_bits(a.out), steps, a.zeros, a.draws)), (m, k, inner, a.out.shape[-1]), counts
    fixed = {"ROWS": rows, "UNITS": units, "ELEMENT": encoding(form.element), "STORAGE": _storage(form, a.x.dtype)}
    programs = grid(outer * inner * math.prod(counts))
    encoded = Launch(encode_blocks, programs, values, fixed | {"OVERLAP": overlap}, overlap=overlap)
    return [*_scale_launches(form, a, steps, config.tile), encoded]
