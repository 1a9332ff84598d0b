"""The public products. Plain tensors go straight to the kernel; all else goes through the torch.library op."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core import Epilogue, Kernel, Operand
from ..formats import parse, reference
from ..ops.linear import activate
from . import library
from .checks import CODES, FLOATS, Shape, check_tensor
from .dispatch import Forced, forced
from .layout import check_distinct_elements
from .product import Check, Product, multiply
from .product_checks import check_gated, check_linear, check_matmul, check_scalars
from .qtensor import QTensor, block_values
from .quantized_library import fused_product, weight_only_product
from .quantized_operands import is_weight_only, note_emulation, weight_operand, widened, x_operand
from .quantizer import check_scale
from .watched import is_plain, is_trained, refuse_tangents, tied


def _dense_by_library(product: Product, shape: Shape, dtype: torch.dtype, force: Forced) -> torch.Tensor:
    a, b = product.x.values, product.weight.values if product.is_matmul else product.weight.values.mT
    epilogue, residual = product.epilogue, product.epilogue.residual
    if residual is not None and min(a.dim(), b.dim()) == 1:
        residual = residual.expand(shape)
        residual = residual[..., None] if b.dim() == 1 else residual
        residual = residual.unsqueeze(-2) if a.dim() == 1 else residual
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    options = epilogue.alpha, epilogue.beta, epilogue.activation, dtype, product.tf32, *force.for_library()
    result: torch.Tensor = library.product(a, b, epilogue.bias, residual, *options)
    return result if result.dim() == len(shape) else result.reshape(shape)


def _linear_in_steps(product: Product, dtype: torch.dtype, force: Forced) -> torch.Tensor:
    """For a quantized weight: the product, and then an epilogue that autograd can follow."""
    weight, epilogue = product.weight, product.epilogue
    assert weight.scales is not None
    parts = weight.values, weight.scales.detach(), weight.zeros, weight.order, weight.factors, weight.format
    total = tied(weight_only_product(product.x.values, *parts, *force.for_library()), weight.scales)
    for addend in (epilogue.bias, epilogue.residual):
        total = total if addend is None else total + addend
    return (activate(total.clone(), epilogue.activation) if epilogue.activation else total).to(dtype)


def _by_library(product: Product, shape: Shape, dtype: torch.dtype, force: Forced) -> torch.Tensor:
    x, tensors, epilogue = product.x, list(product.tensors().values()), product.epilogue
    refuse_tangents(tensors)
    if product.out is not None and not torch.compiler.is_compiling():
        check_distinct_elements(product.out)
    if product.up is None and not product.weight.format:
        result = _dense_by_library(product, shape, dtype, force)
    elif product.up is None and not x.format and is_trained(x.values, epilogue.bias, epilogue.residual):
        result = _linear_in_steps(product, dtype, force)
    else:
        result = tied(fused_product(product, dtype, force), *(each for each in tensors if each is not product.out))
    return result if product.out is None else product.out.copy_(result)


def _run(product: Product, check: Check, force: Forced) -> torch.Tensor:
    tensors = product.tensors()
    if not is_plain(tensors.values()):
        return _by_library(product, *check(product), force)
    if product.epilogue.beta == 0 and "residual" in tensors:
        check(product)
        del tensors["residual"]  # as in BLAS: with beta 0, not even a NaN in c counts
    result = multiply(product, tensors, check, force)
    if product.out is not None:
        torch.autograd.graph.increment_version(result)  # so that autograd notices if it had saved `out`
    return result


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """alpha · a @ b + beta · c, with torch.matmul's shapes, summed in fp32 and rounded once.

    fp32 operands keep all their bits unless `tf32`. `kernel` and `config` force a choice. `out` is filled in place,
    with its own strides. `out_dtype` is by default its dtype, or else a's.
    """
    if type(alpha) is not float or type(beta) is not float or (c is None and beta):
        check_scalars(alpha, beta, c)
    epilogue = Epilogue(residual=c, alpha=float(alpha), beta=float(beta))
    product = Product(Operand(a), Operand(b), epilogue, None, out, out_dtype, tf32=tf32, is_matmul=True)
    return _run(product, check_matmul, forced(kernel, config))


def linear(
    x: torch.Tensor | QTensor,
    weight: torch.Tensor | QTensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: str = "accurate",
    tf32: bool = False,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """activation(x @ weight.T + bias + residual), for a weight of shape [N, K], summed in fp32 and rounded once.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". With `accumulate="fast"`, FP8 sums stay in the tensor
    cores, which keep about 14 bits. `out`, `out_dtype`, `tf32`, `kernel` and `config` are as for `matmul`.
    """
    epilogue, force = Epilogue(bias, residual, None, None, activation), forced(kernel, config)
    if not (isinstance(x, QTensor) or isinstance(weight, QTensor)):
        product = Product(Operand(x), Operand(weight), epilogue, None, out, out_dtype, accumulate, tf32)
        return _run(product, check_linear, force)
    (first, second), dequantized = operands_of(x_operand(x, weight), x, weight=weight)
    if dequantized and out is None and out_dtype is None:
        out_dtype = x.dtype
    result = _run(Product(first, second, epilogue, None, out, out_dtype, accumulate), check_linear, force)
    note_emulation(dequantized)
    return result


def operands_of(taken: Operand | None, x: Any, **weights: Any) -> tuple[list[Operand], str]:
    """From x as it is `taken`, if it is. Also says, in words, which had to be dequantized."""
    if taken is not None:
        dequantized = "x was" if isinstance(x, QTensor) and not taken.format else ""
        return [taken, *(weight_operand(weight) for weight in weights.values())], dequantized
    if any(isinstance(each, QTensor) for each in (x, *weights.values())):
        return widened(x=x, **weights), "the operands were"
    return [Operand(each) for each in (x, *weights.values())], ""


def gated_linear(
    x: torch.Tensor | QTensor,
    gate: torch.Tensor | QTensor,
    up: torch.Tensor | QTensor,
    *,
    activation: str | None = "silu",
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: torch.Tensor | float | None = None,
    accumulate: str = "accurate",
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor | QTensor:
    """activation(x @ gate.T + gate_bias) * (x @ up.T + up_bias), in one kernel: SwiGLU, or GeGLU with "gelu".

    With an FP8 `out_dtype`, the result is a QTensor whose one scale is `out_scale`. `accumulate`, `kernel` and `config`
    are as for `wb.linear`.
    """
    taken = x_operand(x, gate, up)
    unlike = taken is None and is_weight_only(gate) and is_weight_only(up) and out_scale is None
    (first, second, third), dequantized = operands_of(x_operand(x, gate) if unlike else taken, x, gate=gate, up=up)
    if dequantized and out is None and out_dtype is None:
        out_dtype = x.dtype
    if out_scale is not None:
        check_scale("out_scale", out_scale)
        check_tensor("x", first.values, (*FLOATS, *CODES))
        out_scale = block_values("out_scale", out_scale, parse("e4m3"), first.values).float().reshape(())
    epilogue = Epilogue(gate_bias, None, up_bias, out_scale, activation)
    product = Product(first, second, epilogue, third, out, out_dtype, accumulate)
    if unlike or (not first.format and out_scale is None and is_trained(*product.tensors().values())):
        # From two products, which autograd can follow, and whose weights need not be alike.
        dtype = check_gated(product)[1]
        if taken is None and not unlike:
            x, gate, up = first.values, second.values, third.values
        both: dict[str, Any] = {"out_dtype": torch.float32, "kernel": kernel, "config": config}
        result = linear(x, gate, gate_bias, activation=activation, **both) * linear(x, up, up_bias, **both)
        result = result.to(dtype) if out is None else out.copy_(result)
    else:
        result = _run(product, check_gated, forced(kernel, config))
    note_emulation(dequantized)
    if out_scale is None:
        return result
    form = parse(result.dtype)
    return QTensor(reference.Quantized(result, out_scale.reshape((1,) * result.dim())), form, x.dtype, result.shape)
