"""transformers' experts, with their two stacks of weights quantized. The module itself stays, and runs wb.moe."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..core import Problem
from ..core.problem import ACTIVATIONS
from ..functional import QTensor, moe
from ..functional.checks import FLOATS
from ..functional.experts import CLAMPED, is_one_op, moe_problem, parts_of
from ..ops.moe import gated
from ..workloads.experts import chosen_experts
from .fusion import activation_of
from .mixins import Mixin, mix_in, own_class
from .quantized_weight import QuantizedWeight

STACKS = ("gate_up_proj", "down_proj")
BIASES = tuple(f"{name}_bias" for name in STACKS)


def is_llama4(module: nn.Module) -> bool:
    """It lacks transformers' experts interface."""
    return type(module).__name__ == "Llama4TextExperts"


def _apart(module: Any, values: Any) -> Any:
    """gpt-oss interleaves gate and up along axis 1. In this view they have an axis of their own."""
    if values is None or getattr(module, "is_concatenated", True):
        return values
    return values.unflatten(1, (-1, 2)).transpose(1, 2)


def _gate_first(module: Any, values: Any) -> Any:
    return None if values is None else _apart(module, values).reshape(values.shape)


def _turned(module: Any, values: torch.Tensor) -> torch.Tensor:
    return values.mT if is_llama4(module) or module.is_transposed else values


def weights_of(module: Any, name: str, experts: slice = slice(None)) -> torch.Tensor:
    """An unconverted stack, as wb.moe takes it."""
    values = _turned(module, module._parameters[name].detach()[experts])
    found: torch.Tensor = _gate_first(module, values) if name == STACKS[0] else values
    return found


def as_held(module: Any, name: str, values: torch.Tensor) -> torch.Tensor:
    """The inverse of `weights_of`."""
    if name == STACKS[0] and not getattr(module, "is_concatenated", True):
        values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return _turned(module, values)


def biases_of(module: Any) -> tuple[Any, Any]:
    gate_up, down = map(module._parameters.get, BIASES)
    return _gate_first(module, gate_up), down


def gate_of(module: Any) -> str | None:
    """wb.moe's activation, found by its values."""
    if is_llama4(module):
        return activation_of(module.act_fn)
    if any(each.state_dict() for each in module.children() if not isinstance(each, QuantizedWeight)):
        return None
    steps = torch.tensor([-1e3, -9, -2, -0.3, 0.5, 3, 9, 1e3], dtype=torch.float64, device="cpu")
    probe = torch.cartesian_prod(steps, steps).view(-1, 4)
    values, both = module._apply_gate(probe.clone()), _gate_first(module, probe)
    known = {name: gated(both, name, False) for name in ACTIVATIONS if name} | {CLAMPED: gated(both, None, True)}
    return next((name for name, each in known.items() if values.allclose(each)), None)


def obstacle(module: Any) -> str:
    """Why these experts cannot be converted; empty if they can."""
    if isinstance(module, QuantizedExperts):
        return ""
    is_known = is_llama4(module) or hasattr(module, "is_concatenated")
    if not (is_known and type(module).__module__.startswith("transformers.")) or "forward" in vars(module):
        return "these experts do not follow transformers' interface"
    weights = [module._parameters.get(name) for name in STACKS]
    if any(type(each) is not nn.Parameter for each in weights):
        return "these experts have no gate, or weights that are not plain parameters"
    if any(each.dtype not in FLOATS or not each.numel() for each in weights):
        return f"their weights are empty, or {weights[0].dtype}"
    return "" if gate_of(module) else "their gate is none that wb.moe has"


