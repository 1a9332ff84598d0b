"""The generated product's knobs, and what a problem and a configuration make of them."""

import math
from typing import NamedTuple

from workbench.core import Config, Machine, Problem
from workbench.formats import parse
from workbench.formats.packing import UNIT

from ..common.operands import require
from .generator import Design
from .isa import Isa, supported
from .sources import levels

LONGEST_SEGMENT = 128


class Knobs(NamedTuple):
    tile_m: int
    tile_n: int
    predecode: int
    unroll: int
    block_m: int
    block_n: int
    block_k: int
    prefetch: int
    threads: int
    vector_bits: int


def segment(problem: Problem) -> int:
    """The terms over which no scale changes. It is shortened where that saves padding K."""
    padded_k = problem.k + -problem.k % UNIT
    short = padded_k if padded_k < 8 * LONGEST_SEGMENT else 0
    return math.gcd(LONGEST_SEGMENT, parse(problem.x).block_cols, parse(problem.weight).block_cols, short)


def whole_sums(problem: Problem) -> bool:
    """Whether int32 holds a whole row's sum. If not, each segment's exact sum is scaled and added in fp32."""
    weight = parse(problem.weight)
    fits = problem.k * 128 * 2 ** (weight.bits - 1 + weight.asym) < 2**31
    return parse(problem.x).is_integer and not problem.scaled_along_k and fits


def checked(config: Config, machine: Machine) -> tuple[Isa, Knobs]:
    require(config, vector_bits=supported(machine))
    isa = supported(machine)[config.vector_bits]
    require(config, tile_m=range(1, 17), tile_n=range(isa.lanes, 9 * isa.lanes, isa.lanes))
    require(config, predecode=(0, 1), unroll=(1, 2, 4), prefetch=(0, 1, 2), threads=range(1025))
    require(config, block_m=range(1, 4097), block_n=range(1, 4097), block_k=range(128, 2**16 + 1, 128))
    return isa, Knobs(*(config[knob] for knob in Knobs._fields))


def design(problem: Problem, isa: Isa, knobs: Knobs) -> Design:
    x, weight = parse(problem.x), parse(problem.weight)
    return Design(
        bits=weight.bits,
        asym=weight.asym,
        weight_group=weight.block_cols,
        weight_block_rows=weight.block_rows or 1,  # one scale in all has a stride of 0
        x_group=x.block_cols,
        segment=max(UNIT, segment(problem)),
        spans=max(1, UNIT // segment(problem)),
        levels=levels(weight) if weight.by_table else "",
        integer=x.is_integer,
        whole_sums=whole_sums(problem),
        rows=knobs.tile_m,
        vectors=knobs.tile_n // isa.lanes,
        unroll=knobs.unroll,
        predecode=bool(knobs.predecode),
        prefetch=knobs.prefetch,
    )
