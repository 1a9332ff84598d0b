"""Changes to a model's own parameters that leave its output as it was, and how they are undone bit for bit.

A changed parameter is a new object. The old one waits on the CPU, in its module, and so keeps any ties that it had.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

RECORD, TIED = "_unfolded", "_was_tied"


def fold(module: Any, name: str, values: torch.Tensor) -> None:
    old = module._parameters[name]
    module._parameters[name] = nn.Parameter(values.to(old.dtype).contiguous(), old.requires_grad)
    if not is_folded(module, name):
        vars(module)[RECORD] = vars(module).get(RECORD, {}) | {name: old}
        old.data = old.data.cpu()


def is_folded(module: nn.Module, name: str = "weight") -> bool:
    return name in vars(module).get(RECORD, ())


def has_folds(model: nn.Module) -> bool:
    return any(RECORD in vars(each) for each in model.modules())


def _set_tied(model: Any, tied: bool) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied


def untie(model: Any) -> None:
    """Gives each holder of the embedding a parameter of its own, and keeps transformers from tying them again."""
    values = (weight := model.get_input_embeddings().weight).detach()
    for module in [each for each in model.modules() if each._parameters.get("weight") is weight]:
        fold(module, "weight", values)
    if getattr(model.config.get_text_config(), "tie_word_embeddings", False):
        _set_tied(model, False)
        vars(model)[TIED] = True


def unfold_parameter(module: Any, name: str) -> None:
    """As the model's moves and casts since would have left it."""
    record = dict(vars(module).pop(RECORD, {}))
    if (old := record.pop(name, None)) is not None:
        old.data = old.data.to(module._parameters[name].device, module._parameters[name].dtype)
        module._parameters[name] = old
    if record:
        vars(module)[RECORD] = record


def unfold(model: nn.Module) -> None:
    for module in model.modules():
        for name in vars(module).get(RECORD, ()):
            unfold_parameter(module, name)
        if vars(module).pop(TIED, False):
            _set_tied(module, True)


def forget_folds(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(RECORD, None)


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Gives what puts every parameter back where it is now, with the record of its folds."""
    modules = {each: (dict(each._parameters), vars(each).get(RECORD), vars(each).get(TIED)) for each in model.modules()}
    homes = [(each, each.device) for each in model.parameters()]
    waiting = [(each, each.data) for _, record, _ in modules.values() for each in (record or {}).values()]

    def go_back() -> None:
        for module, (parameters, record, was_tied) in modules.items():
            if vars(module).get(TIED) != was_tied:
                _set_tied(module, not was_tied)
            module._parameters.update(parameters)
            for key, value in ((RECORD, record), (TIED, was_tied)):
                vars(module).pop(key, None)
                vars(module).update({key: value} if value else {})
        for parameter, values in waiting:
            parameter.data = values
        for parameter, home in homes:
            if parameter.device != home:
                parameter.data = parameter.data.to(home)

    return go_back


@contextmanager
def unfolded(model: nn.Module) -> Iterator[None]:
    go_back = snapshot(model)
    try:
        unfold(model)
        yield
    finally:
        go_back()


def is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.dim() == 1 and "norm" in type(module).__name__.lower()


def gain_offset(norm: Any) -> float:
    """1 where it multiplies by 1 + weight, as Gemma's do."""
    x = torch.linspace(-1, 2, len(norm.weight)).to(norm.weight)[None, None]
    zeros = {name: torch.zeros_like(each) for name, each in norm.named_parameters()}
    return float(functional_call(norm, zeros, x).any())