def routed(module: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A call's x, ids and weights. Families name them differently."""
    given = (*args, *(kwargs[name] for name in sorted(kwargs, key=lambda name: ("weight" in name, "ind" in name))))
    x = given[0].flatten(0, -2)
    if not is_llama4(module):
        return x, given[1], given[2]
    # It gives every expert every token, times a routing weight that is mostly 0. Such a row's result is 0.
    owners = torch.arange(module.num_experts, device=x.device).repeat_interleave(len(x) // module.num_experts)
    return x, torch.where(x.any(1), owners, -1)[:, None], x.new_ones(len(x), 1)


class Stack(QuantizedWeight):
    @property
    def weight(self) -> QTensor:
        """[experts, N, K], with the gate before up."""
        weight: QTensor = self._weight()
        return weight


class QuantizedExperts(Mixin):
    """Goes before the experts' own class. The biases remain that class's parameters."""

    gate_up_proj: Stack
    down_proj: Stack
    _gate: str | None

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        x, ids, weights = routed(self, *args, **kwargs)
        gate_up, down = self.gate_up_proj, self.down_proj
        options: dict[str, Any] = {"activation": self._gate, "x_format": down.x_format}
        options["gate_up_bias"], options["down_bias"] = biases_of(self)
        return moe(down._as_it_is_taken(x), gate_up.weight, down.weight, ids, weights, **options).to(x.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A state_dict from a release that left experts alone has them unquantized, and so they become again."""
        held = {name: getattr(self, name) for name in STACKS}
        due = {name: _turned(self, torch.empty(each.weight.shape, device="meta")).shape for name, each in held.items()}
        if any(getattr(state.get(prefix + name), "shape", None) != due[name] for name in STACKS):
            return super()._load_from_state_dict(state, prefix, *rest)
        made = {name: torch.empty(due[name], dtype=each.dtype, device=each.device) for name, each in held.items()}
        put_parameters(self, {name: nn.Parameter(each) for name, each in made.items()})
        self._load_from_state_dict(state, prefix, *rest)  # now its own class's


def operands_of(module: Any) -> dict[str, Any]:
    """wb.moe's arguments, converted or not, as views of the module's own memory. Gate and up may lie apart."""
    gate_up_bias, down_bias = (each if each is None else each.detach() for each in map(module._parameters.get, BIASES))
    found: dict[str, Any]
    if isinstance(module, QuantizedExperts):
        gate_up, down = module.gate_up_proj.weight, module.down_proj.weight
        found = {"gate_up": gate_up, "down": down, "activation": module._gate, "x_format": module.down_proj.x_format}
    else:
        first, second = (_turned(module, module._parameters[name].detach()) for name in STACKS)
        found = {"gate_up": _apart(module, first), "down": second, "activation": gate_of(module), "x_format": None}
    return found | {"gate_up_bias": _apart(module, gate_up_bias), "down_bias": down_bias}


def problem_of(module: Any, tokens: int) -> Problem | None:
    """None unless its config says how many experts a token meets, and its call is one op."""
    given, chosen = operands_of(module), 1 if is_llama4(module) else chosen_experts(module.config)
    gate_up, down = given["gate_up"], given["down"]
    if not chosen or not is_one_op(gate_up, down, given["x_format"]):
        return None
    x = torch.empty(tokens, down.shape[1], dtype=down.dtype, device="meta")
    parts = [x, x.new_empty(tokens, chosen), x, *parts_of(gate_up, None), *parts_of(down, given["down_bias"])]
    return moe_problem(
        parts, down._form.name if isinstance(down, QTensor) else "", given["x_format"], given["activation"]
    )


def put_stacks(module: Any, stacks: Sequence[Stack]) -> None:
    vars(module)["_gate"] = gate_of(module)
    mix_in(module, QuantizedExperts)
    for name, stack in zip(STACKS, stacks, strict=True):
        del module._parameters[name]
        module._modules[name] = stack.train(module.training)


def put_parameters(module: Any, parameters: Mapping[str, nn.Parameter]) -> None:
    """Undoes `put_stacks`."""
    module.__class__ = own_class(module)
    del module._gate
    held = module._parameters
    for name in STACKS:
        del module._modules[name]
        held[name] = parameters[name]
        if (bias := f"{name}_bias") in held:
            held[bias] = held.pop(bias)  # after its weight, as at first
