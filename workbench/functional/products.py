"""The public products. Plain tensors go straight to the kernel; all else goes through the torch.library op."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from ..core import Config, Kernel
from ..formats import parse, reference
from .calls import is_plain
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
from .layout import check_distinct_elements
from .library import fused_product, product
from .qtensor import QTensor, block_values
from .quantized_operands import by_rows, note_emulation, runs_natively, widened
from .quantizer import check_scale, tied


def _dispatched(
    tensors: Tensors, options: Options, scalars: tuple[float, float], checked: tuple[Shape, torch.dtype]
) -> torch.Tensor:
    a, b, bias, residual, out = tensors[:5]
    transposed, activation, tf32, kernel, config, formats, accumulate = options
    shape, dtype = checked
    if not torch.compiler.is_compiling():
        if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise TypeError("an operand has a forward-mode tangent; only reverse-mode gradients are supported")
        if out is not None:
            check_distinct_elements(out)
        if config is not None:
            config = Config(config)
    name = kernel.name if isinstance(kernel, Kernel) else kernel
    forced = (name, None, None) if config is None else (name, " ".join(config), list(config.values()))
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
    if type(x) is not QTensor and type(weight) is not QTensor:
        options = Options(True, activation, tf32, kernel, config)
        return _run((x, weight, bias, residual, out), options, (1.0, 1.0), check_linear, checked)
    if isinstance(x, QTensor) and isinstance(weight, QTensor) and runs_natively(x, weight):
        x_scales, x_format = by_rows(x)
        options = Options(True, activation, False, kernel, config, (x_format, weight.format), accumulate)
        tensors: Tensors = x.codes, weight.codes, bias, residual, out, x_scales, weight.scales
        return _run(tensors, options, (1.0, 1.0), check_linear, (*checked, x.dtype))
    tensors = (*widened(x=x, weight=weight), bias, residual, out)
    checked = x.dtype if out is None and out_dtype is None else out_dtype, activation, accumulate
    result = _run(tensors, Options(True, activation, False, kernel, config), (1.0, 1.0), check_linear, checked)
    note_emulation()
    return result


def _gated_in_steps(tensors: Tensors, options: Options, checked: tuple[Any, ...]) -> torch.Tensor:
    """From two products, which autograd can follow."""
    x, gate, gate_bias, _, out, _, _, up, _, up_bias, _ = tensors
    _, dtype = check_gated(tensors, *checked)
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
    native = runs_natively(x, gate, up)
    emulated = not native and any(isinstance(operand, QTensor) for operand in (x, gate, up))
    operands: list[Any] = widened(x=x, gate=gate, up=up) if emulated else [x, gate, up]
    scales: list[Any] = [None] * 3
    formats = None
    if native:
        x_scales, x_format = by_rows(operands[0])
        formats, scales = (x_format, operands[1].format), [x_scales, operands[1].scales, operands[2].scales]
        operands = [operand.codes for operand in operands]
    if emulated and out is None and out_dtype is None:
        out_dtype = x.dtype
    if out_scale is not None:
        check_scale("out_scale", out_scale)
        check_tensor("x", operands[0], (*FLOATS, *CODES))
        out_scale = block_values("out_scale", out_scale, parse("e4m3"), operands[0]).float().reshape(())
    tensors = (*operands[:2], gate_bias, None, out, *scales[:2], operands[2], scales[2], up_bias, out_scale)
    options = Options(True, activation, False, kernel, config, formats, accumulate if native else "accurate")
    checked = out_dtype, activation, accumulate, x.dtype if native else None
    trained = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    if trained and not native and out_scale is None:
        result = _gated_in_steps(tensors, options, checked)
    else:
        result = _run(tensors, options, (1.0, 1.0), check_gated, checked)
    if emulated:
        note_emulation()
    if out_scale is None:
        return result
    form = parse(result.dtype)
    return QTensor(reference.Quantized(result, out_scale.reshape((1,) * result.dim())), form, x.dtype)
