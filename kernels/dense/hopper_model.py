"""Predicts the Hopper kernel's time. That ranks its configurations, and picks the default.

A call takes the longer of its main loop and its memory traffic, plus fixed costs. A step of the main loop
(128 bytes of K) takes as long as the slowest of the units that it passes through. The coefficients come
from `fit`, on an H100.
"""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.core import Config, Machine, Problem, Trial, cdiv
from workbench.formats import parse

from ..common import cost_model
from ..common.cost_model import bandwidth_share, clusters_at_once, soft_max
from ..common.sm90.block import plan_block
from .hopper_knobs import Knobs, tile_of


class Coefficients(NamedTuple):
    # Clocks for each step of the main loop.
    shared_read: float = 1.06  # a line that wgmma reads from shared memory
    shared_write: float = 0.155  # a line that TMA writes there
    l2_line: float = 1.94
    missing_line: float = 0.838  # a line outside the matrix
    issue: float = 57.8
    barrier: float = 4.8  # once a stage
    promote_wait: float = 35.7  # for a strip's sums, before they can be added in fp32
    promote_col: float = 0.56
    scale_step: float = 34.9
    scale_col: float = 7.37
    promote_share: float = 0.164  # of all that, what other warpgroups' work does not hide
    latency: float = 1490.0  # of a load, hidden by the stages in flight
    multicast: float = 50.3
    power: float = 0.166  # a line from L2 costs energy, and so clock speed
    # Clocks for each tile.
    tile: float = 743.0
    output: float = 0.0655  # an element
    swapped_output: float = 0.00997
    unaligned_output: float = 0.205
    # The rest.
    mhz: float = 1690.0
    gbs: float = 3130.0
    reread: float = 0.196  # what reading an operand again costs, against reading it first
    short_burst: float = 0.0716  # memory is slower in bursts of one line than of two
    crowding: float = 0.0633  # small blocks may land on one SM while another stays empty
    launch_us: float = 1.52
    alone_us: float = 0.307  # more, if the next grid cannot set up beside this one
    cluster_sum_us: float = 0.604
    cluster_sum_us_per_kib: float = 0.0329
    workspace_us: float = 2.27
    workspace_us_per_mib: float = 0.447
    sharpness: float = 4.04  # how nearly the larger of two times hides the smaller


FITTED = Coefficients()


def microseconds(problem: Problem, machine: Machine, knobs: Knobs, c: Coefficients = FITTED) -> float:
    m, n, k = problem.mnk
    block_m, block_n, block_k, stages, swap, cluster_m, cluster_n, cluster_k, split_k = knobs
    tile = tile_of(problem, block_m, block_n, swap, split_k > 1)._replace(cols_k_major=True)
    rows, cols, out_width, width = tile.rows, tile.cols, tile.out_width, parse(problem.x).bits // 8
    block = plan_block(tile, stages, block_k * width)
    if problem.gated:
        n, block_n = 2 * n, 2 * block_n
    tiles_m, tiles_n = cdiv(m, block_m * cluster_m) * cluster_m, cdiv(n, block_n * cluster_n) * cluster_n
    tiles = problem.batch * tiles_m * tiles_n * cluster_k * split_k
    cluster = cluster_m * cluster_n * cluster_k
    waves = cdiv(tiles // cluster, clusters_at_once(cluster, machine.sms))
    together = min(block.per_sm, waves)  # blocks on one SM hide each other's waits
    steps_per_stage = block_k * width // 128
    steps = cdiv(cdiv(k, block_k), cluster_k * split_k) * steps_per_stage

    lines = min(block_m, m) / cluster_n + min(block_n, n) / cluster_m
    missing = (tiles_m * block_m - m) * (tiles_m * cluster_n > 1) / cluster_n
    missing = max(missing, (tiles_n * block_n - n) * (tiles_n * cluster_m > 1) / cluster_m)
    promotion = tile.promoted * (c.promote_wait + c.promote_col * cols) + problem.scaled_along_k * (
        c.scale_step + c.scale_col * cols * swap
    )
    units = (
        rows * cols / 32,
        c.shared_read * rows / 64 * (64 + cols) + c.shared_write * (min(block_m, m) + min(block_n, n)),
        c.l2_line * lines + c.missing_line * missing / waves,
        (c.issue + c.barrier / steps_per_stage + rows / 64 / block.consumers * (cols * 2 + promotion)) / together,
        c.latency / ((stages - 1) * steps_per_stage * together),
    )
    step = soft_max(8, *units) + c.power * lines + c.multicast * (cluster_m * cluster_n > 1)
    step += c.promote_share * promotion * rows / 64
    per_output = c.output * out_width / 2 + c.swapped_output * swap + c.unaligned_output * (n % 8 > 0 and split_k == 1)
    busy = waves * (steps * step + (c.tile + rows * tile.out_cols * per_output) / together) / c.mhz
    busy *= 1 + c.crowding * (block.per_sm > 1)

    # An operand that several clusters read is, in part, fetched by both halves of L2.
    x_again, weight_again = m * (1 - cluster_n / tiles_n), n * (1 - cluster_m / tiles_m)
    operands = problem.batch * ((m + n) * k * width + m * problem.n * parse(problem.out).bits // 8)
    gbs = c.gbs * bandwidth_share(machine)
    reread = problem.batch * (x_again + weight_again) * k * width
    memory = (operands * (1 + c.short_burst / steps_per_stage) + c.reread * reread) / gbs / 1e3
    fixed = c.launch_us + c.alone_us * (block.per_sm == 1)
    if cluster_k > 1:
        fixed += waves / together * (c.cluster_sum_us + c.cluster_sum_us_per_kib * rows * cols / 256)
    if split_k > 1:
        fixed += c.workspace_us + c.workspace_us_per_mib * problem.batch * m * n * split_k / 2**18
    return soft_max(c.sharpness, busy, memory) + fixed


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return microseconds(problem, machine, Knobs.of(config))


def fit(trials: Sequence[Trial]) -> Coefficients:
    ours = [trial for trial in trials if trial.kernel == "cuda_hopper"]
    return cost_model.fit(ours, lambda t, c: microseconds(t.problem, t.machine, Knobs.of(t.config), c), FITTED, 0.8)
