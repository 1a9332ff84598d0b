"""The layer that takes a linear layer's place."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..backends.plan import ALIGNMENT
from ..backends.torch_private import is_any_autocast_enabled, tree_map_only
from ..core import Epilogue, Operand, Problem
from ..formats import STORAGE_NAMES, parse
from ..functional import QTensor, gated_linear, linear, quantize
from ..functional.checks import FLOATS
from ..functional.dispatch import UNFORCED, Call, Description, prepare
from ..functional.product import Product, describe
from ..functional.product_checks import check_gated, check_linear
from ..functional.quantized_library import fused_product
from ..functional.quantized_operands import goes_with_any_x
from ..functional.readonly import ADVICE, read_only
from ..functional.watched import is_plain
from ..selection import choice
from .quantized_weight import QuantizedWeight

# A layer's parts, and their names in LinearArgs.
OWN_NAMES = (
    ("codes", "weight"),
    ("scales", "weight_scales"),
    ("zeros", "weight_zeros"),
    ("tensor_scale", "weight_factors"),
    ("order", "order"),
    ("bias", "bias"),
)
UP_NAMES = (
    ("codes", "up"),
    ("scales", "up_scales"),
    ("zeros", "up_zeros"),
    ("tensor_scale", "up_factors"),
    ("bias", "up_bias"),
)

# Outside the layers, so that they copy and pickle as ever.
_latest: "WeakKeyDictionary[nn.Module, tuple[list[Any], Call]]" = WeakKeyDictionary()
choice.on_change.append(_latest.clear)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def original_of(layer: nn.Module) -> Any:
    """It is no child of the layer, so `.to()` and `state_dict` pass it by."""
    return vars(layer).get("_original")


def weight_of(module: Any) -> torch.Tensor:
    """As [N, K]."""
    weight: torch.Tensor = module.weight.detach()
    return weight.T if is_conv1d(module) else weight


def quantized_input(x: torch.Tensor, format: str | None, scale: torch.Tensor | None) -> torch.Tensor | QTensor:
    """A static scale is the second level of a format that has two."""
    if format and scale is not None and parse(format).rule.has_tensor_scale:
        return quantize(x, format, tensor_scale=scale)
    return quantize(x, format, scale) if format else x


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


def _by_rows(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> torch.Tensor:
    """nn.TransformerEncoder hands its layers a nested tensor, to leave out the padding."""
    if nested.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(function(nested.values()), nested.offsets(), nested.lengths())
    pieces = nested.unbind()
    return torch.nested.as_nested_tensor(list(function(torch.cat(pieces)).split([len(each) for each in pieces])))


class QuantizedLinear(QuantizedWeight):
    """With an `x_format`, it quantizes its input in each call, by `x_scale` if that is given."""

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

    def _operand(self, x: torch.Tensor) -> torch.Tensor | QTensor:
        return quantized_input(x, self.x_format, self._buffers["x_scale"])

    def _stored_operand(self) -> Operand:
        held = self._buffers
        parts = held["codes"], held["scales"], held["zeros"], held["order"], held["tensor_scale"]
        return Operand(*parts, self.format, None, self.in_features)

    def _product(self, x: torch.Tensor, up: "QuantizedLinear | None", activation: str | None) -> Product | None:
        """None unless x meets the weight as it is stored."""
        if not goes_with_any_x(parse(self.format), self._buffers["codes"]):
            return None
        up_weight, up_bias = (None, None) if up is None else (up._stored_operand(), up._parameters["bias"])
        epilogue = Epilogue(self._parameters["bias"], None, up_bias, None, activation)
        return Product(Operand(x), self._stored_operand(), epilogue, up_weight)

    def _run_weight_only(self, x: torch.Tensor, up: "QuantizedLinear | None", activation: str | None) -> Any:
        """With no QTensor made for it, nor after a first call a Product. None where it takes the public call."""
        if torch.compiler.is_compiling():
            # Tracing the checks would triple a model's compile time, and add guards to every step.
            fits = x.shape[-1] == self.in_features and x.dtype in FLOATS and not torch.is_grad_enabled()
            product = self._product(x, up, activation) if fits else None
            return None if product is None else fused_product(product, x.dtype, UNFORCED)
        tensors = {"x": x}
        for layer, names in ((self, OWN_NAMES),) if up is None else ((self, OWN_NAMES), (up, UP_NAMES)):
            for part, name in names:
                if (tensor := (layer._parameters if part == "bias" else layer._buffers)[part]) is not None:
                    tensors[name] = tensor
        if not is_plain(tensors.values()) or x.layout is not torch.strided:
            return None

        def described() -> Description:
            product = self._product(x, up, activation)
            return (
                describe(product, tensors, check_linear if up is None else check_gated) if product else Description({})
            )

        call = prepare((self._kind, activation), tensors, described)
        if call.plan is None:
            return None
        _latest[self] = self._state(x, up, activation)[0], call
        return call.run(tensors, (1.0, 1.0))[0]

    def _state(self, x: torch.Tensor, up: Any, activation: str | None) -> tuple[list[Any], list[torch.Tensor]]:
        """What tells one call from the last, and its tensors."""
        parts = [*self._buffers.values(), self._parameters["bias"]]
        parts += () if up is None else (*up._buffers.values(), up._parameters["bias"])
        state, tensors = [activation, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT], [x]
        for part in parts:
            if part is not None:
                state += part.data_ptr(), part.dtype, part.shape, part.stride()
                tensors.append(part)
        return state, tensors

    def _run_again(self, x: torch.Tensor, up: Any = None, activation: str | None = None) -> Any:
        """The last call, if this one is like it; else None. In eager decoding, the host's time is all that counts."""
        if torch.is_grad_enabled() or not is_plain((x,)) or is_any_autocast_enabled():
            return None
        if (latest := _latest.get(self)) is None or self.x_format or x.is_nested or x.layout is not torch.strided:
            return None
        state, tensors = self._state(x, up, activation)
        return latest[1].run_on(tensors, (1.0, 1.0))[0] if state == latest[0] else None

    def forward(self, input: torch.Tensor) -> Any:
        if (result := self._run_again(input)) is not None:
            return result
        if input.is_nested:
            return _by_rows(self.forward, input)
        x = self._as_it_is_taken(input)
        result = None if self.x_format else self._run_weight_only(x, None, None)
        return linear(self._operand(x), self._weight(), self._parameters["bias"]) if result is None else result

    def gated(self, x: torch.Tensor, up: "QuantizedLinear", activation: str) -> Any:
        """activation(self(x)) * up(x), in one kernel. The two have one format and shape, and no act-order."""
        if (result := self._run_again(x, up, activation)) is not None:
            return result
        if x.is_nested:
            return _by_rows(lambda rows: self.gated(rows, up, activation), x)
        x = self._as_it_is_taken(x)
        if not self.x_format and (result := self._run_weight_only(x, up, activation)) is not None:
            return result
        biases: dict[str, Any] = {"gate_bias": self._parameters["bias"], "up_bias": up._parameters["bias"]}
        return gated_linear(self._operand(x), self._weight(), up._weight(), activation=activation, **biases)

    def problem(self, m: int) -> Problem:
        dense, sizes = STORAGE_NAMES[self.dtype], (m, self.out_features, self.in_features)
        x = self.x_format or dense
        return Problem(*sizes, x, self.format, out=dense, bias=self.bias is not None, device=self.device.type)
