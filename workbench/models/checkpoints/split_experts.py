"""In a quantized checkpoint, transformers and vLLM want each of Llama 4's experts as three layers of its own."""

from typing import Any

import torch

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _stacks(model: Any) -> dict[str, int]:
    modules = model.named_modules()
    return {name: each.num_experts for name, each in modules if type(each).__name__ == "Llama4TextExperts"}


def split(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    for name in _stacks(model):
        stacks = *tensors.pop(f"{name}.gate_up_proj").chunk(2, -1), tensors.pop(f"{name}.down_proj")
        for projection, stack in zip(PROJECTIONS, stacks, strict=True):
            tensors |= {f"{name}.{expert}.{projection}.weight": weight.T for expert, weight in enumerate(stack)}


def join(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    for name, count in _stacks(model).items():
        keys = [[f"{name}.{expert}.{projection}.weight" for expert in range(count)] for projection in PROJECTIONS]
        if all(key in tensors for each in keys for key in each):
            gate, up, down = (torch.stack([tensors.pop(key).T for key in each]) for each in keys)
            tensors |= {f"{name}.gate_up_proj": torch.cat([gate, up], -1), f"{name}.down_proj": down}
