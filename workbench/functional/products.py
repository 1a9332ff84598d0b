"""The public products. Plain tensors go straight to the kernel; all else goes through the torch.library op."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from ..core import Config, Kernel
from .checks import Shape, Tensors, check_linear, check_matmul, check_scalars
from .eager import Options, multiply
from .layout import check_distinct_elements
from .library import product

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _is_plain(tensors: Tensors) -> bool:
    """Whether nothing is watching this call. The dispatcher would double its host time."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or (recording and tensor.requires_grad) or tensor.is_neg()
        ):
            return False
    return tensors[0] is not None and not tensors[0].is_meta


def _dispatched(
    tensors: Tensors, options: Options, scalars: tuple[float, float], checked: tuple[Shape, torch.dtype]
) -> torch.Tensor:
    a, b, bias, residual, out = tensors
    transposed, activation, tf32, kernel, config = options
    shape, dtype = checked
    if not torch.compiler.is_compiling():
        if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise TypeError("an operand has a forward-mode tangent; only reverse-mode gradients are supported")
        if out is not None:
            check_distinct_elements(out)
        if config is not None:
            config = Config(config)
    b = b.mT if transposed else b
    if residual is not None and min(a.dim(), b.dim()) == 1:
        residual = residual.expand(shape)
        residual = residual[..., None] if b.dim() == 1 else residual
        residual = residual.unsqueeze(-2) if a.dim() == 1 else residual
    forced = (None, None) if config is None else (" ".join(config), list(config.values()))
    name = kernel.name if isinstance(kernel, Kernel) else kernel
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    result: torch.Tensor = product(a, b, bias, residual, *scalars, activation, dtype, tf32, name, *forced)
    if result.dim() != len(shape):
        result = result.reshape(shape)
    return result if out is None else out.copy_(result)


def _run(
    tensors: Tensors, options: Options, scalars: tuple[float, float], check: Any, checked: tuple[Any, ...]
) -> torch.Tensor:
    if not _is_plain(tensors):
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
    options = False, None, tf32, kernel, config
    return _run((a, b, None, c, out), options, (float(alpha), float(beta)), check_matmul, (out_dtype,))


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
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

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". Unquantized operands are summed in fp32 under
    either `accumulate`. The other arguments are as for `matmul`.
    """
    options, checked = (True, activation, tf32, kernel, config), (out_dtype, activation, accumulate)
    return _run((x, weight, bias, residual, out), options, (1.0, 1.0), check_linear, checked)
