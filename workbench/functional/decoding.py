"""The calls that only the decoder makes. It owns their tensors, so they are not checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..backends.plan import stand_in
from ..core import Problem
from . import dispatch
from .dispatch import Description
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
