"""A model's linear layers as the decoder calls them: merged, gated, and with the norm before them folded in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from ...core import Epilogue, Operand
from ...formats import parse
from ...formats.reference import Quantized
from ...functional import QTensor, gated_linear, linear, rms_norm
from ...functional.decoding import chained_product
from ...functional.product import Product
from ...functional.quantized_operands import weight_operand, x_operand
from ..quantized_linear import QuantizedLinear, quantized_input
from .blocks import Norm
from .program import Part, Run
from .stacking import stacked


def _parts(layer: Any) -> list[Any]:
    return [layer.codes, layer.scales, layer.zeros] if isinstance(layer, QuantizedLinear) else [layer.weight]


def _kind(layer: Any) -> tuple[Any, ...]:
    """Layers of one kind take x in the same way, and one kernel reads them all."""
    dtypes = [getattr(each, "dtype", None) for each in _parts(layer)]
    if not isinstance(layer, QuantizedLinear):
        return (*dtypes,)
    return *dtypes, layer.format, layer.x_format, layer.static_scale, layer.order is None or layer.order.tolist()


def _can_stack(layers: Sequence[Any], immovable: set[int]) -> bool:
    if any(part is not None and part.data_ptr() in immovable for each in layers for part in (*_parts(each), each.bias)):
        return False
    if any((_kind(each), each.bias is None) != (_kind(layers[0]), layers[0].bias is None) for each in layers):
        return False
    if not isinstance(layers[0], QuantizedLinear):
        return True
    height = parse(layers[0].format).block_rows
    return bool(height) and all(each.tensor_scale is None and each.out_features % height == 0 for each in layers)


@dataclass(frozen=True)
class Projection:
    layers: tuple[Any, ...]
    weight: Any  # a Tensor or a QTensor
    bias: torch.Tensor | None
    x_format: str | None = None
    x_scale: torch.Tensor | None = None
    up: "Projection | None" = None
    activation: str | None = None

    @classmethod
    def of(cls, *layers: Any) -> "Projection":
        """Several must be able to stack."""
        first, parts = layers[0], [[*_parts(layer), layer.bias] for layer in layers]
        *stored, bias = parts[0] if len(layers) == 1 else map(stacked, zip(*parts, strict=True))
        bias = None if bias is None else bias.detach()
        if not isinstance(first, QuantizedLinear):
            return cls(layers, stored[0].detach(), bias)
        shape = torch.Size((sum(layer.out_features for layer in layers), first.in_features))
        codes, scales, zeros = stored
        weight = QTensor(
            Quantized(codes, scales, zeros, first.tensor_scale), parse(first.format), first.dtype, shape, first.order
        )
        return cls(layers, weight, bias, first.x_format, first.x_scale)

    @classmethod
    def gated(cls, gate: Any, up: Any, activation: str | None) -> "Projection":
        return replace(cls.of(gate), layers=(gate, up), up=cls.of(up), activation=activation)

    @cached_property
    def _is_one_kernel(self) -> bool:
        return self.up is None or (_kind(self.layers[0]) == _kind(self.layers[1]) and not self._has_order)

    @property
    def _has_order(self) -> bool:
        return getattr(self.weight, "_order", None) is not None

    def _operand(self, x: torch.Tensor) -> Any:
        return quantized_input(x, self.x_format, self.x_scale)

    def _is_native(self, x: torch.Tensor) -> bool:
        """Whether its calls do all the work, with no step of torch's between them."""
        if not isinstance(self.weight, QTensor) or not self._is_one_kernel:
            return self._is_one_kernel
        if self.x_format and not (parse(self.x_format).is_plain_byte and parse(self.x_format).block_rows <= 1):
            return False
        taken = x_operand(self._operand(x) if self.x_format else x, self.weight)
        return taken is not None and bool(taken.format) == bool(self.x_format)

    def _multiply(self, x: Any, out: torch.Tensor, residual: torch.Tensor | None) -> None:
        if self.up is None:
            linear(x, self.weight, self.bias, residual=residual, out=out)
        else:
            biases: dict[str, Any] = {"gate_bias": self.bias, "up_bias": self.up.bias}
            gated_linear(x, self.weight, self.up.weight, activation=self.activation, out=out, **biases)

    def _in_steps(self, x: torch.Tensor, out: torch.Tensor, residual: torch.Tensor | None) -> None:
        if self.up is None or self._is_one_kernel:
            return self._multiply(self._operand(x), out, residual)
        gate = linear(self._operand(x), self.weight, self.bias, activation=self.activation, out_dtype=torch.float32)
        out.copy_(gate * linear(self.up._operand(x), self.up.weight, self.up.bias, out_dtype=torch.float32))

    def _weight_operand(self) -> Operand:
        return weight_operand(self.weight) if isinstance(self.weight, QTensor) else Operand(self.weight)

    def _product(self, x: torch.Tensor, out: torch.Tensor, residual: torch.Tensor | None) -> Product:
        epilogue = Epilogue(self.bias, residual, self.up.bias if self.up else None, None, self.activation)
        return Product(
            Operand(x), self._weight_operand(), epilogue, self.up._weight_operand() if self.up else None, out
        )

    def __call__(
        self, run: Run, name: str, x: torch.Tensor, out: torch.Tensor, norm: Norm | None = None, *, add: bool = False
    ) -> None:
        """Into `out`, or with `add` onto it."""
        part, residual, is_native = Part(name, self.layers), out if add else None, self._is_native(x)
        if is_native and not self.x_format and (call := chained_product(self._product(x, out, residual), *norm or ())):
            run(part, call)
            return
        taken: Any = x
        if norm:
            format = self.x_format if is_native and self.x_scale is None else None
            taken = run(part._replace(name="norm"), partial(rms_norm, x, norm.weight, eps=norm.eps, format=format))
        if not is_native:
            run(part, partial(self._in_steps, taken, out, residual), is_native=False)
            return
        if self.x_format and not isinstance(taken, QTensor):
            taken = run(part._replace(name="quantize"), partial(self._operand, taken))
        run(part, partial(self._multiply, taken, out, residual))


class Merged:
    """Layers that share x, with their outputs side by side: one product if they are alike."""

    def __init__(self, layers: Sequence[Any], immovable: set[int]) -> None:
        self._members = [Projection.of(*layers)] if _can_stack(layers, immovable) else list(map(Projection.of, layers))

    def __call__(self, run: Run, name: str, x: torch.Tensor, out: torch.Tensor, norm: Norm) -> None:
        if len(self._members) == 1:
            return self._members[0](run, name, x, out, norm)
        x = run(Part("norm"), partial(rms_norm, x, norm.weight, eps=norm.eps))
        for member, columns in zip(
            self._members, out.split([m.weight.shape[0] for m in self._members], 1), strict=True
        ):
            member(run, name, x, columns)
