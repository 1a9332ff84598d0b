"""A call of an op that wb.op defined."""

import ast
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, cast

import torch
from torch.compiler import is_compiling

from ..backends.plan import stand_in
from ..core import Problem, Scalar
from ..core.machine import machine_of
from ..formats import ELEMENTS
from ..ops import OPS
from ..ops.declaration import sizes_in
from ..ops.definition import DefinedOp, Tensors
from . import dispatch
from .dispatch import Description, Forced
from .layout import check_distinct_elements
from .watched import is_plain, is_trained, refuse_tangents


def _format_of(op: DefinedOp, tensors: Tensors) -> str:
    """That of its first tensor of floats."""
    floats = [(name, each.dtype) for name, each in tensors.items() if each.is_floating_point() or each.is_complex()]
    found = [name for name in op.formats if not floats or ELEMENTS[name].dtype == floats[0][1]]
    if not found:
        raise TypeError(f"{floats[0][0]} has dtype {floats[0][1]}; it must be in {' or '.join(op.formats)}")
    return found[0]


def _check(op: DefinedOp, tensors: Mapping[str, Any], targets: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the sizes."""
    first_name, first = next(iter(tensors.items()))
    for name, each in {**tensors, **targets}.items():
        if not isinstance(each, torch.Tensor):
            raise TypeError(f"{name} is a {type(each).__name__}; it must be a torch.Tensor")
        if not is_compiling() and (each.layout != torch.strided or each.is_nested):  # a traced backward may not ask
            raise TypeError(f"{name} is a sparse or nested tensor; it must be a dense one")
        if each.device != first.device:
            raise ValueError(f"{name} is on {each.device} and {first_name} on {first.device}; use one device")
    _format_of(op, dict(tensors))
    return sizes_in(op.axes, tensors)


def _check_targets(targets: Tensors, wanted: Tensors) -> None:
    for name, each in targets.items():
        if name not in wanted or (each.shape, each.dtype) != (wanted[name].shape, wanted[name].dtype):
            due = f"{wanted[name].dtype} of shape {tuple(wanted[name].shape)}" if name in wanted else "left out"
            raise ValueError(f"{name} is {each.dtype} of shape {tuple(each.shape)}; it must be {due}")
        if not is_compiling():
            check_distinct_elements(each)


def _describe(op: DefinedOp, tensors: Tensors, targets: Tensors, options: dict[str, Any], usual: bool) -> Description:
    sizes, device = _check(op, tensors, targets), next(iter(tensors.values())).device
    named = {name: stand_in(each) for name, each in tensors.items()}
    outputs = op.empty_outputs(named, op.parameters.options | options | op.parameters.numbers)
    _check_targets(targets, outputs)
    named |= {name: stand_in(each) for name, each in targets.items()}
    named |= {name: each for name, each in outputs.items() if name not in targets}
    posed = {name: sizes.get(name, 1) for name in op.signature.places}
    counts = {name: size or 1 for name, size in posed.items()}
    problem = Problem(op=op.name, x=_format_of(op, tensors), device=device.type, sizes=counts, options=options)
    if 0 in posed.values():
        return Description(named)
    numbers = {name: Scalar.at(slot) for slot, name in enumerate(op.parameters.numbers)}
    return Description(named, problem, op.args(named, numbers, machine_of(str(device))), not usual)


def _is_safe(op: DefinedOp, name: str, targets: Tensors, tensors: Tensors) -> bool:
    """Whether a kernel can write straight into this target."""
    target = targets[name]
    if target.is_conj() or target.is_neg():
        return False
    return all(
        each.untyped_storage() is not target.untyped_storage()
        or (each is target and other in (name, op.in_place.get(name)))
        for other, each in (tensors | targets).items()
    )


def _run(
    op: DefinedOp, tensors: Tensors, targets: Tensors, options: dict[str, Any], numbers: list[float], force: Forced
) -> Tensors:
    tensors = {name: each.resolve_conj() for name, each in tensors.items()}
    direct = {name: each for name, each in targets.items() if _is_safe(op, name, targets, tensors)}
    given, usual = tensors | direct, numbers == [*op.parameters.numbers.values()]
    settings = op, repr(options), usual
    made = dispatch.prepare(settings, given, lambda: _describe(op, tensors, direct, options, usual), force)
    results = direct | dict(zip(made.allocated, made.run(given, numbers), strict=True))
    if made.plan is None:
        values = op.parameters.options | options | dict(zip(op.parameters.numbers, numbers, strict=True))
        for name, result in op.results(op.reference, tensors, values).items():
            results[name].copy_(result)
    torch.autograd.graph.increment_version(direct.values())
    return {name: results[name] for name in op.made if name in results}


def _unpacked(
    name: str, present: str, tensors: Sequence[torch.Tensor], options: str, numbers: Sequence[float]
) -> tuple[DefinedOp, Tensors, dict[str, Any]]:
    op = cast(DefinedOp, OPS[name])
    values = op.parameters.options | ast.literal_eval(options) | dict(zip(op.parameters.numbers, numbers, strict=True))
    return op, dict(zip(present.split(), tensors, strict=True)), values


@torch.library.custom_op("workbench::defined", mutates_args=())
def defined_op(
    name: str,
    present: str,
    tensors: list[torch.Tensor],
    options: str,
    numbers: list[float],
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> list[torch.Tensor]:
    op, named, _ = _unpacked(name, present, tensors, options, numbers)
    force = Forced.from_library(forced, knobs, values)
    return [*_run(op, named, {}, ast.literal_eval(options), numbers, force).values()]


def _like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@defined_op.register_fake
def _(*inputs: Any) -> list[torch.Tensor]:
    op, named, values = _unpacked(*inputs[:5])
    outputs = op.empty_outputs({name: _like(each, "meta") for name, each in named.items()}, values)
    return [_like(each, inputs[2][0].device) for each in outputs.values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.name, ctx.present, _, ctx.options, ctx.numbers = inputs[:5]
    ctx.of_the_rest = [[] if each == [] else None for each in inputs[3:]]  # torch takes an empty list for tensors


def _differentiate(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
    """By the reference."""
    op, named, values = _unpacked(ctx.name, ctx.present, ctx.saved_tensors, ctx.options, ctx.numbers)
    again = torch.is_grad_enabled()  # as for a second derivative
    with torch.enable_grad():
        # Each gets its own share, also where one tensor was passed twice.
        leaves = {
            name: each.view_as(each) if again else each.detach().requires_grad_()
            for (name, each), is_needed in zip(named.items(), ctx.needs_input_grad[2], strict=True)
            if is_needed
        }
        results = op.results(op.reference, named | leaves, values).values()
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        outputs, weights = [each for each, _ in pairs], [each for _, each in pairs]
        found = torch.autograd.grad(outputs, [*leaves.values()], weights, create_graph=again, allow_unused=True)
    by_name = dict(zip(leaves, found, strict=True))
    return None, None, [by_name.get(name) for name in named], *ctx.of_the_rest


defined_op.register_autograd(_differentiate, setup_context=_save)


def _watched(
    op: DefinedOp, tensors: Tensors, options: dict[str, Any], numbers: list[float], force: Forced
) -> list[torch.Tensor | None]:
    refuse_tangents(tensors.values())
    text = "{" + ", ".join([f"{name!r}: {value!r}" for name, value in options.items()]) + "}"
    found = defined_op(op.name, " ".join(tensors), [*tensors.values()], text, numbers, *force.for_library())
    if len(found) == len(op.made):
        return found
    present = _present(op, tensors, op.parameters.options | options | op.parameters.numbers)
    return [found[present.index(name)] if name in present else None for name in op.made]


def _present(op: DefinedOp, tensors: Tensors, values: dict[str, Any]) -> list[str]:
    return [*op.empty_outputs({name: _like(each, "meta") for name, each in tensors.items()}, values)]


def call(op: DefinedOp, given: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Beside the reference's arguments, it takes `kernel`, `config`, and by an output's name, a tensor to fill."""
    if cast(DefinedOp, OPS[op.name]) is not op:
        raise ValueError(f"{op.name} has been defined again; call the new one")
    names, defaults, usual = op.parameters
    force = dispatch.forced(keywords.pop("kernel", None), keywords.pop("config", None))
    named = dict(zip(names, given, strict=False))
    named |= {name: keywords.pop(name, None) for name in names if name not in named}
    targets = {name: keywords.pop(name, None) for name in op.made}
    options = {name: keywords.pop(name) for name in defaults if name in keywords}
    numbers = [keywords.pop(name, default) for name, default in usual.items()]
    if keywords or len(given) > len(names) or any(named[name] is None and not names[name] for name in names):
        raise TypeError(f"{op.name} takes ({', '.join([*names, '*', *defaults, *usual, *op.made])}, kernel, config)")
    for name, number in zip(usual, numbers, strict=True):
        if not isinstance(number, float | Real):
            raise TypeError(f"{name} is a {type(number).__name__}; it must be a number")
    tensors, targets = ({name: each for name, each in part.items() if each is not None} for part in (named, targets))
    numbers = [float(each) for each in numbers]
    if is_plain([*tensors.values(), *targets.values()]):
        found = _run(op, tensors, targets, options, numbers, force)
        results = [found.get(name) for name in op.made]
    else:
        _check(op, tensors, targets)
        if targets and is_trained(*tensors.values(), *targets.values()):
            raise ValueError(f"{next(iter(targets))} is given, but a tensor requires a gradient; leave it out")
        results = _watched(op, tensors, options, numbers, force)
    if targets:
        made = {name: each for name, each in zip(op.made, results, strict=True) if each is not None}
        _check_targets({name: each for name, each in targets.items() if made.get(name) is not each}, made)
        for name, target in targets.items():
            if made[name] is not target:
                target.copy_(made[name])
        results = [targets.get(name, each) for name, each in zip(op.made, results, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)
