"""Experts on the CPU. A grouped product is one launch of `cpu_gemv` or `cpu_generated`, which reads the counts.

The kernel and its knobs are those of a group with the usual number of rows. A layer sorts its slots by expert, runs
the gated product and then the down one, and adds up each token's slots.
"""

from typing import Any

import torch

from workbench.core import Config, Kernel, Launch, Machine, Problem, Space, kernel, scratch
from workbench.core.kernel import CPU, TABLES
from workbench.formats import parse
from workbench.formats.names import INTEGERS
from workbench.ops import moe
from workbench.ops.grouped_linear import groups_met, plain_product
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs

from ..experts.layer import with_quantized_x
from . import gemv, product, quantizer
from .isa import vector_function, widest
from .sources import described

TRAITS: dict[str, Any] = {
    "formats": ("fp32", "fp16", "bf16", *INTEGERS, TABLES),
    "any_integers": True,
    "archs": (CPU,),
    "needs": "the CPU",
}


def _of_one_group(problem: Problem, machine: Machine) -> tuple[Kernel, Problem]:
    usual = plain_product(problem, max(1, problem.m // groups_met(problem, problem.m)))
    few = plain_product(problem, min(usual.m, 4), options={"chained": True})
    takes_few = (usual.m <= few.m or not parse(problem.weight).quantized) and not gemv.cpu_gemv.refusal(few, machine)
    return (gemv.cpu_gemv, few) if takes_few else (product.cpu_generated, usual)


def _declines(problem: Problem, machine: Machine) -> str:
    inner, usual = _of_one_group(problem, machine)
    return inner.refusal(usual, machine)


def _space(problem: Problem, machine: Machine) -> Space:
    inner, usual = _of_one_group(problem, machine)
    return inner.space(usual, machine)


@kernel("grouped_linear", _space, declines=_declines, **TRAITS)
def cpu_grouped(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    inner, usual = _of_one_group(problem, args.machine)
    shared = {name: each for name in ("x", "x_scales", "out") if (each := getattr(args, name)) is not None}
    rows = {name: each.expand(problem.batch, -1, -1) for name, each in shared.items()}
    biases = {name: each[:, None] for name in ("bias", "up_bias") if (each := getattr(args, name)) is not None}
    if set(config) != set(inner.knobs(usual, args.machine)):  # a bucket's choice may be for the other kernel
        config = next(iter(inner.space(usual, args.machine)))
    return inner.build(usual, args._replace(**rows, **biases), config)


def _moe_declines(problem: Problem, machine: Machine) -> str:
    return next(filter(None, (cpu_grouped.refusal(each, machine) for each in moe.products(problem))), "")


@kernel("moe", lambda problem, machine: _space(moe.products(problem)[0], machine), declines=_moe_declines, **TRAITS)
def cpu_moe(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    slots, dtype = moe.slots(problem), args.x.dtype
    route = vector_function("route", widest(args.machine), {}, {}, "routing.h")
    counts, places = scratch((problem.batch,), torch.int32), scratch((slots,), torch.int64)
    rows, inner = scratch((slots, problem.k), dtype), scratch((slots, problem.n), dtype)
    routing = args.ids, counts, places, problem.m, problem.option("chosen"), problem.k, problem.batch
    first = moe.gated_args(problem, args, rows, inner, counts)
    second = moe.grouped_args(args, "down", inner, rows, counts)
    launches = [Launch(route, (), (*described(args.x, rows, None, None), *routing))]
    for step, given in zip(moe.products(problem), (first, second), strict=True):
        taken, before = with_quantized_x(problem, given, quantizer.cpu_quantizer)
        launches += *before, *cpu_grouped.build(step, taken, config)
    return [*launches, Launch(route, (), (*described(args.out, rows, args.weights, args.residual), *routing))]
