"""What a linear layer is to its model: an output layer, an adapter's, or a subclass that only multiplies."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..workloads.experts import Experts, experts_in
from .quantized_linear import QuantizedLinear, is_conv1d, is_linear

HEADS = ("classifier", "head", "heads", "fc", "score")  # as timm, torchvision and transformers name them
PRODUCT_STEPS = {"linear", "matmul", "__matmul__", "add", "__add__", "__get__", "t", "transpose"}

# vLLM runs each of these as one layer, and gives it the first one's scheme.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def _linears(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if is_linear(each) or isinstance(each, QuantizedLinear)]


def _heads(model: Any) -> Iterator[nn.Module]:
    """What a transformers model adds to its base, where that narrows or widens the hidden state."""
    hidden = getattr(model.config, "hidden_size", None)
    for child in model.children() if model.base_model is not model else ():
        if not hasattr(child, "base_model") and (last := _linears(child)[-1:]) and last[0].weight.shape[0] != hidden:
            yield last[0]


def output_layers(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if callable(getter := getattr(module, "get_output_embeddings", None)):
            yield getter()
        if hasattr(type(module), "base_model_prefix"):
            yield from _heads(module)
        is_whole = module is model or hasattr(module, "num_classes") or hasattr(type(module), "base_model_prefix")
        last = _linears(module)[-1:] if is_whole else []
        for name, child in module.named_children():
            if name == "lm_head" or (name in HEADS and last and _linears(child)[-1:] == last):
                yield from _linears(child)[-1:]


def adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The small layers beside a `base_layer`, as PEFT wraps them. They are there to be trained."""
    for module in model.modules():
        for name, child in module.named_children() if "base_layer" in module._modules else ():
            yield from _linears(child) if name != "base_layer" else ()


def routers(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if "experts" in module._modules:
            yield from (
                each
                for name in ("gate", "router")
                if name in module._modules
                for each in _linears(module.get_submodule(name))
            )


def stacked_experts(model: nn.Module) -> dict[str, Experts]:
    return {
        f"{path}.{name}": each for path, module in model.named_modules() for name, each in experts_in(module).items()
    }


class _Steps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(function, "__name__", ""))
        return function(*args, **kwargs or {})


def _differ(found: torch.Tensor, right: torch.Tensor) -> bool:
    return not found.is_meta and bool((found - right).float().norm() > right.float().norm() / 50)


def is_plain_product(layer: Any) -> bool:
    """A subclass's forward must take only a product's steps, in training too, and give its values."""
    forward, training = type(layer).forward, layer.training
    if is_conv1d(layer) or forward is nn.Linear.forward:
        return True
    has_more = set(layer.state_dict()) - {"weight", "bias"} or len(inspect.signature(forward).parameters) != 2
    x = torch.linspace(-1, 2, layer.weight.shape[1]).sin().to(layer.weight)[None]
    try:
        with torch.no_grad():
            right = nn.functional.linear(x, layer.weight, layer.bias)
            for layer.training in () if has_more else (False, True):
                with _Steps() as steps:
                    found = forward(layer, x)
                if steps.names - PRODUCT_STEPS or found.shape != right.shape or _differ(found, right):
                    return False
    except Exception:  # anyone's code
        return False
    finally:
        layer.training = training
    return not has_more


def fused_sets(names: Collection[str]) -> Iterator[list[str]]:
    """Those of these layers that a server runs as one."""
    for name in sorted(names):
        owner, _, leaf = name.rpartition(".")
        for parts in (each for each in FUSED if each[0] == leaf):
            if len(members := [each for part in parts if (each := f"{owner}.{part}") in names]) > 1:
                yield members
