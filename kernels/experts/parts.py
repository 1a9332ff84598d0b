"""The scheduler and the epilogue of a grouped product, in either shell, and the problems that they take."""

from workbench.core import Machine, Problem, Refusal, Tiling, cdiv
from workbench.formats import parse
from workbench.ops import moe
from workbench.ops.grouped_linear import groups_met
from workbench.ops.linear import LinearArgs

from ..common.operands import check_chip, check_whole_sums, matrices, type_name
from ..common.tiles.parts import Part, check_scales
from ..common.tma import storable
from ..weight_only.operands import declines_narrow
from .layer import too_many
from .operands import unaligned
from .sort import Sorted

MOST_GROUPS = 1024  # that one warp counts
NEARLY_ALL = 0.9


def declines(problem: Problem, machine: Machine) -> str:
    if problem.batch > MOST_GROUPS or max(problem.n, problem.k) >= 2**28:
        return f"it takes up to {MOST_GROUPS} groups, of fewer than 2²⁸ rows and terms"
    if problem.weight_only:
        return declines_narrow(problem, machine) or unaligned(problem) or too_many(problem)
    of_formats = check_scales(problem) or check_chip(problem, machine) or check_whole_sums(problem)
    return of_formats or unaligned(problem) or too_many(problem)


def layer_declines(problem: Problem, machine: Machine) -> str:
    return next(filter(None, (declines(each, machine) for each in moe.products(problem))), "")


def ragged_epilogue(a: LinearArgs, block_m: int, interleaves: bool = False) -> Part:
    """ragged_epilogue.cuh."""
    if type_name(a.bias) != type_name(a.up_bias if a.up is not None else a.bias):
        raise Refusal("the biases of gate and up differ in dtype")
    tensors = {name: each.mT for name in ("out", "bias", "up_bias") if (each := getattr(a, name)) is not None}
    in_vectors = a.out.element_size() == 2 and block_m > 8 and storable(a.out) is not None
    macros = {"OUT": type_name(a.out), "BIAS": type_name(a.bias), "BIASED": a.bias is not None}
    macros |= {"IN_VECTORS": in_vectors and not interleaves, "INTERLEAVES_OUT": interleaves}
    macros |= {"GATED": a.up is not None, "ACTIVATION": a.activation or "none"}
    return Part({name: matrices(each) for name, each in tensors.items()}, macros)


def grouped_scheduler(problem: Problem, a: LinearArgs, col_step: int, slots: Sorted | None) -> Part:
    """grouped_scheduler.cuh. The counts are settled unless the sort may still be running when the grid starts."""
    gated, guesses = a.up is not None, groups_met(problem, problem.m) > NEARLY_ALL * problem.batch
    params = {"counts": a.counts, "cols": problem.m, "guesses": guesses}
    macros = {"GROUPS": problem.batch, "FILLS": slots is None, "COL_STEP": col_step}
    macros["SETTLED"] = slots is not None and (not gated or a.x_scales is not None)
    return Part(params | {"tickets": slots and slots.tickets[int(gated) :]}, macros)


def grouped_tiling(problem: Problem, tile: tuple[int, ...], col_step: int, stage_weight_bytes: int) -> Tiling:
    """With the rows spread evenly."""
    (m, n, k), (block_m, block_n, block_k), met = problem.mnk, tile, groups_met(problem, problem.m)
    down, across = cdiv(n, block_n), met * cdiv(m, met * block_m)
    step_bytes = across * stage_weight_bytes + m * block_k * parse(problem.x).bits // 8
    area = (m + met * col_step / 2) * down * block_n
    return Tiling(down * across, 1 - m * n / area, down * cdiv(k, block_k) * step_bytes)
