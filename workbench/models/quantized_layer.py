"""What the layers that take the place of a linear layer or an embedding have in common."""

from typing import Any

import torch
from torch import nn

from ..backends.torch_private import tree_map_only
from ..functional import QTensor
from ..functional.readonly import ADVICE, read_only
from .quantized_weight import QuantizedWeight


def original_of(layer: nn.Module) -> Any:
    """It is no child of the layer, so `.to()` and `state_dict` pass it by."""
    return vars(layer).get("_original")


class LayerWeight(QTensor):
    """For code that uses a layer's weight instead of calling the layer: it gets the values, dequantized anew."""

    transposed = False

    def _values(self) -> torch.Tensor:
        return read_only(self.dequantize().T if self.transposed else self.dequantize())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise AttributeError(ADVICE)
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(ADVICE)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LayerWeight, LayerWeight._values, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A change in place would be lost.
        if name.startswith("_") or name.endswith("_") or name == "data" or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a quantized layer's weight has no {name!r}; to change it, use wb.restore first")
        return getattr(self._values(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._values()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._values() @ other


class QuantizedLayer(QuantizedWeight):
    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        x_format: str | None = None,
        x_scale: torch.Tensor | None = None,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__(weight, x_format, x_scale)
        self.transposed = transposed
        is_parameter = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_parameter else nn.Parameter(bias, requires_grad=False))  # type: ignore[arg-type]
        self.bias: nn.Parameter | None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            if name == "x_scale":
                self._note_x_scale()
        elif value is not getattr(original_of(self), "weight", None):  # tie_weights only ties the original again
            raise TypeError("this layer is quantized, so its weight cannot be set or tied; use wb.restore first")

    @property
    def weight(self) -> QTensor:
        """[N, K], also in a Conv1D's place."""
        weight: LayerWeight = self._weight(LayerWeight)
        weight.transposed = self.transposed
        return weight
