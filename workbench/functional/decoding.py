"""The calls that only the decoder makes. It owns their tensors, so they are not checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..backends.plan import stand_in
from ..core import Problem
from ..core.machine import machine_of
from ..formats import STORAGE_NAMES
from ..ops.moe import MoeArgs
from ..ops.rms_norm import NormArgs
from . import dispatch
from .dispatch import Description
from .experts import MOE_NAMES, is_one_op, moe_problem, parts_of
from .grouped import by_name, for_each_group
from .product import Product, describe
from .product_checks import check_gated, check_linear


def run_op(problem: Problem, args: Any) -> None:
    """`args` are the op's own, of real tensors and with the outputs."""
    tensors = {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}

    def described() -> Description:
        stand_ins = {name: stand_in(tensor) for name, tensor in tensors.items()}
        return Description(stand_ins, problem, args._replace(**stand_ins))

    numbers = [value for value in args if not isinstance(value, torch.Tensor)]
    dispatch.prepare((problem, *numbers), tensors, described).run(tensors)


def chained_product(
    product: Product, norm_weight: torch.Tensor | None = None, eps: float = 0.0
) -> Callable[[], object] | None:
    """A step of a model into its `out`, with any norm of x, as one call. None unless a kernel of ours takes that."""
    norm = {} if norm_weight is None else {"norm_weight": norm_weight}

    def described() -> Description:
        plain = describe(product, product.tensors(), check_linear if product.up is None else check_gated)
        assert plain.problem
        more = {name: stand_in(each) for name, each in norm.items()}
        problem = replace(plain.problem, options={"chained": True, "normed": bool(norm)})
        return Description(plain.stand_ins | more, problem, plain.args._replace(**more, norm_eps=eps))

    call = dispatch.prepare((eps, product.settings()), tensors := product.tensors() | norm, described)
    return partial(call.run, tensors, (1.0, 1.0)) if call.choice.ours else None


def norm_in_place(x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    problem = Problem(len(x), k=x.shape[1], x=STORAGE_NAMES[x.dtype], op="rms_norm", device=x.device.type)
    run_op(problem, NormArgs(x, x, eps, machine_of(str(x.device)), weight))


def experts_onto(
    stream: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, **given: Any
) -> Callable[[], object] | None:
    """stream += moe(x, ...), if that is one op. Gate and up may have an axis of their own."""
    gate_up, down, x_format = given["gate_up"], given["down"], given["x_format"]
    if not is_one_op(gate_up, down, x_format):
        return None
    parts = [x, ids, weights, *parts_of(gate_up, given["gate_up_bias"]), *parts_of(down, given["down_bias"])]
    problem = moe_problem(parts, getattr(down, "format", ""), x_format, given["activation"])
    args = MoeArgs(
        **for_each_group(by_name(MOE_NAMES, parts), problem.batch), out=stream, machine=machine_of(str(x.device))
    )
    return partial(run_op, replace(problem, residual=True), args._replace(residual=stream))
