"""Lays a model's tensors side by side, so that one product reads them and the model holds no second copy."""

import weakref
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import nn

_stacks: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()  # by member


def immovable(model: nn.Module) -> set[int]:
    """The addresses of tensors that two layers share, or that other processes may."""
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    tensors = [each for _, each in named]
    tied = {address for address, count in Counter(each.data_ptr() for each in tensors).items() if count > 1}
    return tied | {each.data_ptr() for each in tensors if each.is_cpu and each.is_shared()}


def _is_stack_of(whole: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    if len(whole) != sum(map(len, tensors)):
        return False
    return all(
        (each.data_ptr(), each.shape, each.stride(), each.dtype) == (own.data_ptr(), own.shape, own.stride(), own.dtype)
        for each, own in zip(tensors, whole.split([len(each) for each in tensors]), strict=True)
    )


def stacked(tensors: Sequence[Any]) -> Any:
    """One tensor of all their rows, into whose memory they move."""
    if (first := tensors[0]) is None:
        return None
    if (whole := _stacks.get(first.untyped_storage())) is not None and _is_stack_of(whole, tensors):
        return whole
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        whole = torch.cat(list(tensors)).contiguous()
        for each, end in zip(tensors, accumulate(each.nbytes for each in tensors), strict=True):
            # Not a view: safetensors and pickle want a tensor to cover its storage.
            storage = whole.untyped_storage()[end - each.nbytes : end]
            each.data, _stacks[storage] = whole.new_empty(0).set_(storage).view(each.shape), whole
    return whole
