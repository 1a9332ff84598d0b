"""wb.grouped_linear."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ..backends.plan import stand_in
from ..core import Kernel, Operand, Problem, scratch
from ..core.machine import machine_of
from ..core.problem import ACTIVATIONS, check_one_of
from ..formats import STORAGE_NAMES
from ..ops.grouped_linear import ends_of, spans
from ..ops.linear import LinearArgs, activate
from . import dispatch
from .checks import FLOATS, check_parts, check_tensor
from .dispatch import Description, Forced
from .layout import Named
from .products import operands_of
from .qtensor import QTensor
from .quantized_operands import note_emulation, x_operand
from .watched import is_plain, is_trained, refuse_tangents, tied

WHOLE = (torch.int32, torch.int64)
GROUPED_NAMES = "x", "x_scales", "weight", "weight_scales", "weight_zeros", "order", "weight_factors", "counts", "bias"

Parts = list[torch.Tensor | None]


def check_operand(name: str, given: Any, shape: tuple[int | str, ...], x: Any, dtypes: Any = None) -> None:
    """A size that is a word may be any. With no `dtypes`, it is a float tensor or a QTensor."""
    if isinstance(given, QTensor) and dtypes is None:
        check_parts(name, given._form, tuple(given.shape), given._parts(), given._order)
    else:
        check_tensor(name, given, dtypes or FLOATS)
    if len(given.shape) != len(shape) or any(
        isinstance(a, int) and a != b for a, b in zip(shape, given.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {tuple(given.shape)}; it must be [{', '.join(map(str, shape))}]")
    if given.device != x.device:
        raise ValueError(f"{name} is on {given.device} and x on {x.device}; use one device")


def check_weights(name: str, weight: Any, bias: Any, shape: tuple[int | str, ...], x: Any) -> None:
    check_operand(name, weight, shape, x)
    if not isinstance(weight, QTensor) and not isinstance(x, QTensor) and weight.dtype != x.dtype:
        raise TypeError(f"{name} has dtype {weight.dtype} and x has {x.dtype}; they must be the same")
    if bias is not None:
        check_operand("bias" if name == "weight" else f"{name}_bias", bias, tuple(weight.shape[:2]), x, FLOATS)


def by_name(names: tuple[str, ...], parts: Parts) -> Named:
    return {name: each for name, each in zip(names, parts, strict=True) if each is not None}


def device_name(x: torch.Tensor) -> str:
    return "" if x.is_meta else x.device.type


def for_each_group(tensors: Named, groups: int) -> dict[str, Any]:
    """One scale for all groups is repeated."""
    return {name: each.expand(groups, -1, -1) if each.dim() == 3 else each for name, each in tensors.items()}


def stand_ins_of(tensors: Named, groups: int) -> tuple[Named, dict[str, Any]]:
    """And their views, for each group."""
    named = {name: stand_in(each) for name, each in tensors.items()}
    return named, for_each_group(named, groups)


def _empty_product(x: list[Any], x_format: str, weight: list[Any], *rest: Any) -> torch.Tensor:
    out: torch.Tensor = x[0].new_empty(len(x[0]), weight[0].shape[1], dtype=rest[4])
    return out


def grouped_problem(x: list[Any], x_format: str, weight: list[Any], weight_format: str, *rest: Any) -> Problem:
    """From the library op's arguments."""
    (m, k), (groups, n, _), (bias, activation, dtype) = x[0].shape, weight[0].shape, rest[1:4]
    traits: dict[str, Any] = {"out": STORAGE_NAMES[dtype], "bias": bias is not None, "activation": activation}
    traits |= {"op": "grouped_linear", "batch": groups, "device": device_name(x[0])}
    return Problem(m, n, k, x_format or STORAGE_NAMES[x[0].dtype], weight_format, **traits)


