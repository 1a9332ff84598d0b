"""What quantizing each layer does to a model's output.

To second order, the loss is half the mean square of gradient · error at the layer's output, where the gradient is of a
random probe of the model's output. So one backward pass serves every layer and every format.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..backends.torch_private import tree_map_only
from ..workloads.experts import experts_in
from .calibration import Batch, device_of, input_of
from .conversion import replacement, swapped
from .outputs import KL, Output, output_of
from .recipes import Formats, Site

RUN = 16  # tokens whose effects are added before squaring, since neighbours' errors are alike
RUINOUS = 100.0  # stands for an overflow or NaN, which a solver cannot take

Call = tuple[Batch, torch.Tensor, torch.Tensor]


def _gradients(
    model: nn.Module, layers: Sequence[nn.Module], batch: Batch, generator: torch.Generator
) -> tuple[dict[nn.Module, list[Call]], Output]:
    """For each call of each layer, its arguments, its output and that output's gradient; and the model's output."""
    calls: list[tuple[nn.Module, Batch, torch.Tensor, torch.Tensor]] = []

    def probe(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        given = Batch(*tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs)))
        calls.append((layer, given, output.detach(), torch.zeros_like(output)))
        return output + calls[-1][3].requires_grad_()

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(probe, with_kwargs=True))
        if (output := output_of(batch.run(model))).values.isnan().any():
            raise ValueError("model gives NaN on the calibration before anything is quantized")
        probes = [call[3] for call in calls]
        found = torch.autograd.grad(output.values, probes, output.probe(generator), materialize_grads=True)
    by_layer: dict[nn.Module, list[Call]] = {layer: [] for layer in layers}
    for (layer, x, own, _), gradient in zip(calls, found, strict=True):
        by_layer[layer].append((x, own, gradient))
    return by_layer, output._replace(values=output.values.detach())


def _effects(layer: nn.Module, formats: Formats, calls: Sequence[Call]) -> torch.Tensor:
    """For each token."""
    rough = replacement(layer, formats)
    outputs = (
        rough.forward(*x.args, **x.kwargs) if experts_in(layer) else rough.forward(input_of(x)) for x, _, _ in calls
    )
    found = [
        ((each.float() - exact) * gradient).sum(-1).flatten()
        for each, (_, exact, gradient) in zip(outputs, calls, strict=True)
    ]
    return torch.cat(found) if found else torch.zeros(0)


class Sensitivity:
    def __init__(self, model: nn.Module, units: Sequence[Sequence[nn.Module]], options: Sequence[Formats]) -> None:
        self._model, self._units, self._options = model, units, options
        self._sums = [[0.0] * len(options) for _ in units]
        self._tokens, self._generator = 0, torch.Generator(device_of(model)).manual_seed(0)
        self.loss_name = KL

    def add(self, batch: Batch) -> Iterator[None]:
        """Pauses after the backward pass, and after each unit."""
        layers = [layer for unit in self._units for layer in unit]
        calls, output = _gradients(self._model, layers, batch, self._generator)
        self._tokens, self.loss_name = self._tokens + len(output.values), output.loss_name
        del output
        yield
        for row, unit in zip(self._sums, self._units, strict=True):
            for place, formats in enumerate(self._options):
                effects = nn.utils.rnn.pad_sequence([_effects(each, formats, calls[each]) for each in unit]).sum(1)
                runs = nn.functional.pad(effects, (0, -len(effects) % RUN)).view(-1, RUN).sum(1)
                row[place] += float(runs.double().square().sum()) / 2
            yield

    def kl(self) -> list[list[float]]:
        """For each unit and option, in nats a token."""
        return [[min(RUINOUS, each / self._tokens) for each in row] for row in self._sums]


def measured_kl(
    model: nn.Module, sites: Mapping[str, Site], others: Mapping[str, nn.Module], batches: Sequence[Batch]
) -> float:
    total, tokens = 0.0, 0
    for batch in batches:
        exact = output_of(batch.run(model))
        with swapped(sites, others):
            total += exact.loss(output_of(batch.run(model)))
        tokens += len(exact.values)
    return total / tokens
