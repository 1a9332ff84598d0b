"""The public products. Plain tensors go straight to the kernel; all else goes through the torch.library op."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core import Kernel
from ..formats import parse, reference
from ..ops.linear import activate
from . import dispatch
from .calls import is_plain, refuse_tangents
from .checks import (
    CODES,
    FIELDS,
    FLOATS,
    Shape,
    Tensors,
    check_gated,
    check_linear,
    check_matmul,
    check_scalars,
    check_tensor,
)
from .eager import Options, multiply, with_out
from .frozen import frozen_product
from .layout import check_distinct_elements
from .library import fused_product, product
from .qtensor import QTensor, block_values
from .quantized_operands import goes_with_any_x, native, note_emulation, widened
from .quantizer import check_scale, tied


def _trained(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def _check_watched(tensors: Tensors) -> None:
    refuse_tangents(tensors)
    if not torch.compiler.is_compiling() and tensors[4] is not None:
        check_distinct_elements(tensors[4])


def _dispatched(
    tensors: Tensors, options: Options, scalars: tuple[float, float], checked: tuple[Shape, torch.dtype]
) -> torch.Tensor:
    a, b, bias, residual, out = tensors[:5]
    transposed, activation, tf32, kernel, config, formats, accumulate, _ = options
    shape, dtype = checked
    _check_watched(tensors)
    forced = dispatch.forced(kernel, config)
    result: torch.Tensor
    if len(tensors) > 5:
        given = [*with_out(tensors, None), *[None] * (len(FIELDS) - len(tensors))]
        detached = [None if tensor is None else tensor.detach() for tensor in given]
        result = tied(fused_product(detached, " ".join(formats or ()), activation, dtype, accumulate, *forced), *given)
        return result if out is None else out.copy_(result)
    b = b.mT if transposed else b
    if residual is not None and min(a.dim(), b.dim()) == 1:
        residual = residual.expand(shape)
        residual = residual[..., None] if b.dim() == 1 else residual
        residual = residual.unsqueeze(-2) if a.dim() == 1 else residual
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    result = product(a, b, bias, residual, *scalars, activation, dtype, tf32, *forced)
    if result.dim() != len(shape):
        result = result.reshape(shape)
    return result if out is None else out.copy_(result)


def _run(
    tensors: Tensors, options: Options, scalars: tuple[float, float], check: Any, checked: tuple[Any, ...]
) -> torch.Tensor:
    if not is_plain(tensors):
        return _dispatched(tensors, options, scalars, check(tensors, *checked))
    if tensors[3] is not None and scalars[1] == 0:
        check(tensors, *checked)
        tensors = (*tensors[:3], None, tensors[4])  # as in BLAS: with beta 0, not even a NaN in c counts
    result = multiply(tensors, options, scalars, check, checked)
    if tensors[4] is not None:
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

    fp32 operands keep all their bits unless `tf32`. `kernel` and `config` force a choice.
    """
    if type(alpha) is not float or type(beta) is not float or (c is None and beta):
        check_scalars(alpha, beta, c)
    options = Options(False, None, tf32, kernel, config)
    return _run((a, b, None, c, out), options, (float(alpha), float(beta)), check_matmul, (out_dtype,))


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
    cores, which keep about 14 bits. The other arguments are as for `matmul`.
    """
    checked = out_dtype, activation, accumulate
    if not (isinstance(x, QTensor) or isinstance(weight, QTensor)):
        options = Options(True, activation, tf32, kernel, config)
        return _run((x, weight, bias, residual, out), options, (1.0, 1.0), check_linear, checked)
    given = native(x, weight)
    dequantized = given is None or (given.stands_for is None and isinstance(x, QTensor))
    if dequantized and out is None and out_dtype is None:
        checked = getattr(x, "dtype", None), activation, accumulate
    if given is None or not isinstance(weight, QTensor):
        tensors: Tensors = (*widened(x=x, weight=weight), bias, residual, out)
        result = _run(tensors, Options(True, activation, False, kernel, config), (1.0, 1.0), check_linear, checked)
        note_emulation()
        return result
    options = Options(True, activation, False, kernel, config, given.formats, accumulate)
    tensors, length = (given.x, weight._stored, bias, residual, out, given.x_scales, weight.scales), None
    if goes_with_any_x(weight):
        tensors, length = (*tensors, None, None, None, None, weight.zeros, None, weight._order), weight.shape[-1]
    if given.stands_for is None and _trained(given.x, bias, residual):
        result = _linear_in_steps(tensors, options, check_linear(tensors, *checked, None, length)[1])
    else:
        result = _run(tensors, options, (1.0, 1.0), check_linear, (*checked, given.stands_for, length))
    if dequantized:
        note_emulation("x was")
    return result


def _linear_in_steps(tensors: Tensors, options: Options, dtype: torch.dtype) -> torch.Tensor:
    """For an integer weight: the product, and then an epilogue that autograd can follow."""
    _check_watched(tensors)
    x, codes, bias, residual, out, _, scales, *_, zeros, _, order = tensors
    assert options.formats
    forced = dispatch.forced(options.kernel, options.config)
    total = tied(frozen_product(x, codes, scales.detach(), zeros, order, options.formats[1], *forced), scales)
    for addend in (bias, residual):
        total = total if addend is None else total + addend
    total = activate(total.clone(), options.activation) if options.activation else total
    return total.to(dtype) if out is None else out.copy_(total)


def _gated_in_steps(operands: list[Any], tensors: Tensors, options: Options, dtype: torch.dtype) -> torch.Tensor:
    """From two products, which autograd can follow, and whose weights need not be alike."""
    (x, gate, up), gate_bias, out, up_bias = operands, tensors[2], tensors[4], tensors[9]
    both: dict[str, Any] = {"out_dtype": torch.float32, "kernel": options.kernel, "config": options.config}
    result = linear(x, gate, gate_bias, activation=options.activation, **both) * linear(x, up, up_bias, **both)
    return result.to(dtype) if out is None else out.copy_(result)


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

    With an FP8 `out_dtype`, the result is a QTensor whose one scale is `out_scale`.
    """
    operands: list[Any] = [x, gate, up]
    as_stored = goes_with_any_x(gate) and goes_with_any_x(up)
    given = native(x, gate, up)
    unlike = given is None and as_stored and out_scale is None
    given = native(x, gate) if unlike else given
    emulated = given is None and any(isinstance(operand, QTensor) for operand in operands)
    x_dequantized = given is not None and given.stands_for is None and isinstance(x, QTensor)
    if emulated:
        operands = widened(x=x, gate=gate, up=up)
    if (emulated or x_dequantized) and out is None and out_dtype is None:
        out_dtype = x.dtype
    named: dict[str, Any] = dict(zip(("x", "weight", "up"), operands, strict=True)) | {
        "bias": gate_bias,
        "up_bias": up_bias,
        "out": out,
    }
    if given is not None:
        named |= {"x": given.x, "x_scales": given.x_scales, "order": operands[1]._order}
        for name, each in (("weight", operands[1]), ("up", operands[2])):
            named |= {name: each._stored, f"{name}_scales": each.scales, f"{name}_zeros": each.zeros}
    if out_scale is not None:
        check_scale("out_scale", out_scale)
        check_tensor("x", named["x"], (*FLOATS, *CODES))
        named["out_scale"] = out_scale = (
            block_values("out_scale", out_scale, parse("e4m3"), named["x"]).float().reshape(())
        )
    tensors = tuple(named.get(name) for name in FIELDS)
    formats, stands_for = (None, None) if given is None else (given.formats, given.stands_for)
    options = Options(True, activation, False, kernel, config, formats, accumulate if formats else "accurate")
    lengths = (gate.shape[-1], up.shape[-1]) if as_stored and formats else (None, None)
    checked = out_dtype, activation, accumulate, stands_for, lengths
    if unlike or (stands_for is None and out_scale is None and _trained(*tensors)):
        result = _gated_in_steps(operands, tensors, options, check_gated(tensors, *checked)[1])
    else:
        result = _run(tensors, options, (1.0, 1.0), check_gated, checked)
    if emulated or x_dequantized:
        note_emulation("the operands were" if emulated else "x was")
    if out_scale is None:
        return result
    form = parse(result.dtype)
    return QTensor(reference.Quantized(result, out_scale.reshape((1,) * result.dim())), form, x.dtype, result.shape)
