"""Runs a gated MLP's gate and up layers as one kernel. The tree of modules, and so every name, stays as it is."""

import inspect
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..core import Problem
from ..core.problem import ACTIVATIONS
from ..ops.linear import activate
from .mixins import Mixin, mix_in, own_class
from .quantized_linear import QuantizedLinear, is_linear


class Gating(NamedTuple):
    """forward(x) is `after`, in turn, of act(gate(x)) * up(x). All but `activation` are names of children."""

    gate: str
    up: str
    activation: str
    skipped: tuple[str, ...]  # those that a fused call does not run
    after: tuple[str, ...]


class _Shallow(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _is_layer(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(module, QuantizedLinear)


def activation_of(function: Any, *args: Any, **kwargs: Any) -> str | None:
    """Found by its values, since every library has classes of its own for these."""
    if isinstance(function, nn.Module):
        function = None if function.state_dict() else function.forward
    if not callable(function):
        return None
    probe = torch.cat([torch.linspace(-8, 8, 65, device="cpu"), torch.tensor([-1e4, 1e4], device="cpu")]).double()
    values = function(probe.clone(), *args, **kwargs)
    return next((name for name in ACTIVATIONS if name and values.allclose(activate(probe.clone(), name))), None)


def _activation(module: nn.Module, node: fx.Node) -> str | None:
    function = module.get_submodule(str(node.target)) if node.op == "call_module" else node.target
    return activation_of(function, *node.args[1:], **node.kwargs)


def _traced(module: nn.Module) -> Gating | None:
    nodes = list(_Shallow().trace(module).nodes)
    x, after = nodes[0], list[str]()
    product: Any = nodes[-1].args[0]

    def is_child(node: fx.Node) -> bool:
        return node.op == "call_module" and len(node.args) == 1 and not node.kwargs and "." not in str(node.target)

    def is_layer_of_x(node: Any) -> bool:
        return is_child(node) and node.args == (x,) and _is_layer(module.get_submodule(node.target))

    while is_child(product):
        after.insert(0, product.target)
        product = product.args[0]
    if not isinstance(product, fx.Node) or product.target not in (operator.mul, torch.mul):
        return None
    factors: Any = product.args
    for act, up in (factors, factors[::-1]) if len(nodes) == 6 + len(after) else ():
        if is_layer_of_x(up) and is_layer_of_x(gate := act.args[0]) and (activation := _activation(module, act)):
            skipped = tuple(node.target for node in (gate, up, act) if is_child(node))
            return Gating(gate.target, up.target, activation, skipped, tuple(after))
    return None


def gating_of(module: nn.Module) -> Gating | None:
    """By tracing its code: names would not tell that it does nothing else."""
    if isinstance(module, Fused):
        return module._gating
    layers, training = sum(map(_is_layer, module.children())), module.training
    if layers not in (2, 3) or "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    found, before = set(), set(vars(module))
    try:
        for module.training in (False, True):
            found.add(_traced(module))
    except Exception:  # anyone's code, which may not take to being traced
        return None
    finally:
        module.training = training
        for name in set(vars(module)) - before:
            delattr(module, name)
    return found.pop() if len(found) == 1 else None


def _are_alike(gate: Any, up: Any) -> bool:
    if not (isinstance(gate, QuantizedLinear) and isinstance(up, QuantizedLinear)):
        return False
    same_x = (gate.x_format, gate.static_scale, gate.dtype) == (up.x_format, up.static_scale, up.dtype)
    return same_x and gate.format == up.format and gate._buffers["order"] is None and up._buffers["order"] is None


def _is_watched(module: nn.Module) -> bool:
    """accelerate's hooks replace a module's forward. Our own stopwatch does too, and `gated` with it."""
    own = module.__dict__
    return bool(module._forward_hooks or module._forward_pre_hooks) or ("forward" in own and "gated" not in own)


class Fused(Mixin):
    """Goes before a gated MLP's own class. Where a layer has since been replaced or hooked, the MLP's own code runs."""

    _gating: Gating
    _modules: dict[str, Any]

    def is_fused(self) -> bool:
        children, gating = self._modules, self._gating
        for name in gating.skipped:
            if _is_watched(children[name]):
                return False
        return _are_alike(children[gating.gate], children[gating.up])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not self.is_fused():
            return super().forward(*args, **kwargs)
        children, gating = self._modules, self._gating
        values = children[gating.gate].gated(*args, children[gating.up], gating.activation)
        for name in gating.after:
            values = children[name](values)
        return values


def _can_fuse(module: nn.Module, gating: Gating) -> bool:
    gate, up = (getattr(module, name) for name in gating[:2])
    return _are_alike(gate, up) and gate.out_features == up.out_features


def fuse(model: nn.Module) -> None:
    """Fuses what can be, and unfuses what no longer can."""
    for module in model.modules():
        is_fused = isinstance(module, Fused)
        has_ours = any(isinstance(child, QuantizedLinear) for child in module.children())
        gating = gating_of(module) if has_ours or is_fused else None
        if gating and _can_fuse(module, gating) != is_fused:
            if is_fused:
                module.__class__ = own_class(module)
                del module._gating
            else:
                vars(module)["_gating"] = gating
                mix_in(module, Fused)


def fused_pairs(model: nn.Module) -> dict[nn.Module, tuple[nn.Module, str]]:
    """For each gate that runs fused, its up layer and the activation."""
    fused = [(each, each._gating) for each in model.modules() if isinstance(each, Fused) and each.is_fused()]
    return {getattr(mlp, gating.gate): (getattr(mlp, gating.up), gating.activation) for mlp, gating in fused}


def problems(model: nn.Module, m: int) -> list[Problem]:
    """Of its quantized layers: one for each call."""
    pairs, found = fused_pairs(model), []
    ups = {up for up, _ in pairs.values()}
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear) and layer not in ups:
            problem = layer.problem(m)
            found.append(replace(problem, op="gated_linear", activation=pairs[layer][1]) if layer in pairs else problem)
    return found
