"""A checkpoint holds each quantized expert as three layers of its own, and so Llama 4's unquantized ones too."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...core.errors import naming
from ...formats import parse
from ...functional import QTensor
from ..expert_conversion import converted_experts, stacks_in
from ..quantized_experts import STACKS, Stack, is_llama4, obstacle, put_stacks, weights_of
from ..stacks import matrices_of, stack_of
from .stored_layers import Layer

PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
PROJECTION = re.compile(rf"(.*\bexperts)\.\d+\.({'|'.join(PROJECTIONS + NUMBERED)})")


def _llama4(model: Any, tensors: dict[str, torch.Tensor], key: str) -> dict[str, int]:
    """Those of its modules that have this key, with their counts of experts."""
    modules = model.named_modules()
    return {name: each.num_experts for name, each in modules if is_llama4(each) and f"{name}.{key}" in tensors}


def split(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    for name in _llama4(model, tensors, "down_proj"):
        stacks = *tensors.pop(f"{name}.gate_up_proj").chunk(2, -1), tensors.pop(f"{name}.down_proj")
        for projection, stack in zip(PROJECTIONS, stacks, strict=True):
            tensors |= {f"{name}.{expert}.{projection}.weight": weight.T for expert, weight in enumerate(stack)}


def join(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    for name, count in _llama4(model, tensors, "0.down_proj.weight").items():
        keys = [[f"{name}.{expert}.{projection}.weight" for expert in range(count)] for projection in PROJECTIONS]
        if all(key in tensors for each in keys for key in each):
            gate, up, down = (torch.stack([tensors.pop(key).T for key in each]) for each in keys)
            tensors |= {f"{name}.gate_up_proj": torch.cat([gate, up], -1), f"{name}.down_proj": down}


def merged_from(model: Any) -> tuple[str, ...] | None:
    """The names of the layers that transformers merges into this model's stacks, if it does."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    sources = " ".join(source for each in get_model_conversion_mapping(model) for source in each.source_patterns)
    return next((names for names in (PROJECTIONS, NUMBERED) if f"experts.*.{names[0]}." in sources), None)


def layers_of(model: Any) -> Iterator[tuple[str, Layer]]:
    """Of its converted experts."""
    if not (modules := converted_experts(model)):
        return
    names = merged_from(model) or PROJECTIONS
    for name, module in modules.items():
        gate_up, down = stacks_in(module)
        for expert in range(down.weight.shape[0]):
            weights = *matrices_of(gate_up.weight, expert, 2), *matrices_of(down.weight, expert, 1)
            for projection, weight in zip(names, weights, strict=True):
                yield f"{name}.{expert}.{projection}", Layer(weight, down.x_format)


def pattern(layer: str) -> str:
    """A target for this projection of all its module's experts."""
    prefix, _, projection = layer.rsplit(".", 2)
    return rf"re:{re.escape(prefix)}\.\d+\.{projection}$"


class Gathered(NamedTuple):
    weights: tuple[QTensor, QTensor]
    x_format: str | None

    def put(self, module: Any) -> None:
        dtype = module.down_proj.dtype
        put_stacks(module, [Stack(each._standing_for(dtype), self.x_format) for each in self.weights])


def gather(prefix: str, module: Any, layers: dict[str, Layer]) -> Gathered:
    """Takes this module's experts out of `layers`."""
    with naming(prefix):
        if why := obstacle(module):
            raise ValueError(f"it is quantized, but {why}; wb.read_weights reads it")
        names = NUMBERED if f"{prefix}.0.w1" in layers else PROJECTIONS
        keys = [[f"{prefix}.{expert}.{name}" for name in names] for expert in range(len(module.down_proj))]
        if missing := [key for each in keys for key in each if key not in layers]:
            raise ValueError(f"some of its experts are quantized, but {missing[0]} is not, or is missing")
        experts = [[layers.pop(key) for key in each] for each in keys]
        if len(inputs := {layer.x_format for each in experts for layer in each}) > 1:
            raise ValueError("its experts' inputs have several formats; wb.read_weights reads it")
        if (x_format := inputs.pop()) and experts[0][0].x_scale is not None:
            x_format = parse(x_format).with_block("row").name if parse(x_format).per_tensor else x_format
            warnings.warn(f"experts' static input scales are not applied: {x_format} finds its own", stacklevel=2)
        gate_up, down = (
            stack_of([[layer.weight for layer in each[part]] for each in experts]) for part in (slice(2), slice(2, 3))
        )
        for name, stack in zip(STACKS, (gate_up, down), strict=True):
            if (due := weights_of(module, name).shape) != stack.shape:
                raise ValueError(f"{name} has shape {list(stack.shape)}; by config.json it must be {list(due)}")
    return Gathered((gate_up, down), x_format)
