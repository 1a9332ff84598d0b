"""Checks a product's arguments, and gives its output's shape and dtype. It reads only metadata, so it can be traced."""

from numbers import Real
from typing import Any

import torch

from ..core import Operand
from ..core.problem import ACCUMULATIONS, ACTIVATIONS, check_one_of
from .checks import CODES, FLOATS, FP8, Shape, broadcast, check_alike, layer_shape, product_shape
from .product import Product


def _check_output(product: Product, shape: Shape, addend_name: str = "residual") -> tuple[Shape, torch.dtype]:
    addend, out, out_dtype = product.epilogue.residual, product.out, product.out_dtype
    if addend is not None and broadcast(addend.shape, shape) != shape:
        raise ValueError(f"{addend_name} has shape {tuple(addend.shape)}; it must broadcast to the output's, {shape}")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be torch.float16, torch.bfloat16 or torch.float32")
    if out is None:
        usual = product.x.values.dtype if product.x.stands_for is None else product.x.stands_for
        return shape, usual if out_dtype is None else out_dtype
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must have shape {shape}")
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out has dtype {out.dtype} and out_dtype is {out_dtype}; they must be the same")
    return shape, out.dtype


def check_matmul(product: Product) -> tuple[Shape, torch.dtype]:
    a, b = product.x.values, product.weight.values
    check_alike({"a": a, "b": b}, {"c": product.epilogue.residual, "out": product.out})
    return _check_output(product, product_shape(a.shape, b.shape), "c")


def check_scalars(alpha: Any, beta: Any, c: Any) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, (float, int, Real)):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    if c is None and beta != 0:
        raise ValueError(f"beta is {beta}, but c is None; give c, or leave beta at 0")


def _layer_shape(x: torch.Tensor, name: str, weight: torch.Tensor, bias_name: str, bias: torch.Tensor | None) -> Shape:
    if weight.dim() < 2 or weight.shape[-1] != x.shape[-1] or broadcast(x.shape[:-2], weight.shape[:-2]) is None:
        raise ValueError(
            f"{name} has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} it must be [N, {x.shape[-1]}], "
            "or a batch of those that broadcasts with x"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[-2],):
        raise ValueError(f"{bias_name} has shape {tuple(bias.shape)}; it must have shape ({weight.shape[-2]},)")
    return layer_shape(x, weight)


def _unpacked(x: Any, weight: Operand) -> Any:
    """Stands for a weight that goes with any x: it has its true shape, and x's dtype."""
    if weight.length is None or not isinstance(x, torch.Tensor):
        return weight.values
    return weight.values.new_empty((), dtype=x.dtype).expand(*weight.values.shape[:-1], weight.length)


def _check_layer(product: Product, operands: dict[str, Any], optional: dict[str, Any]) -> None:
    check_alike(operands, {**optional, "out": product.out}, FLOATS if product.x.stands_for is None else CODES)
    check_one_of("activation", product.epilogue.activation, ACTIVATIONS)
    check_one_of("accumulate", product.accumulate, ACCUMULATIONS)


def check_linear(product: Product) -> tuple[Shape, torch.dtype]:
    x, epilogue = product.x.values, product.epilogue
    weight = _unpacked(x, product.weight)
    _check_layer(product, {"x": x, "weight": weight}, {"bias": epilogue.bias, "residual": epilogue.residual})
    return _check_output(product, _layer_shape(x, "weight", weight, "bias", epilogue.bias))


def check_gated(product: Product) -> tuple[Shape, torch.dtype]:
    assert product.up is not None
    x, epilogue, out_dtype = product.x.values, product.epilogue, product.out_dtype
    gate, up, out_scale = _unpacked(x, product.weight), _unpacked(x, product.up), epilogue.out_scale
    optional = {"gate_bias": epilogue.bias, "up_bias": epilogue.up_bias, "out_scale": out_scale}
    _check_layer(product, {"x": x, "gate": gate, "up": up}, optional)
    if up.shape != gate.shape:
        raise ValueError(f"up has shape {tuple(up.shape)} and gate {tuple(gate.shape)}; they must be the same")
    _layer_shape(x, "gate", gate, "gate_bias", epilogue.bias)
    shape = _layer_shape(x, "up", up, "up_bias", epilogue.up_bias)
    if (out_scale is not None) != (out_dtype in FP8) or (out_scale is not None and product.out is not None):
        raise ValueError(f"out_dtype is {out_dtype}; an FP8 out_dtype and out_scale go together, and without out")
    return _check_output(product, shape) if out_scale is None else (shape, out_dtype)
