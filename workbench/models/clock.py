"""The time that a model's linear layers take, as they are called in the model."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any, TypeVar

import torch
from torch import nn

from ..core.machine import machine_of
from ..functional import moe
from ..measure.harness import graph_of, side_stream
from ..measure.timer import await_idle_cores, time_on_gpu
from ..workloads.experts import experts_in
from .calibration import Batch, device_of, input_of
from .quantized_experts import STACKS, biases_of, gate_of, obstacle, routed, weights_of

Key = TypeVar("Key", bound=Hashable)

ENTRIES = ("forward", "gated")
PER_TOKEN = ("attention_mask", "token_type_ids", "position_ids", "labels")  # a single token can do without these
GPU_ROUNDS = 15
CPU_SECONDS, FEWEST_PASSES = 1.5, 3


@contextmanager
def wrapped(layers: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each call of a layer becomes `wrapper(layer, function, *args)`. Hooks would undo the fusion of gate and up."""
    entries = [(layer, name, vars(layer).get(name)) for layer in layers for name in ENTRIES if hasattr(layer, name)]
    try:
        for layer, name, _ in entries:
            vars(layer)[name] = partial(wrapper, layer, getattr(layer, name))
        yield
    finally:
        for layer, name, own in entries:
            vars(layer).pop(name, None)
            vars(layer).update({name: own} if own else {})


def _on_cpu(model: nn.Module, keys: Mapping[nn.Module, Key], batch: Batch) -> dict[Key, float]:
    """Within real passes: the work between the layers decides what is left in the caches."""
    passes: list[dict[Key, float]] = []

    def timed(layer: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        passes[-1][keys[layer]] += 1e6 * (time.perf_counter() - start)
        return result

    batch.run(model)  # compiles
    await_idle_cores(machine_of("cpu").sms)
    end = time.monotonic() + CPU_SECONDS
    with wrapped(keys, timed):
        while len(passes) < FEWEST_PASSES or time.monotonic() < end:
            passes.append(dict.fromkeys(keys.values(), 0.0))
            batch.run(model)
    # Other programs only ever add time.
    return {key: sorted(each[key] for each in passes)[len(passes) // 4] for key in passes[0]}


def _by_moe(experts: nn.Module, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Callable[[], object]:
    """Unconverted experts. transformers' own code may wait for the device, which a graph cannot."""
    (gate_up, down), (first, second) = (weights_of(experts, name) for name in STACKS), biases_of(experts)
    call = partial(
        moe, x, gate_up, down, ids, weights, activation=gate_of(experts), gate_up_bias=first, down_bias=second
    )
    call()  # compiles
    return call


def _on_gpu(model: nn.Module, keys: Mapping[nn.Module, Key], batch: Batch) -> dict[Key, float]:
    """Each key's calls as one CUDA graph, after the cache has been filled with something else."""
    calls: dict[Key, list[Callable[[], object]]] = {}
    inputs: dict[tuple[Any, ...], torch.Tensor] = {}  # one of each layout, to save memory

    convertible = {layer for layer in keys if experts_in(layer) and not obstacle(layer)}

    def noted(layer: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = input_of(Batch(args, kwargs))
        kept = inputs.setdefault((x.shape, x.stride(), x.dtype), x)
        if not experts_in(layer):
            calls.setdefault(keys[layer], []).append(partial(function, kept, *args[1:], **(kwargs if args else {})))
        elif layer in convertible:
            calls.setdefault(keys[layer], []).append(_by_moe(layer, *routed(layer, *args, **kwargs)))
        return function(*args, **kwargs)

    device = device_of(model)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(side_stream(device.index)):
        with wrapped(keys, noted):
            batch.run(model)
        other = torch.ones(3 * machine_of(str(device)).cache_bytes // 4, device=device)
        turns: list[Any] = [turn for each in calls.values() for turn in (other.sum, graph_of(each, 1))]
        times = time_on_gpu(turns * GPU_ROUNDS)[1::2]
    found = {key: median(times[place :: len(calls)]) for place, key in enumerate(calls)}
    return dict.fromkeys(keys.values(), 0.0) | found


def times_us(model: nn.Module, keys: Mapping[nn.Module, Key], batch: Batch) -> dict[Key, float]:
    """For each key, the time of all its layers in one pass."""
    with torch.no_grad():
        return (_on_gpu if device_of(model).type == "cuda" else _on_cpu)(model, keys, batch)


def with_rows(batch: Batch, m: int) -> Batch:
    """`m` sequences of one token each, or `m` rows of a matrix. Any other batch keeps its size."""
    given = {name: each for name, each in batch.kwargs.items() if name not in PER_TOKEN}
    ids = batch.args[0] if len(batch.args) == 1 else None if batch.args else given.pop("input_ids", None)
    if not isinstance(ids, torch.Tensor) or set(given) - {"use_cache"} or (ids.is_floating_point() and ids.dim() != 2):
        return batch
    rows = ids if ids.is_floating_point() else ids.reshape(-1, 1)
    rows = rows[torch.arange(m) % len(rows)]
    return Batch((rows,), given) if batch.args else Batch((), given | {"input_ids": rows})
