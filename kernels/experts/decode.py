"""A layer of experts for a few tokens, which seldom share one. Nothing is sorted.

Each slot is one matrix of a batch for `cuda_decode`, whose blocks look its expert up. The down product fills its stages
while the gated one still runs, and its blocks take all of a token's slots, which they add up. The knobs are that
kernel's, for each product.
"""

from contextlib import suppress
from dataclasses import replace

from workbench.core import Config, Launch, Machine, OutOfResources, Problem, Refusal, Space, cdiv, kernel, scratch
from workbench.formats import parse
from workbench.ops import moe
from workbench.ops.grouped_linear import plain_product
from workbench.ops.moe import MoeArgs

from ..weight_only import decode_model
from ..weight_only.decode import MOST_WARPS, decode_launch
from ..weight_only.operands import aligned, declines_narrow
from .knobs import of_products, paired
from .layer import stacked_axes
from .operands import FORMATS, check_in_place, unaligned

MOST_SLOTS = 32
SHORT_RUN = 3  # steps of a warp
LEAST_DISTINCT = 0.9  # of the slots' experts: one that two slots share is read twice


def _products(problem: Problem) -> list[Problem]:
    gated, down = (plain_product(each, 1, options={"chained": True}) for each in moe.products(problem))
    return [replace(gated, op="gated_linear", batch=moe.slots(problem)), replace(down, batch=problem.m)]


def _declines(problem: Problem, machine: Machine) -> str:
    slots = moe.slots(problem)
    if slots > MOST_SLOTS or problem.option("chosen") > MOST_WARPS or moe.experts_met(problem) < LEAST_DISTINCT * slots:
        return f"cuda_moe_decode takes up to {MOST_SLOTS} slots, {MOST_WARPS} of a token, that seldom share an expert"
    if not _of_product(_products(problem)[1], machine, problem.option("chosen")):
        return "cuda_moe_decode has no room for a warp's stages for each of a token's slots"
    narrow = declines_narrow(problem, machine) if parse(problem.weight).quantized else ""
    return narrow or unaligned(problem)


def _of_product(problem: Problem, machine: Machine, slots: int) -> Space:
    """A block's `slots` share its warps evenly. A short run needs few stages, and leaves room for the next grid."""
    found: list[Config] = []
    for each in decode_model.space(problem, machine):
        with suppress(OutOfResources):
            config = Config(each, warps=cdiv(each.warps, slots) * slots)
            cut = decode_model.cut_of(problem, machine, config)
            is_short = not found and slots * cut.tiles * cut.steps <= SHORT_RUN * config.warps
            found += [Config(config, stages=2)] * is_short + [config]
    return Space.of(dict.fromkeys(found))


def _space(problem: Problem, machine: Machine) -> Space:
    gated, down = _products(problem)
    return paired(_of_product(gated, machine, 1), _of_product(down, machine, problem.option("chosen")))


@kernel(
    "moe", _space, declines=_declines, priority=40, archs=range(80, 1000), needs="a GPU of sm_80 or later", **FORMATS
)
def cuda_moe_decode(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    slots, launches = (problem.m, problem.option("chosen"), 1), list[Launch]()
    x, inner = args.x[:, None, None].expand(*slots, -1), scratch((*slots, problem.n), args.x.dtype)
    out, residual = args.out[:, None, None], None if args.residual is None else args.residual[:, None, None]
    operands = (
        moe.gated_args(problem, args, x, inner),
        moe.grouped_args(args, "down", inner, out)._replace(residual=residual),
    )
    for step, given, knobs in zip(_products(problem), operands, of_products(config), strict=True):
        if not check_in_place(given := stacked_axes(given)):
            raise Refusal("cuda_moe_decode needs weights whose rows lie along K")
        given, before = aligned(given)
        weights = None if step.gated else args.weights[None, None]
        launches += *before, decode_launch(step, given, knobs, args.ids, weights)
    return launches
