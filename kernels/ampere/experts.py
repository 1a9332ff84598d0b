"""Experts on this shell. The knobs are those of products.py, but for split_k. A layer has them for each product."""

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, cdiv, kernel
from workbench.ops import moe
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs

from ..experts.knobs import of_products, paired
from ..experts.layer import layer, stacked_axes
from ..experts.operands import FORMATS, check_in_place
from ..experts.parts import declines, grouped_scheduler, grouped_tiling, layer_declines, ragged_epilogue
from ..experts.sort import Sorted, cuda_sort
from ..quantize.groups import cuda_groups
from ..weight_only.operands import realigned
from .block import checked, weight_bytes
from .launch import ampere_launch
from .model import space
from .products import CHIPS


def _product(problem: Problem, args: LinearArgs, config: Config, slots: Sorted | None = None) -> list[Launch]:
    knobs, m = checked(problem, gated := args.up is not None, config), problem.m
    if not check_in_place(a := stacked_axes(args)):
        raise Refusal("it needs weights whose rows lie along K")
    a, before = realigned(a, "x")
    epilogue, col_step = ragged_epilogue(a, knobs.block_m), min(knobs.block_m, 16)
    product = ampere_launch(
        problem,
        a,
        knobs,
        epilogue._replace(macros={**epilogue.macros, "UNSWAPS": False}),
        units=(cdiv(problem.n, knobs.block_n), min(m, m // knobs.block_m + problem.batch + (slots is None))),  # at most
        tiling=grouped_tiling(problem, knobs[:3], col_step, weight_bytes(problem, gated, knobs)),
        scheduler=grouped_scheduler(problem, a, col_step, slots),
        tokens=slots.tokens if slots and gated else None,
    )
    return [*before, product]


def _grouped_space(problem: Problem, machine: Machine) -> Space:
    return space(problem, machine, False)


@kernel("grouped_linear", _grouped_space, declines=declines, priority=30, **FORMATS, **CHIPS)
def cuda_ampere_grouped(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return _product(problem, args, config)


def _moe_space(problem: Problem, machine: Machine) -> Space:
    gated, down = moe.products(problem)
    return paired(space(gated, machine, True), space(down, machine, False))


@kernel("moe", _moe_space, declines=layer_declines, priority=30, **FORMATS, **CHIPS)
def cuda_ampere_moe(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    def product(step: Problem, given: LinearArgs, slots: Sorted) -> list[Launch]:
        return _product(step, given, of_products(config)[given.up is None], slots)

    return layer(problem, args, cuda_sort, cuda_groups, product)
