"""What every public call shares: the cache of prepared calls, and whether the dispatcher can be skipped."""

import threading
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from ..tuning import choice
from ..tuning.choice import Choice

MAX_KNOWN = 4096
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Prepared = TypeVar("Prepared")

known: dict[tuple[Any, ...], Any] = {}  # by the layout of a call's tensors, and its options
last = threading.local()
choice.on_change.append(known.clear)


def remember(key: tuple[Any, ...], prepared: Prepared) -> Prepared:
    if len(known) >= MAX_KNOWN:
        known.clear()
    known[key] = prepared
    return prepared


def last_choice() -> Choice | None:
    """The kernel and configuration that this thread's latest call ran, and why they were chosen."""
    return getattr(last, "choice", None)


def refuse_tangents(tensors: Sequence[Any]) -> None:
    if not torch.compiler.is_compiling() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise TypeError("an operand has a forward-mode tangent; only reverse-mode gradients are supported")


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether nothing is watching this call. The dispatcher would double its host time."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or (recording and tensor.requires_grad) or tensor.is_neg()
        ):
            return False
    return tensors[0] is not None and not tensors[0].is_meta
