"""A layer multiplies by the same weight again and again, so after a first call only the layouts are looked at."""

from typing import Any

import torch

from ..backends.plan import ALIGNMENT
from . import calls


def run(kind: object, x: torch.Tensor, fixed: list[torch.Tensor], *whole_call: Any) -> Any:
    """`fixed` are a product's other operands, in the order of `checks.FIELDS`, less those that it lacks.

    `kind` tells apart all that their layouts do not. `whole_call` is a function and its arguments.
    """
    tensors = [x, *fixed]
    if not calls.is_plain(tensors) or x.layout is not torch.strided or x.is_nested:
        return whole_call[0](*whole_call[1:])
    # An address says nothing of what lies there: the allocator gives a new tensor a freed one's.
    layouts, pointers = [kind], []
    for tensor in tensors:
        pointers.append(pointer := tensor.data_ptr())
        layouts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, pointer % ALIGNMENT
    call = calls.known.get(key := tuple(layouts))
    if call is None:
        calls.last.call = None
        result = whole_call[0](*whole_call[1:])
        ran = calls.last.call
        # Where the weight was dequantized, or the work split, the last launch is not the whole product.
        if ran and ran.is_for(tensors, result):
            calls.remember(key, ran)
        return result
    out = torch.empty(call.shape, dtype=call.dtype, device=call.device)
    tensors.insert(call.out_slot, out)
    pointers.insert(call.out_slot, out.data_ptr())
    call.plan.run(tensors, pointers, (1.0, 1.0))
    calls.last.choice = call.choice
    return out
