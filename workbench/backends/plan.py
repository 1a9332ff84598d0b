"""A Plan: launches made ready once, then run on any tensors of the same layout.

Kernels describe their launches on stand-ins: meta tensors with the real ones' shapes, strides and
alignment. A view of a stand-in is an offset from that operand's pointer. Any other meta tensor is
scratch, allocated afresh for each call, so that no state is shared between calls or streams.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import torch

from ..core import CppFunction, Launch, Machine, Scalar, Size
from .compiler import check_fits, compiled, compiler_of, is_native
from .cpp.caller import BoundCall, Caller
from .torch_private import current_device, current_raw_stream, raw_alloc, raw_delete

ALIGNMENT = 16


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    if not offset:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch.empty(offset + span, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


class Plan:
    def __init__(
        self, launches: Sequence[Launch], operands: Sequence[torch.Tensor], machine: Machine, device: torch.device
    ) -> None:
        self._device, self._index = device, device.index
        self._slots = list(operands)
        self._slot_of = {each.untyped_storage(): slot for slot, each in enumerate(operands)}
        self._steps = [
            self._launcher(launch, machine) if is_native(launch) else self._python_step(launch) for launch in launches
        ]
        self._in_python = {step for step, launch in zip(self._steps, launches, strict=True) if not is_native(launch)}
        self._joins_team = all(getattr(launch.function, "joins_team", False) for launch in launches)
        # One allocation holds all scratch, to save host time.
        ends = list(accumulate(slot.nbytes + -slot.nbytes % 512 for slot in self._slots[len(operands) :]))
        self._scratch_starts, self._scratch_bytes = [0, *ends][:-1], max(ends, default=0)

    def _locate(self, view: torch.Tensor) -> tuple[int, int]:
        storage = view.untyped_storage()
        if (slot := self._slot_of.setdefault(storage, len(self._slots))) == len(self._slots):
            self._slots.append(view.as_strided((storage.nbytes() // view.element_size(),), (1,), 0))
        return slot, view.data_ptr() - self._slots[slot].data_ptr()

    def _launcher(self, launch: Launch, machine: Machine) -> Callable[..., None]:
        binary = compiled(launch, machine)
        if isinstance(launch.function, CppFunction):
            return Caller(binary, launch.args, self._locate)
        from .cuda.launcher import Launcher

        check_fits(binary, machine)
        return Launcher(launch, binary, compiler_of(launch).driver_args(launch, binary), self._locate, self._index)

    def _binder(self, value: Any) -> Callable[[Sequence[torch.Tensor], Sequence[float]], Any]:
        """A function that gives the real thing for this argument."""
        if isinstance(value, torch.Tensor):
            slot, offset = self._locate(value)
            layout, skip = (value.shape, value.stride()), offset // value.element_size()

            def bind(tensors: Sequence[torch.Tensor], _: Sequence[float]) -> torch.Tensor:
                found = tensors[slot].as_strided(*layout, tensors[slot].storage_offset() + skip)
                return found if found.dtype == value.dtype else found.view(value.dtype)

            return bind
        if isinstance(value, Scalar | Size):
            return lambda _, scalars: scalars[value.slot]
        if isinstance(value, tuple):
            members, rebuild = [self._binder(member) for member in value], getattr(value, "_make", tuple)
            return lambda tensors, scalars: rebuild(member(tensors, scalars) for member in members)
        return lambda _, __: value

    def _python_step(self, launch: Launch) -> Callable[..., None]:
        bind = self._binder(launch.args)
        return lambda tensors, scalars: launch.function(*bind(tensors, scalars))

    def _run_with_tensors(self, tensors: list[torch.Tensor], scalars: Sequence[float]) -> None:
        tensors = tensors + [torch.empty_like(slot, device=self._device) for slot in self._slots[len(tensors) :]]
        for step in self._steps:
            if step in self._in_python:
                step(tensors, scalars)
            else:
                stream = 0 if self._index is None else torch.cuda.current_stream().cuda_stream
                step([tensor.data_ptr() for tensor in tensors], scalars, stream)

    def for_team(self, pointers: Sequence[int], scalars: Sequence[float]) -> list[BoundCall] | None:
        """Its calls, if a running team of CPU threads can make them all."""
        if not self._joins_team or self._scratch_bytes:
            return None
        return [cast(Caller, step).bound(pointers, scalars) for step in self._steps]

    def run(self, tensors: list[torch.Tensor], pointers: list[int], scalars: Sequence[float] = ()) -> None:
        """Runs on torch's current stream. `pointers` are the tensors' addresses, which callers have at hand."""
        if self._index is not None and self._index != current_device():
            with torch.cuda.device(self._index):
                return self.run(tensors, pointers, scalars)
        if self._in_python or (self._index is None and self._scratch_bytes):
            return self._run_with_tensors(tensors, scalars)
        stream = 0 if self._index is None else current_raw_stream(self._index)
        if self._scratch_bytes:
            base = raw_alloc(self._scratch_bytes, stream)
            pointers = pointers + [base + start for start in self._scratch_starts]
        try:
            for launcher in self._steps:
                launcher(pointers, scalars, stream)
        finally:
            if self._scratch_bytes:
                raw_delete(base)  # only later work on this stream can reuse it
