"""wb.moe."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..core import Kernel, Operand, Problem, scratch
from ..core.machine import machine_of
from ..core.problem import ACTIVATIONS, check_one_of
from ..formats import STORAGE_NAMES, parse
from ..formats.names import is_w4a8
from ..ops import moe as op
from . import dispatch
from .checks import FLOATS
from .dispatch import Description, Forced
from .grouped import WHOLE, Parts, by_name, check_operand, check_weights, device_name, grouped_linear, stand_ins_of
from .qtensor import QTensor, quantized_format
from .quantized_operands import goes_with_any_x, weight_operand
from .quantizer import quantize
from .watched import is_plain, is_trained, refuse_tangents, tied

CLAMPED = "clamped_swiglu"
MOE_NAMES = "x", "ids", "weights", *(name + part for name in ("gate_up", "down") for part in op.PARTS)


def is_one_op(gate_up: Any, down: Any, x_format: str | None) -> bool:
    """Whether the weights are alike, and are multiplied as they are stored."""
    if not isinstance(gate_up, QTensor) or not isinstance(down, QTensor):
        return not (x_format or isinstance(gate_up, QTensor) or isinstance(down, QTensor))
    form, x = gate_up._form, parse(x_format or "fp32")
    whole = gate_up._order is None and down._order is None and down.shape[2] % (form.block_rows or 1) == 0
    alike = x.is_plain_byte and x.is_integer == form.is_integer and (form.is_plain_integer or form.is_plain_byte)
    meets = not x.quantized or (x.block_rows == 1 and (alike or (is_w4a8(x, form) and not down._stored.is_cpu)))
    return whole and meets and form == down._form and goes_with_any_x(form, down._stored)


def parts_of(weight: Any, bias: torch.Tensor | None) -> Parts:
    held = weight_operand(weight) if isinstance(weight, QTensor) else Operand(weight)
    return [held.values, held.scales, held.zeros, held.factors, bias]


def moe_problem(parts: Parts, form: str, x_format: str | None, activation: str | None, *force: Any) -> Problem:
    """From the library op's arguments."""
    tensors = by_name(MOE_NAMES, parts)
    x, (experts, *rows, _), out = tensors["x"], tensors["gate_up"].shape, STORAGE_NAMES[tensors["x"].dtype]
    options = {"chosen": tensors["ids"].shape[1], "clamped": activation == CLAMPED}
    traits: dict[str, Any] = {"op": "moe", "batch": experts, "out": out, "device": device_name(x), "options": options}
    traits |= {"activation": None if activation == CLAMPED else activation, "bias": "down_bias" in tensors}
    return Problem(len(x), math.prod(rows) // 2, x.shape[1], x_format or out, form, **traits)


def _moe(
    parts: list[torch.Tensor | None],
    form: str,
    x_format: str | None,
    activation: str | None,
    forced: str | None,
    knobs: str | None,
    values: list[int] | None,
) -> torch.Tensor:
    tensors, settings = by_name(MOE_NAMES, parts), (form, x_format, activation)

    def described() -> Description:
        x, problem = tensors["x"], moe_problem(parts, *settings)
        named, views = stand_ins_of(tensors, problem.batch)
        named["out"] = scratch(x.shape, x.dtype)
        return Description(named, problem, op.MoeArgs(**views, out=named["out"], machine=machine_of(str(x.device))))

    call = dispatch.prepare(("moe", *settings), tensors, described, Forced.from_library(forced, knobs, values))
    return call.run(tensors)[0]


moe_op = torch.library.custom_op("workbench::moe", _moe, mutates_args=())
moe_op.register_fake(lambda parts, *_: parts[0].new_empty(parts[0].shape))


def moe(
    x: torch.Tensor,
    gate_up: torch.Tensor | QTensor,
    down: torch.Tensor | QTensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    activation: str | None = "silu",
    x_format: str | None = None,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """For each token of x [T, H], the weighted sum of its experts' gated MLPs. Ids and weights are [T, k].

    gate_up is [E, 2I, H], the gate first, and down is [E, H, I]. An id that names no expert is skipped. `x_format`
    quantizes the inputs of both. The activation "clamped_swiglu" is gpt-oss's. `gate_up_bias` is [E, 2I], and
    `down_bias` [E, H]. `kernel` and `config` force a choice.
    """
    check_operand("x", x, ("T", "H"), x, FLOATS)
    check_weights("down", down, down_bias, ("E", x.shape[1], "I"), x)
    experts, hidden, inner = down.shape
    check_weights("gate_up", gate_up, gate_up_bias, (experts, 2 * inner, hidden), x)
    check_operand("expert_ids", expert_ids, (len(x), "k"), x, WHOLE)
    check_operand("expert_weights", expert_weights, tuple(expert_ids.shape), x, FLOATS)
    check_one_of("activation", activation, (*ACTIVATIONS, CLAMPED))
    x_format, force = x_format and quantized_format(x_format).name, dispatch.forced(kernel, config)

    parts = [
        x,
        expert_ids.long().contiguous(),
        expert_weights,
        *parts_of(gate_up, gate_up_bias),
        *parts_of(down, down_bias),
    ]
    given = [each for each in parts if each is not None]
    fits = x.numel() and inner and 0 < expert_ids.shape[1] <= experts and (gate_up_bias is None) == (down_bias is None)
    if fits and is_one_op(gate_up, down, x_format):
        arguments = (
            parts,
            down._form.name if isinstance(down, QTensor) else "",
            x_format,
            activation,
            *force.for_library(),
        )
        if is_plain(given):
            return _moe(*arguments)
        refuse_tangents(given)
        if isinstance(down, QTensor) or not is_trained(*given):
            with torch.no_grad():
                result = moe_op(*arguments)
            return tied(result, *given)
    if force != dispatch.UNFORCED:
        raise ValueError("kernel or config is given, but this call runs as two grouped products")

    def product(rows: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        taken = quantize(rows, x_format) if x_format else rows
        return grouped_linear(taken, weight, routing.counts, bias, out_dtype=torch.float32)

    routing = op.Routing.of(expert_ids, experts)
    both = product(x[routing.tokens], gate_up, gate_up_bias)
    values = product(op.gated(both, activation, activation == CLAMPED).to(x.dtype), down, down_bias)
    return routing.summed(values, expert_weights).to(x.dtype)
