"""A layer of experts for a few tokens, which seldom share one. Nothing is sorted.

Each slot is one matrix of a batch for `cuda_decode`, whose blocks look its expert up. The down product fills its stages
while the gated one still runs. The knobs are that kernel's, for each product.
"""

from dataclasses import replace

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, kernel, scratch
from workbench.formats import parse
from workbench.ops import moe
from workbench.ops.grouped_linear import plain_product
from workbench.ops.moe import MoeArgs

from ..weight_only import decode_model
from ..weight_only.decode import decode_launch
from ..weight_only.operands import aligned, declines_narrow_groups
from .knobs import of_products, paired
from .layer import stacked_axes, summed
from .operands import ON_HOPPER, check_in_place, unaligned

MOST_SLOTS = 32
SHORT_RUN = 3  # steps of a warp
LEAST_DISTINCT = 0.9  # of the slots' experts: one that two slots share is read twice


def _products(problem: Problem) -> list[Problem]:
    traits = {"batch": moe.slots(problem), "options": {"chained": True}}
    gated, down = (plain_product(each, 1, **traits) for each in moe.products(problem))
    return [replace(gated, op="gated_linear"), down]


def _declines(problem: Problem, machine: Machine) -> str:
    slots = moe.slots(problem)
    if slots > MOST_SLOTS or moe.experts_met(problem) < LEAST_DISTINCT * slots:
        return f"cuda_moe_decode takes up to {MOST_SLOTS} slots that seldom share an expert"
    narrow = declines_narrow_groups(problem, machine) if parse(problem.weight).quantized else ""
    return narrow or unaligned(problem)


def _of_product(problem: Problem, machine: Machine) -> Space:
    """A short run needs few stages, and so leaves room for the next grid."""
    default, *others = decode_model.space(problem, machine)
    cut = decode_model.cut_of(problem, machine, default)
    return Space.of(
        [Config(default, stages=2)] * (cut.tiles * cut.steps <= SHORT_RUN * default.warps) + [default, *others]
    )


def _space(problem: Problem, machine: Machine) -> Space:
    return paired(*(_of_product(each, machine) for each in _products(problem)))


@kernel("moe", _space, declines=_declines, priority=40, **ON_HOPPER)
def cuda_moe_decode(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    slots, launches = (problem.m, problem.option("chosen"), 1), list[Launch]()
    inner, values = (scratch((*slots, width), args.x.dtype) for width in (problem.n, problem.k))
    x = args.x[:, None, None].expand(*slots, -1)
    operands = moe.gated_args(problem, args, x, inner), moe.grouped_args(args, "down", inner, values)
    for step, given, knobs in zip(_products(problem), operands, of_products(config), strict=True):
        if not check_in_place(given := stacked_axes(given)):
            raise Refusal("cuda_moe_decode needs weights whose rows lie along K")
        given, before = aligned(given)
        launches += *before, decode_launch(step, given, knobs, args.ids)
    return [*launches, summed(problem, args, values, None)]
