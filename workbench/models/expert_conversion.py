"""Converts and restores a model's experts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from torch import nn

from ..core import Problem
from ..formats import parse
from ..workloads.experts import experts_in
from .methods.experts import Stacks, uncalibrated_experts
from .methods.method import Rtn
from .quantized_experts import (
    STACKS,
    QuantizedExperts,
    Stack,
    obstacle,
    problem_of,
    put_parameters,
    put_stacks,
    weights_of,
)
from .quantized_layer import original_of
from .recipes import Formats, Site


def expert_sites(model: nn.Module) -> dict[str, Site]:
    def why(module: nn.Module) -> str:
        if any(each.device.type not in ("cpu", "cuda") for each in module.parameters()):
            return "their weights are not on the CPU or a GPU"
        return obstacle(module)

    found = (
        (name, each) for name, each in model.named_modules() if experts_in(each) or isinstance(each, QuantizedExperts)
    )
    sites = {name: Site(each, [], why(each), "", False) for name, each in found}
    for name, site in sites.items():
        site.places.append((model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]))
    return sites


def format_obstacle(module: nn.Module, format: str) -> str:
    form, inner = parse(format), weights_of(module, STACKS[1], slice(1)).shape[2]
    if not form.per_tensor and inner % (form.block_rows or inner + 1):
        return f"a block of {format} would span gate and up, which checkpoints hold apart"
    spans_rows = form.rule.has_tensor_scale and form.block_rows != 1
    return "each expert has a second scale of its own, so its blocks must lie within rows" if spans_rows else ""


def convert_experts(module: Any, weights: Stacks, x_format: str | None) -> None:
    """The originals wait on the CPU."""
    stacks = [Stack(each, x_format) for each in weights]
    for name, stack in zip(STACKS, stacks, strict=True):
        vars(stack)["_original"] = module._parameters[name]
    put_stacks(module, stacks)
    for stack in stacks:
        original_of(stack).data = original_of(stack).data.cpu()


def converted_twin(module: Any, formats: Formats) -> nn.Module:
    """The module itself is left as it is. They share biases and hooks."""
    twin = copy.copy(module)
    vars(twin).update(_parameters=dict(module._parameters), _modules=dict(module._modules))
    put_stacks(twin, [Stack(each, formats.x) for each in uncalibrated_experts("", module, formats.weight, Rtn())])
    return cast(nn.Module, twin)


def converted_experts(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, QuantizedExperts)}


def expert_problems(model: nn.Module, tokens: int) -> list[Problem]:
    """Of the converted ones: as the model calls them, and as the decoder does."""
    found = filter(None, (problem_of(each, tokens) for each in converted_experts(model).values()))
    return [replace(each, residual=residual) for each in found for residual in (False, True)]


def stacks_in(module: nn.Module) -> list[Any]:
    return [module._modules[name] for name in STACKS]


def restore_experts(module: nn.Module) -> None:
    """As the model's moves and casts since would have left them."""
    for stack in stacks_in(module):
        original_of(stack).data = original_of(stack).data.to(stack.device, stack.dtype)
    put_parameters(module, dict(zip(STACKS, map(original_of, stacks_in(module)), strict=True)))


@contextmanager
def with_originals(module: nn.Module) -> Iterator[None]:
    """For a while, with the quantized weights off the GPU."""
    stacks = stacks_in(module)
    home, waiting = stacks[0].device, [original_of(each).data for each in stacks]
    try:
        restore_experts(module)
        for stack in stacks:
            stack.cpu()
        yield
    finally:
        for stack, values in zip(stacks, waiting, strict=True):
            original_of(stack).data = values
            stack.to(home)
        if not isinstance(module, QuantizedExperts):
            put_stacks(module, stacks)
