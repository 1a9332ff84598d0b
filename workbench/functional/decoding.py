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


def normed_product(product: Product, weight: torch.Tensor, eps: float) -> Callable[[], object] | None:
    """The product of a normed x into its `out`, as one call. None unless a kernel of ours takes that."""
    tensors = product.tensors() | {"norm_weight": weight}

    def described() -> Description:
        plain = describe(product, product.tensors(), check_linear if product.up is None else check_gated)
        assert plain.problem
        stand_ins = plain.stand_ins | {"norm_weight": stand_in(weight)}
        args = plain.args._replace(norm_weight=stand_ins["norm_weight"], norm_eps=eps)
        return Description(stand_ins, replace(plain.problem, options={"normed": True}), args)

    call = dispatch.prepare((eps, product.settings()), tensors, described)
    return partial(call.run, tensors, (1.0, 1.0)) if call.choice.ours else None
