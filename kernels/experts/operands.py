"""Which stacks of weights the CUDA kernels can read. A copy of every expert would cost far more than the product."""

from typing import Any

from workbench.core import Problem, Refusal
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.tma import ALIGNMENT, addressable, check_extents
from ..weight_only.operands import WEIGHTS

FORMATS: dict[str, Any] = {"formats": ("fp16", "bf16", *WEIGHTS), "any_integers": True}


def unaligned(problem: Problem) -> str:
    for terms in (problem.k, problem.n) if problem.op == "moe" else (problem.k,):
        if terms * parse(problem.weight).bits % (8 * ALIGNMENT) or terms * parse(problem.x).bits % (8 * ALIGNMENT):
            return f"rows of {terms} in {problem.x} and {problem.weight} are no multiple of {ALIGNMENT} bytes"
    return ""


def check_in_place(args: LinearArgs) -> bool:
    """Whether the weights' rows lie along K. Unquantized ones may also lie along N."""
    check_extents(args)
    weights = [each for each in (args.weight, args.up) if each is not None]
    if args.order is None and all(addressable(each) is not None for each in weights):
        return True
    if args.weight_scales is None and all(addressable(each.mT) is not None for each in weights):
        return False
    raise Refusal(f"the weights must have no act-order, and rows that start on multiples of {ALIGNMENT} bytes")
