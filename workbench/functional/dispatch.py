"""Runs an op on tensors: it chooses a kernel on a layout's first call, and keeps the plan.

The products and the quantizers fold their axes first, and so prepare their own plans, in `eager` and `scaling`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..backends.plan import ALIGNMENT, Plan, stand_in
from ..core import Candidate, Config, Kernel, Problem, Scalar
from ..core.machine import machine_of
from ..measure.catalog import find
from ..ops import OPS
from ..tuning import choice
from . import calls

Forced = tuple[Any, str | None, list[int] | None]  # a kernel, its knobs' names, and their values
UNFORCED: Forced = None, None, None


def forced(kernel: str | Kernel | None, config: Mapping[str, int] | None, by_name: bool = True) -> Forced:
    """`by_name`, as a torch.library op takes them."""
    if kernel is not None and not isinstance(kernel, str):
        kernel = kernel if isinstance(kernel, Kernel) else find(kernel)
        kernel = kernel.name if by_name else kernel
    if config is not None and not torch.compiler.is_compiling():
        config = Config(config)
        if odd := [knob for knob in config if str(knob).split() != [knob]]:  # the names are joined by spaces
            raise ValueError(f"config has the knob {odd[0]!r}; a knob's name is one word")
    return (kernel, None, None) if config is None else (kernel, " ".join(config), list(config.values()))


def config_of(knobs: str | None, values: Sequence[int] | None) -> dict[str, int] | None:
    return None if knobs is None else dict(zip(knobs.split(), values or (), strict=True))


def layouts_of(args: Any) -> dict[str, object]:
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


def _prepare(
    problem: Problem, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, float], force: Forced
) -> tuple[choice.Choice, Plan]:
    device = next(iter(tensors.values())).device
    machine, stand_ins = machine_of(str(device)), {name: stand_in(tensor) for name, tensor in tensors.items()}
    measured = OPS[problem.op].inputs(problem, machine, "meta")
    args = measured._replace(**stand_ins, **{name: Scalar.at(slot) for slot, name in enumerate(scalars)})

    def make(candidate: Candidate) -> Plan:
        launches = candidate.kernel.launches(problem, args, candidate.config)
        return Plan(launches, list(stand_ins.values()), machine, device)

    def as_measured() -> bool:
        """A user's kernel was checked on one layout, and with one value of each number."""
        return not scalars and layouts_of(args) == layouts_of(measured)

    return choice.choose(problem, machine, make, force[0], config_of(*force[1:]), as_measured)


def run(
    describe: Callable[..., Problem],
    options: tuple[Any, ...],
    tensors: Mapping[str, torch.Tensor],
    scalars: Mapping[str, float],
    force: Forced,
) -> None:
    """`tensors` and `scalars` are named as in the op's inputs. `describe(tensors, *options)` gives the problem."""
    listed = list(tensors.values())
    pointers = [each.data_ptr() for each in listed]
    layouts = [(t.shape, t.stride(), t.dtype, at % ALIGNMENT) for t, at in zip(listed, pointers, strict=True)]
    key = describe, options, listed[0].device, *force[:2], *(force[2] or ()), *layouts
    prepared = calls.known.get(key) or calls.remember(
        key, _prepare(describe(tensors, *options), tensors, scalars, force)
    )
    calls.last.choice, plan = prepared
    plan.run(listed, pointers, list(scalars.values()))
