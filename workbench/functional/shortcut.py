"""A layer multiplies by the same weight again and again, so after a first call only x has to be looked at."""

from typing import Any

import torch

from ..backends.plan import ALIGNMENT
from . import calls


class Shortcut:
    """`fixed` are a product's other operands, in the order of `checks.FIELDS`, less those that it lacks."""

    def __init__(self) -> None:
        self._seen: tuple[list[int], str] = [], ""

    def _key(self, kind: object, x: torch.Tensor, fixed: list[torch.Tensor], pointers: list[int]) -> tuple[Any, ...]:
        seen, layouts = self._seen
        if pointers != seen:
            layouts = repr([(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT) for t in fixed])
            self._seen = pointers, layouts
        return kind, layouts, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT

    def run(self, kind: object, x: torch.Tensor, fixed: list[torch.Tensor], *whole_call: Any) -> Any:
        """`kind` tells apart all that the layouts do not. `whole_call` is a function and its arguments."""
        tensors = [x, *fixed]
        if not calls.is_plain(tensors) or x.layout is not torch.strided or x.is_nested:
            return whole_call[0](*whole_call[1:])
        pointers = [each.data_ptr() for each in fixed]
        call = calls.known.get(key := self._key(kind, x, fixed, pointers))
        if call is None:
            calls.last.call = None
            result = whole_call[0](*whole_call[1:])
            ran = calls.last.call
            # Where the weight was dequantized, or the work split, the last launch is not the whole product.
            if ran and ran.is_for(tensors, result):
                calls.remember(key, ran)
            return result
        out = torch.empty(call.shape, dtype=call.dtype, device=call.device)
        pointers = [x.data_ptr(), *pointers]
        tensors.insert(call.out_slot, out)
        pointers.insert(call.out_slot, out.data_ptr())
        call.plan.run(tensors, pointers, (1.0, 1.0))
        calls.last.choice = call.choice
        return out
