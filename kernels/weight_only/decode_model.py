"""How the decode kernel cuts up a problem, and how long that takes. The coefficients come from `fit`, on an H100."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import triton

from workbench.core import Config, Machine, OutOfResources, Problem, Space, Trial, cdiv
from workbench.formats import parse
from workbench.ops.linear import traffic

from ..common import cost_model
from ..common.cost_model import bandwidth_share, soft_max
from .operands import decoding_steps

STEP = 512  # terms of K; half as many of a 16-bit weight
MOST_OCTETS = 20  # of x and the norm's weight, in one thread's registers
MOST_ROWS = 512  # of one block, whose partial sums wait in shared memory


class Cut(NamedTuple):
    blocks: int  # of one matrix
    tiles: int  # of one block
    steps: int  # of one tile
    most_rows: int  # that the block has room for; rounded up, so that most shapes share a binary
    normed_terms: int  # of each row of x in shared memory
    stage_bytes: int
    shared_bytes: int
    per_sm: int  # with room for two, the next kernel's block can set up and prefetch beside this one


def _step(problem: Problem) -> int:
    return STEP if parse(problem.weight).quantized else STEP // 2


def cut_of(problem: Problem, machine: Machine, config: Config) -> Cut:
    halves, tokens = 1 + problem.gated, triton.next_power_of_2(problem.m)
    most_rows = MOST_ROWS // max(1, tokens * halves // 2)
    waves = cdiv(problem.batch * cdiv(problem.n, most_rows), machine.sms)
    tiles = cdiv(cdiv(problem.n, config.block_n), waves * machine.sms // problem.batch)
    most_rows = cdiv(tiles * config.block_n, 64) * 64
    step = _step(problem)
    stage_bytes = config.block_n * halves * step * parse(problem.weight).bits // 8
    shared_bytes = config.warps * (config.stages * (stage_bytes + 16) + 4 * most_rows * halves * tokens)
    if normed_terms := cdiv(problem.k, step) * step * problem.option("normed"):
        shared_bytes += tokens * (2 * normed_terms + 4 * config.warps)
        if cdiv(normed_terms, 8 * 32 * config.warps) * (tokens + 1) > MOST_OCTETS:
            raise OutOfResources(f"the registers of {config.warps} warps cannot hold x to norm it")
    if shared_bytes > (room := machine.shared_bytes_per_block()):
        raise OutOfResources(f"it needs {shared_bytes:,} bytes of shared memory, and a block can have {room:,}")
    fits_twice = shared_bytes <= machine.shared_bytes_per_block(2) and config.warps <= (8 if tokens < 4 else 6)
    fits_twice &= machine.arch == 90  # elsewhere the warps copy, and need the registers for that
    blocks = cdiv(problem.n, tiles * config.block_n)
    return Cut(blocks, tiles, cdiv(problem.k, step), most_rows, normed_terms, stage_bytes, shared_bytes, 1 + fits_twice)


class Coefficients(NamedTuple):
    # Clocks of one scheduler, for a step of 16 rows.
    decoding: float = 62.0  # for each instruction that a pair of codes takes
    product: float = 168.0  # for each two rows of x
    step: float = 155.0  # once, whatever the rows
    lone_warp: float = 0.639  # the share more, with no other warp to fill its stalls
    latency_us: float = 0.515  # of a step's load
    # The rest.
    gbs: float = 3500.0
    backlog: float = 0.0067  # memory is slower when an SM keeps much more than 64 KiB loading
    squeezed: float = 0.0439  # the share more for each 128 rows at work, if shared memory leaves x and the scales no L1
    launch_us: float = 1.61
    alone_us: float = 0.457  # more, if the next grid cannot set up beside this one
    warp_us: float = 0.00276
    sharpness: float = 1.87


FITTED = Coefficients()
MHZ = 1750
ROOMY_BYTES = 194 * 1024
LONG_RUN = 14  # steps


def _step_us(problem: Problem, config: Config, c: Coefficients) -> float:
    """The arithmetic of one step of every warp."""
    strips, scaled = config.block_n * (1 + problem.gated) / 16, parse(problem.weight).block_cols % 128 > 0
    strip = c.decoding * decoding_steps(problem, 0.25, scaled) + c.product * cdiv(problem.m, 2)
    step = c.step + strips * strip * _step(problem) / STEP
    return step * (cdiv(config.warps, 4) + c.lone_warp) / MHZ


def _unsteady(problem: Problem, machine: Machine, config: Config) -> bool:
    """Whether it has a second speed, 20 to 30% lower, into which back-to-back calls fall at random.

    That was measured for long runs, heavy in arithmetic, with room for two blocks on an SM. Probably the blocks drift
    apart, until two of the next grid land on one SM.
    """
    cut = cut_of(problem, machine, config)
    run, memory_us = cdiv(cut.tiles * cut.steps, config.warps), traffic(problem) / FITTED.gbs / 1e3
    return cut.per_sm == 2 and run >= LONG_RUN and run * _step_us(problem, config, FITTED) > 0.7 * memory_us


def microseconds(problem: Problem, machine: Machine, config: Config, c: Coefficients = FITTED) -> float:
    cut, strips = cut_of(problem, machine, config), config.block_n * (1 + problem.gated) / 16
    waves, run = cdiv(problem.batch * cut.blocks, machine.sms), cdiv(cut.tiles * cut.steps, config.warps)
    busy = waves * run * _step_us(problem, config, c)
    waiting = waves * run * c.latency_us / (config.stages - 0.5)
    loading = config.warps * min(run, config.stages) * cut.stage_bytes
    moved = traffic(problem) * (1 + c.backlog * (loading / 2**16) ** 2)
    memory = moved / (c.gbs * bandwidth_share(machine)) / 1e3
    fixed = c.launch_us + c.alone_us * waves * (cut.per_sm == 1) + c.warp_us * config.warps
    squeezed = (cut.per_sm * cut.shared_bytes > ROOMY_BYTES and run > config.stages) * config.warps * strips / 8
    return soft_max(c.sharpness, busy, waiting, memory) * (1 + c.squeezed * squeezed) + fixed


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    left_out = (
        not problem.option("chained") and _unsteady(problem, machine, config) and config not in space(problem, machine)
    )
    return math.inf if left_out else microseconds(problem, machine, config)


def fit(trials: Sequence[Trial]) -> Coefficients:
    ours = [trial for trial in trials if trial.kernel == "cuda_decode"]
    return cost_model.fit(ours, lambda t, c: microseconds(t.problem, t.machine, t.config, c), FITTED, 0.3)


def _rank_in_chain(problem: Problem, machine: Machine, config: Config) -> tuple[int, int, int]:
    """From timing whole models: the smallest tiles, and about 128 KiB of stages, which fill between two kernels."""
    cut, is_narrow = cut_of(problem, machine, config), parse(problem.weight).bits <= 4
    stages = 3 if is_narrow and cut.tiles * cut.steps > 4 * config.warps else 4
    return config.block_n, abs(config.warps - (8 if is_narrow else 4)), abs(config.stages - stages)


@lru_cache(maxsize=256)
def space(problem: Problem, machine: Machine) -> Space:
    times, block_n = {}, [8, 16] if problem.gated else [16, 32]
    for config in Space(block_n=block_n, warps=[4, 8], stages=[2, 3, 4], prefetch=2):
        with suppress(OutOfResources):
            times[config] = microseconds(problem, machine, config)
    if problem.option("chained"):
        return Space.of(
            Config(each, prefetch=0) for each in sorted(times, key=partial(_rank_in_chain, problem, machine))
        )
    if machine.arch != 90:
        return Space.of(Config(each, prefetch=0) for each in sorted(times, key=times.__getitem__))
    # The model knows nothing of prefetching, so the best few are tried with more of it.
    leaders = sorted(times, key=times.__getitem__)[:2]
    times |= {Config(config, prefetch=amount): times[config] for config in leaders for amount in (4, 8)}
    # A final cannot tell a lucky run from a fast kernel, so it is not asked to, where a steady one is about as good.
    steady = {config: time for config, time in times.items() if not _unsteady(problem, machine, config)}
    times = steady if steady and min(steady.values()) < 1.05 * min(times.values()) else times
    return Space.of(sorted(times, key=times.__getitem__))