def _grouped(
    x: list[torch.Tensor | None],
    x_format: str,
    weight: list[torch.Tensor | None],
    weight_format: str,
    counts: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> torch.Tensor:
    """x and the weight are Operands' tensors."""
    tensors = by_name(GROUPED_NAMES, [*x[:2], *weight, counts, bias])
    m, (groups, n, _), device = len(tensors["x"]), tensors["weight"].shape, counts.device

    def described() -> Description:
        problem = grouped_problem(x, x_format, weight, weight_format, counts, bias, activation, dtype)
        named, views = stand_ins_of(tensors, groups)
        named["out"] = scratch((m, n), dtype)
        fields: dict[str, Any] = {"bias": None, "residual": None, "alpha": 1.0, "beta": 1.0, "out": named["out"]}
        args = LinearArgs(**fields | views, activation=activation, machine=machine_of(str(device)))
        return Description(named, problem, args)

    if not m * n * groups:
        return torch.zeros(m, n, dtype=dtype, device=device)
    settings = "grouped_linear", x_format, weight_format, activation, dtype
    return dispatch.prepare(settings, tensors, described, Forced.from_library(forced, knobs, values)).run(tensors)[0]


def _weight_gradient(gradient: torch.Tensor, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    found = x.new_zeros(len(counts), gradient.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for group, rows in spans(counts, len(x)):
            found[group] = gradient[rows].T @ x[rows].float()
    return found


grouped_op = torch.library.custom_op("workbench::grouped_linear", _grouped, mutates_args=())
grouped_op.register_fake(_empty_product)
weight_gradient_op = torch.library.custom_op("workbench::grouped_weight_gradient", _weight_gradient, mutates_args=())
weight_gradient_op.register_fake(lambda gradient, x, counts: x.new_empty(len(counts), gradient.shape[1], x.shape[1]))


def _bare(x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, dtype: torch.dtype, *force: Any) -> Any:
    return grouped_op(Operand(x).tensors(), "", Operand(weight).tensors(), "", counts, None, None, dtype, *force)


class _Trained(torch.autograd.Function):
    """The bare product of unquantized operands, in fp32."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, *force: Any) -> Any:
        ctx.save_for_backward(x, weight, counts)
        return _bare(x, weight, counts, torch.float32, *force)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        x, weight, counts = ctx.saved_tensors
        of_x = None
        if ctx.needs_input_grad[0]:
            of_x = _bare(gradient.to(x.dtype), weight.mT, counts, x.dtype, None, None, None)
        return of_x, weight_gradient_op(gradient, x, counts) if ctx.needs_input_grad[1] else None, *[None] * 4


def _in_steps(
    x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, bias: Any, activation: Any, force: Forced
) -> Any:
    """With an epilogue that autograd can follow."""
    total, groups = _Trained.apply(x, weight, counts, *force.for_library()), len(counts)
    if bias is not None and groups:
        owners = torch.searchsorted(ends_of(counts, len(x)), torch.arange(len(x), device=x.device), right=True)
        total = total + bias[owners.clamp(max=groups - 1)] * (owners < groups)[:, None]
    return activate(total.clone(), activation)


def grouped_linear(
    x: torch.Tensor | QTensor,
    weight: torch.Tensor | QTensor,
    counts: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """`linear` with a weight [G, N, K] and a bias [G, N] for each group of x's rows. `counts` [G] gives their rows.

    x [T, K] is sorted by group. Rows after the last group give zeros. `activation`, `out_dtype`, `kernel` and `config`
    are as for `wb.linear`.
    """
    check_operand("x", x, ("T", "K"), x)
    check_weights("weight", weight, bias, ("G", "N", x.shape[1]), x)
    check_operand("counts", counts, (weight.shape[0],), x, WHOLE)
    check_one_of("activation", activation, ACTIVATIONS)
    check_one_of("out_dtype", dtype := out_dtype or x.dtype, FLOATS)
    if not x.shape[1]:
        raise ValueError(f"x has shape {tuple(x.shape)}; K must be 1 or more")
    (first, second), dequantized = operands_of(x_operand(x, weight), x, weight=weight)
    counts = counts.contiguous() if counts.dtype == torch.int32 else counts.clamp(0, x.shape[0]).int()
    given = [each for each in (*first.tensors(), *second.tensors(), counts, bias) if each is not None]
    force = dispatch.forced(kernel, config)
    operands = first.tensors(), first.format, second.tensors(), second.format
    arguments: tuple[Any, ...] = *operands, counts, bias, activation, dtype, *force.for_library()
    if not (plain := is_plain(given)):
        refuse_tangents(given)
    if not second.format and is_trained(*given):
        result: torch.Tensor = _in_steps(first.values, second.values, counts, bias, activation, force).to(dtype)
    elif plain:
        result = _grouped(*arguments)
    else:
        with torch.no_grad():
            result = grouped_op(*arguments)
        result = tied(result, *given)
    note_emulation(dequantized)
    return result
