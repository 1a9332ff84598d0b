"""Lets PEFT's LoRA take our layers. It knows layers by their class, and merges by writing into their weights."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import wrapt
from torch import nn

from .quantized_layer import QuantizedLayer

ADAPTED = "_adapts_quantized"  # marks an adapter, or the layer that it was merged into


@cache
def _as_linear(kind: type) -> Any:
    return type(kind.__name__, (kind, nn.Linear), {})


def _injecting(inject: Callable[..., Any], kind: type) -> Callable[..., Any]:
    """Our layers pass for nn.Linear meanwhile."""

    @wraps(inject)
    def inject_adapter(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for layer in (each for each in model.modules() if type(each) is kind):
            layer.__class__ = _as_linear(kind)
        try:
            return inject(self, model, *args, **kwargs)
        finally:
            for module in model.modules():  # anew, since it may have copied some
                if type(module) is _as_linear(kind):
                    module.__class__ = kind
                if isinstance(module._modules.get("base_layer"), kind):
                    vars(module)[ADAPTED] = True

    return inject_adapter


def _dequantized(layer: Any) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    values, (n, k) = layer.weight.dequantize(), layer.weight.shape
    plain = Conv1D(n, 0) if layer.transposed else nn.Linear(k, n, device="meta")
    plain.weight = nn.Parameter(values.T.contiguous() if layer.transposed else values, requires_grad=False)
    # A copy, since a merge may add to it.
    plain.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().clone(), requires_grad=False)
    vars(plain).update({ADAPTED: True} | ({"nx": k} if layer.transposed else {}))
    return plain.train(layer.training)


def _merging(merge: Callable[..., None]) -> Callable[..., None]:
    """Into the dequantized weight. Most of an update is under half a step, so to round again would lose it."""

    @wraps(merge)
    def merged(self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(base := self.base_layer, QuantizedLayer):
            vars(self)["_quantized"] = base
            self.base_layer, self.fan_in_fan_out = _dequantized(base), base.transposed
        try:
            merge(self, *args, **kwargs)
        finally:
            if not self.merged and "_quantized" in vars(self):
                weight = self.base_layer.weight
                self.base_layer = vars(self).pop("_quantized").to(weight.device, weight.dtype)

    return merged


def admit_to_peft(kind: type) -> None:
    """Now, or whenever it is imported."""

    def patch(peft: Any) -> None:
        tuner, layer = peft.LoraModel, peft.tuners.lora.Linear
        tuner.inject_adapter = _injecting(tuner.inject_adapter, kind)
        layer.merge, layer.unmerge = _merging(layer.merge), _merging(layer.unmerge)

    wrapt.register_post_import_hook(patch, "peft")
