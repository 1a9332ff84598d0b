"""The one route from a public call to a launch.

All that depends only on layout (checks, views, the choice of kernel, packed parameters) is done once, by `prepare`.
A repeated call reads its tensors' metadata, finds that Call, and launches.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..backends.plan import ALIGNMENT, Plan
from ..backends.torch_private import current_device, empty_on_current_gpu
from ..core import Candidate, Config, Kernel, Problem
from ..core.problem import PRODUCTS
from ..ops import OPS
from ..selection import choice
from ..selection.buckets import buckets_for_call
from ..selection.catalog import find
from ..selection.choice import Choice
from .layout import Named, span_bytes

MAX_KNOWN = 4096
_address = torch.Tensor.data_ptr


class Forced(NamedTuple):
    """A call's `kernel` and `config`, in forms that a torch.library op can take."""

    kernel: Any = None
    knobs: str | None = None  # joined by spaces
    values: tuple[int, ...] = ()

    def config(self) -> dict[str, int] | None:
        return None if self.knobs is None else dict(zip(self.knobs.split(), self.values, strict=True))

    def for_library(self) -> tuple[str | None, str | None, list[int] | None]:
        name = self.kernel if self.kernel is None or isinstance(self.kernel, str) else self.kernel.name
        return name, self.knobs, None if self.knobs is None else list(self.values)

    @classmethod
    def from_library(cls, kernel: str | None, knobs: str | None, values: list[int] | None) -> "Forced":
        return cls(kernel, knobs, tuple(values or ()))


UNFORCED = Forced()


def forced(kernel: str | Kernel | None, config: Mapping[str, int] | None) -> Forced:
    if kernel is not None and not isinstance(kernel, str):
        kernel = find(kernel)
    if config is None:
        return UNFORCED if kernel is None else Forced(kernel)
    if not torch.compiler.is_compiling():
        config = Config(config)
        if odd := [knob for knob in config if str(knob).split() != [knob]]:
            raise ValueError(f"config has the knob {odd[0]!r}; a knob's name is one word")
    return Forced(kernel, " ".join(config), tuple(config.values()))


class Description(NamedTuple):
    """A call, in its op's terms."""

    stand_ins: Named  # of its tensors, in their order, and then of the outputs that each call allocates
    problem: Problem | None = None  # None where no one plan covers the call
    args: Any = None  # the op's: views of the stand-ins
    has_scalars: bool = False  # numbers other than those with which kernels are checked


def _layouts(args: Any) -> dict[str, object]:
    """The stride of an axis of one element means nothing."""
    return {
        name: (
            each.dtype,
            each.data_ptr(),
            [(size, step * (size > 1)) for size, step in zip(each.shape, each.stride(), strict=True)],
        )
        for name, each in args._asdict().items()
        if isinstance(each, torch.Tensor)
    }


class Call:
    def __init__(self, tensors: Named, description: Description, force: Forced) -> None:
        self._stand_ins, problem, args, has_scalars = description
        self.problem, self._device = problem, next(iter(tensors.values())).device
        self._index = self._device.index if self._device.type == "cuda" else None
        slots = list(self._stand_ins.values())
        self._outputs = [(tuple(each.shape), each.stride(), each.dtype) for each in slots[len(tensors) :]]
        self.allocated = list(self._stand_ins)[len(tensors) :]
        self.plan: Plan | None = None
        if problem is None:
            return

        def make(candidate: Candidate) -> Plan:
            launches = candidate.kernel.launches(problem, args, candidate.config)
            if last.tape is not None and problem.op in PRODUCTS:  # it will follow other kernels closely
                launches = [replace(each, spread=True) if each.overlap and each.tiling else each for each in launches]
            return Plan(launches, slots, args.machine, self._device)

        def as_measured() -> bool:
            return not has_scalars and _layouts(args) == _layouts(OPS[problem.op].inputs(problem, args.machine, "meta"))

        buckets = buckets_for_call(problem) if force.kernel is None else ()
        self.choice, self.plan = choice.choose(
            problem, args.machine, make, force.kernel, force.config(), as_measured, buckets
        )

    @cached_property
    def spans(self) -> dict[str, int]:
        return {name: span_bytes(tensor) for name, tensor in self._stand_ins.items()}

    def run(self, tensors: Named, scalars: Sequence[float] = ()) -> list[torch.Tensor]:
        """Returns the outputs that it allocated. Without a plan, they are left unwritten."""
        return self.run_on([*tensors.values()], scalars)

    def run_on(self, every: list[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        given = len(every)
        for shape, strides, dtype in self._outputs:
            if self._index is not None and self._index == current_device():
                every.append(empty_on_current_gpu(shape, strides, dtype))
            else:
                every.append(torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
        if last.tape is not None:
            every = last.tape.note(self, every, given, scalars)
        if self.plan is not None:
            self.plan.run(every, [*map(_address, every)], scalars)
            last.choice = self.choice
        return every[given:]


class Tape:
    """Keeps calls with their tensors, to be run again.

    Each run of one Call gets the same outputs, which so stay in the cache. They must have been read before its next.
    """

    def __init__(self) -> None:
        self._outputs: dict[Call, list[torch.Tensor]] = {}
        self._made: list[tuple[Call, list[torch.Tensor], Sequence[float]]] = []

    def note(self, call: Call, every: list[torch.Tensor], given: int, scalars: Sequence[float]) -> list[torch.Tensor]:
        every = every[:given] + self._outputs.setdefault(call, every[given:])
        self._made.append((call, every, scalars))
        return every

    @contextmanager
    def recording(self) -> Iterator[list[tuple[Call, list[torch.Tensor], Sequence[float]]]]:
        """This thread's calls."""
        self._made, last.tape = [], self
        try:
            yield self._made
        finally:
            last.tape = None


class _OfThread(threading.local):
    choice: Choice | None = None
    tape: Tape | None = None


_known: dict[tuple[Any, ...], Call] = {}
last = _OfThread()
choice.on_change.append(_known.clear)


def prepare(
    settings: Hashable,
    tensors: Named,
    describe: Callable[[], Description],
    force: Forced = UNFORCED,
    shared: Callable[[], Call | None] | None = None,
) -> Call:
    """`settings` hold all that `describe` depends on, beside the tensors' names and layouts. It checks the call.

    `shared` may give a Call that serves other layouts too.
    """
    try:
        parts: list[Any] = [settings, force, last.tape is None]
        for name, each in tensors.items():
            parts += name, each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % ALIGNMENT
        call = _known.get(key := tuple(parts))
    except (AttributeError, TypeError, RuntimeError):
        describe()  # says what is wrong in the user's terms
        raise
    if call is None:
        call = (shared and shared()) or Call(tensors, describe(), force)
        if len(_known) >= MAX_KNOWN:
            _known.clear()
        _known[key] = call
    return call


def last_choice() -> Choice | None:
    """The kernel and configuration that this thread's latest call ran, and why they were chosen."""
    return last.choice
