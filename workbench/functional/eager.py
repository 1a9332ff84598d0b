"""Runs a product on real tensors.

All that depends only on layout (checks, views, the choice of kernel, packed parameters) is done once, and
kept as a Call. A repeated call reads its tensors' metadata, finds that Call, and launches.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..backends.plan import ALIGNMENT, Plan, stand_in
from ..core import Candidate, Config
from ..core.machine import machine_of
from ..measure.catalog import find
from ..tuning import choice
from ..tuning.choice import Choice
from . import layout
from .checks import Shape, Tensors

MAX_CALLS = 4096
MAX_BATCH_AXES = 2

Options = tuple[bool, str | None, bool, Any, Mapping[str, int] | None]  # b is [N, K], activation, tf32, kernel, config

_calls: dict[tuple[Any, ...], "Call"] = {}
_last = threading.local()
choice.on_change.append(_calls.clear)


def last_choice() -> Choice | None:
    """The kernel and configuration that this thread's latest product ran, and why they were chosen."""
    return getattr(_last, "choice", None)


class Call:
    def __init__(self, tensors: Tensors, options: Options, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.device = shape, dtype, tensors[0].device
        self.options = options
        self.plan: Plan | None = None  # for all but empty products, and those with many batch axes
        a, b = map(stand_in, tensors[:2])
        bias, residual, out = (None if tensor is None else stand_in(tensor) for tensor in tensors[2:])
        if out is None:
            out = torch.empty(shape, dtype=dtype, device="meta")
        layout.check_distinct_elements(out)
        operands = [tensor for tensor in (a, b, bias, residual, out) if tensor is not None]
        self.spans = [layout.span_bytes(tensor) for tensor in operands]
        self.may_add_in_place = residual is not None and (
            (residual.shape, residual.stride(), residual.dtype) == (out.shape, out.stride(), out.dtype)
        )
        transposed, activation, tf32, kernel, config = options
        if out.numel() == 0 or a.shape[-1] == 0:
            return
        folded = layout.fold(layout.as_matrices(a, b.mT if transposed else b, out, residual))
        if folded[0].dim() > MAX_BATCH_AXES + 2:
            return
        machine = machine_of(str(self.device))
        problem, args = layout.describe(folded, bias, activation, tf32, machine)

        def make(candidate: Candidate) -> Plan:
            return Plan(candidate.kernel.launches(problem, args, candidate.config), operands, machine, self.device)

        self.choice, self.plan = choice.choose(problem, machine, make, kernel, config)

    def clobbers_input(self, pointers: list[int]) -> bool:
        """Adding in place is safe: each element of the residual is read just before it is written."""
        start, end = pointers[-1], pointers[-1] + self.spans[-1]
        inputs = len(pointers) - 1 - (self.may_add_in_place and pointers[-2] == start)
        return any(pointers[i] < end and start < pointers[i] + self.spans[i] for i in range(inputs))

    def run_in_pieces(self, tensors: Tensors, out: torch.Tensor, scalars: tuple[float, float]) -> None:
        """What no one launch covers: an empty K, or more batch axes than kernels have."""
        a, b, bias, residual, _ = tensors
        if out.numel() == 0:
            return
        views = layout.as_matrices(a, b.mT if self.options[0] else b, out, residual)
        if a.shape[-1] == 0:
            # A sum of no terms equals a sum of one zero term.
            pieces = [[a.new_zeros(()).expand(*view.shape[:-1], 1) for view in views[:2]] + views[2:]]
        else:
            views = layout.fold(views)
            axis = min(range(views[0].dim() - 2), key=views[0].size)
            pieces = [list(piece) for piece in zip(*(view.unbind(axis) for view in views), strict=True)]
        for x, weight, target, *addend in pieces:
            multiply((x, weight.mT, bias, *(addend or [None]), target), (False, *self.options[1:]), scalars)


def multiply(
    tensors: Tensors,
    options: Options,
    scalars: tuple[float, float],
    check: Callable[..., tuple[Shape, torch.dtype]] | None = None,
    checked: tuple[Any, ...] = (),
) -> torch.Tensor:
    """`check(tensors, *checked)` runs on a layout's first call, and gives the output's shape and dtype."""
    key: list[Any] = [*options[:4], None if options[4] is None else Config(options[4]), *checked]
    present, pointers = [], []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            else:
                pointer = tensor.data_ptr()
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, pointer % ALIGNMENT
                present.append(tensor)
                pointers.append(pointer)
        call = _calls.get(tuple(key))
    except (AttributeError, TypeError, RuntimeError):
        if check:
            check(tensors, *checked)  # says what is wrong in the user's terms
        if options[3] is not None:
            find(options[3])
        raise
    out = tensors[4]
    if call is None:
        call = Call(tensors, options, *(check(tensors, *checked) if check else (tuple(out.shape), out.dtype)))
        if len(_calls) >= MAX_CALLS:
            _calls.clear()
        _calls[tuple(key)] = call

    if out is None:
        out = torch.empty(call.shape, dtype=call.dtype, device=call.device)
        present.append(out)
        pointers.append(out.data_ptr())
    elif call.clobbers_input(pointers):
        return out.copy_(multiply((*tensors[:4], torch.empty_like(out)), options, scalars))
    if call.plan is None:
        call.run_in_pieces(tensors, out, scalars)
    else:
        call.plan.run(present, pointers, scalars)
        _last.choice = call.choice
    return out
