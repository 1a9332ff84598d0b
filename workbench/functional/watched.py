"""Whether a call must go through its torch.library op, which would double its host time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..backends.torch_private import is_intercepted

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensors: Iterable[Any]) -> bool:
    """Whether they are real tensors, and neither autograd, the compiler nor a mode is watching."""
    if is_compiling() or is_intercepted():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or (recording and tensor.requires_grad) or tensor.is_neg() or tensor.is_meta:
            return False
    return True


def is_trained(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def refuse_tangents(tensors: Iterable[torch.Tensor]) -> None:
    if not is_compiling() and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise TypeError("an operand has a forward-mode tangent; only reverse-mode gradients are supported")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("quantized tensors and their products have no gradient; detach, or use torch.no_grad()")


def tied(result: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
    """Ties a result to the graph, so that a backward pass fails instead of skipping the sources."""
    needing = [source for source in sources if source is not None and source.requires_grad]
    return _NoGradient.apply(result, *needing) if needing and torch.is_grad_enabled() else result
