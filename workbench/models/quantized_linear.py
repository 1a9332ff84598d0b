"""The layer that takes a linear layer's place."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..backends.plan import ALIGNMENT
from ..backends.torch_private import is_any_autocast_enabled
from ..core import Epilogue, Operand, Problem
from ..formats import STORAGE_NAMES, parse
from ..functional import QTensor, gated_linear, linear, quantize
from ..functional.checks import FLOATS
from ..functional.dispatch import UNFORCED, Call, Description, prepare
from ..functional.product import Product, describe
from ..functional.product_checks import check_gated, check_linear
from ..functional.quantized_library import fused_product
from ..functional.quantized_operands import goes_with_any_x
from ..functional.watched import is_plain
from ..selection import choice
from .lora import admit_to_peft
from .quantized_layer import QuantizedLayer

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


def weight_of(module: Any) -> torch.Tensor:
    """As [N, K]."""
    weight: torch.Tensor = module.weight.detach()
    return weight.T if is_conv1d(module) else weight


def quantized_input(x: torch.Tensor, format: str | None, scale: torch.Tensor | None) -> torch.Tensor | QTensor:
    """A static scale is the second level of a format that has two."""
    if format and scale is not None and parse(format).rule.has_tensor_scale:
        return quantize(x, format, tensor_scale=scale)
    return quantize(x, format, scale) if format else x


def _by_rows(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> torch.Tensor:
    """nn.TransformerEncoder hands its layers a nested tensor, to leave out the padding."""
    if nested.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(function(nested.values()), nested.offsets(), nested.lengths())
    pieces = nested.unbind()
    return torch.nested.as_nested_tensor(list(function(torch.cat(pieces)).split([len(each) for each in pieces])))


class _StraightThrough(torch.autograd.Function):
    """The product of a quantized x, with the gradients that it would have of x itself."""

    @staticmethod
    def forward(ctx: Any, product: Any, rounded: Any, x: torch.Tensor, *biases: torch.Tensor | None) -> Any:
        ctx.product = product
        ctx.save_for_backward(x, *biases)
        return product(rounded(x), *biases)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        given = [each if each is None else each.detach().requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad():
            ctx.product(*given).backward(gradient)
        return None, None, *(each if each is None else each.grad for each in given)


class QuantizedLinear(QuantizedLayer):
    """With an `x_format`, it quantizes its input in each call, by `x_scale` if that is given."""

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
        return self._of_operand(self._linear, x, self._parameters["bias"]) if result is None else result

    def _linear(self, x: torch.Tensor | QTensor, bias: torch.Tensor | None) -> Any:
        return linear(x, self._weight(), bias)

    def _of_operand(self, product: Callable[..., Any], x: torch.Tensor, *biases: torch.Tensor | None) -> Any:
        if self.x_format and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _StraightThrough.apply(product, self._operand, x, *biases)
        return product(self._operand(x), *biases)

    def gated(self, x: torch.Tensor, up: "QuantizedLinear", activation: str) -> Any:
        """activation(self(x)) * up(x), in one kernel. The two have one format and shape, and no act-order."""
        if (result := self._run_again(x, up, activation)) is not None:
            return result
        if x.is_nested:
            return _by_rows(lambda rows: self.gated(rows, up, activation), x)
        x = self._as_it_is_taken(x)
        if not self.x_format and (result := self._run_weight_only(x, up, activation)) is not None:
            return result

        def product(x: Any, bias: Any, up_bias: Any) -> Any:
            return gated_linear(x, self._weight(), up._weight(), activation=activation, gate_bias=bias, up_bias=up_bias)

        return self._of_operand(product, x, self._parameters["bias"], up._parameters["bias"])

    def problem(self, m: int) -> Problem:
        dense, sizes = STORAGE_NAMES[self.dtype], (m, self.out_features, self.in_features)
        x = self.x_format or dense
        return Problem(*sizes, x, self.format, out=dense, bias=self.bias is not None, device=self.device.type)


admit_to_peft(QuantizedLinear)
