"""Predicts the mixed kernel's time. That ranks its configurations, and picks the default.

As for the dense kernel, a call takes the longer of its main loop and its memory traffic, plus fixed costs. A step of
the main loop is 16 terms of K. The coefficients come from `fit`, on an H100.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.core import Config, Machine, Problem, Trial, cdiv
from workbench.formats import parse
from workbench.ops.linear import traffic

from ..common import cost_model
from ..common.cost_model import bandwidth_share, clusters_at_once, soft_max
from .mixed_block import Knobs, plan_block, promoted, strips
from .operands import decoding_steps, is_grouped


class Coefficients(NamedTuple):
    # Clocks for each step of a strip of 64 rows.
    decoding: float = 3.87  # for each instruction that a pair of codes takes
    issue: float = 10.5
    group: float = 38.5  # for each new scale and zero point
    words: float = 10.3  # more for 3 bits, which are read word by word
    interference: float = 0.215  # for each row of x: the tensor cores take the registers' ports from the decoding
    lone_warpgroup: float = 1.85  # the stalls that only another warpgroup can fill
    # Clocks for each step of a block.
    barrier: float = 24.7  # once a stage
    l2_byte: float = 0.00168
    latency: float = 1540.0  # of a load, hidden by the stages in flight
    power: float = 0.00152  # a byte from L2 costs energy, and so clock speed
    multicast: float = 4.96
    # Clocks for each tile.
    tile: float = 950.0
    output: float = 0.146  # an element
    # The rest.
    mhz: float = 1950.0
    gbs: float = 3050.0
    reread: float = 0.0173  # what a byte of x from L2 costs, against one from memory
    short_burst: float = 7.28  # in bytes: memory is slower in short lines
    backlog: float = 0.0117  # and slower when an SM keeps much more than 64 KiB loading
    crowding: float = 0.113  # blocks that could share an SM may land on one while another stays empty
    cluster_crowding: float = 0.00312  # more so in large clusters
    launch_us: float = 0.13
    alone_us: float = 0.66  # more, if the next grid cannot set up beside this one
    cluster_sum_us: float = 1.1
    cluster_sum_us_per_kib: float = 0.017
    overlap: float = 3.19  # how nearly the slowest unit hides the others, within a step
    sharpness: float = 3.66  # and the same for the main loop and memory


FITTED = Coefficients()
FOR_W4A8 = FITTED._replace(latency=770.0, backlog=0.03, alone_us=0.2, cluster_sum_us=2.0)  # from sweeps up to M = 256
CHAINED_ALONE_US = 1.5  # from timing whole models


def microseconds(problem: Problem, machine: Machine, knobs: Knobs, given: Coefficients | None = None) -> float:
    c = given or (FOR_W4A8 if problem.w4a8 else FITTED)
    (m, n, k), form = problem.mnk, parse(problem.weight)
    bits, x_bytes = form.bits, parse(problem.x).bits // 8
    block_m, block_n, block_k, stages, warpgroups, cluster_n, cluster_k, _ = knobs
    per_sm, own = plan_block(problem, knobs).per_sm, strips(problem, knobs)
    tiles_m, tiles_n, count = cdiv(m, block_m), cdiv(n, block_n * cluster_n), own * warpgroups
    waves = cdiv(problem.batch * tiles_m * tiles_n, clusters_at_once(cluster_n * cluster_k, machine.sms))
    together = min(per_sm, waves)
    steps = cdiv(cdiv(k, block_k), cluster_k) * block_k // 16

    scaled = is_grouped(problem) and not promoted(problem, knobs)
    issue = c.issue + c.decoding * decoding_steps(problem, 1, scaled) + c.interference * block_m
    span = max(32, math.gcd(form.block_cols, block_k))
    if problem.w4a8:  # half the products, and the sums' promotion
        issue += block_m * ((1 + parse(problem.x).is_integer) * 8 / min(span, 128) - c.interference / 2)
    issue += c.group * is_grouped(problem) * (1 + form.asym) * 16 / span + c.words * (bits == 3)
    loaded = 16 * x_bytes * min(block_m, m) / cluster_n + count * 128 * bits
    alone = own * (issue + c.lone_warpgroup) + c.barrier * 16 / block_k
    units = (
        count * block_m * x_bytes / 4,
        count * issue + warpgroups * c.barrier * 16 / block_k,
        alone / together,
        c.l2_byte * loaded,
        c.latency * 16 / ((stages - 1) * block_k * together),
    )
    step = soft_max(c.overlap, *units) + c.power * loaded + c.multicast * (cluster_n > 1)
    busy = waves * (steps * step + (c.tile + c.output * block_m * block_n) / together) / c.mhz
    busy *= 1 + (per_sm > waves) * (c.crowding + c.cluster_crowding * (cluster_k > 3)) / waves

    reread = problem.batch * x_bytes * m * k * (tiles_n - 1) + (tiles_m - 1) * problem.batch * n * k * bits / 8
    moved = traffic(problem) * (1 + c.short_burst * 8 / (block_k * bits)) + c.reread * reread
    loading = together * min(stages * block_k, 16 * steps) * count * 8 * bits
    memory = (1 + c.backlog * (loading / 2**16) ** 2) * moved / (c.gbs * bandwidth_share(machine)) / 1e3
    fixed = c.launch_us + c.alone_us * (per_sm <= waves)
    if cluster_k > 1:
        fixed += waves / together * (c.cluster_sum_us + c.cluster_sum_us_per_kib * count * block_m / 4)
    if problem.option("chained"):
        # The next kernel starts only as this one's blocks leave, and with one on each SM they leave together.
        fixed += CHAINED_ALONE_US * (waves == 1)
        # A spread grid has no slot to spare, and large clusters waste some: those that are left over run afterwards.
        blocks = problem.batch * tiles_m * tiles_n * cluster_k
        busy *= 2 if cluster_k > 3 and blocks > 0.9 * cdiv(blocks, machine.sms) * machine.sms else 1
    return soft_max(c.sharpness, busy, memory) + fixed


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return microseconds(problem, machine, Knobs.of(config))


def fit(trials: Sequence[Trial]) -> Coefficients:
    ours = [trial for trial in trials if trial.kernel == "cuda_mixed" and not trial.problem.w4a8]
    return cost_model.fit(ours, lambda t, c: microseconds(t.problem, t.machine, Knobs.of(t.config), c), FITTED, 0.3)
