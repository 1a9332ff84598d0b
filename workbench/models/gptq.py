"""GPTQ over a model: a block at a time, with each layer fitted to the inputs that the quantized model gives it."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from ..core.progress import progress_bar
from .aims import Aim
from .calibration import Batch, Enough, evaluating, input_sharers, inputs_of, rows_of, watching
from .expert_conversion import Stacks, by_gptq
from .quantized_experts import STACKS, as_held, routed
from .quantized_linear import is_conv1d, is_linear, weight_of
from .rounding import Moments, fitted

Count = Callable[[], object]  # called for each layer that is done


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


def _chain(model: nn.Module, aims: Mapping[str, Aim], batch: Batch) -> dict[str, nn.Module]:
    """The list of blocks with the most layers to quantize, if each runs once, on just what the one before it gave."""
    lists = {name: each for name, each in model.named_modules() if isinstance(each, (nn.ModuleList, nn.Sequential))}
    if not lists:
        return {}
    path = max(lists, key=lambda name: sum(layer.startswith(f"{name}." if name else "") for layer in aims))
    blocks = {f"{path}.{name}".lstrip("."): block for name, block in lists[path].named_children()}
    ran: list[nn.Module] = []
    last: list[Any] = [None]

    def see(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        # A cache would be filled anew by each of a block's runs.
        stateless = not any(
            hasattr(each, "update") and not isinstance(each, dict) for each in (*args, *kwargs.values())
        )
        chained = bool(args) and (not ran or args[0] is last[0]) and _hidden(output) is not args[0]
        ran.append(block if stateless and chained else model)
        last[0] = _hidden(output)

    homes = {each: block for block in blocks.values() for each in block.modules()}
    running: list[nn.Module] = []

    def see_layer(layer: nn.Module, _: Batch) -> None:
        if layer in homes and running != [homes[layer]]:  # shared with another block, or called from outside
            ran.append(model)

    handles = [block.register_forward_hook(see, with_kwargs=True) for block in blocks.values()]
    for block in blocks.values():
        handles.append(block.register_forward_pre_hook(lambda block, _: running.append(block), prepend=True))
        handles.append(block.register_forward_hook(lambda *_: running.clear()))
    try:
        with watching(map(model.get_submodule, aims), see_layer):
            batch.run(model)
    finally:
        for handle in handles:
            handle.remove()
    return blocks if ran == list(lists[path]) else {}


def _block_calls(model: nn.Module, blocks: Sequence[nn.Module], batch: Batch) -> list[Batch]:
    """Each block's arguments. Only the first keeps its hidden state."""
    calls: list[Batch] = []

    def see(block: nn.Module, call: Batch) -> None:
        calls.append(_with_input(call, None) if calls else call)
        if block is blocks[-1]:
            raise Enough

    with watching(blocks, see):
        batch.run(model)
    return calls


def _with_input(call: Batch, hidden: Any) -> Batch:
    return call._replace(args=(hidden, *call.args[1:]))


def _fitted_experts(name: str, module: nn.Module, format: str, runs: Iterable[Callable[[], object]]) -> Stacks:
    calls: list[list[torch.Tensor]] = []

    def see(_: nn.Module, call: Batch) -> None:
        calls.append([each.clone() for each in routed(module, *call.args, **call.kwargs)[:2]])

    with watching([module], see):
        for run in runs:
            run()
    return by_gptq(name, module, format, calls)


def _in_one_pass(model: nn.Module, aims: Mapping[str, Aim], batches: Sequence[Batch], count: Count) -> dict[str, Any]:
    layers = {name: each for name in aims if is_linear(each := model.get_submodule(name))}
    moments = {layer: Moments(weight_of(layer)) for layer in layers.values()}
    with watching(moments, lambda layer, call: moments[layer].add(rows_of(call))):
        for batch in batches if layers else ():
            batch.run(model)
    found: dict[str, Any] = {}
    for name, layer in layers.items():
        found[name] = fitted(name, weight_of(layer), aims[name], moments.pop(layer))
        count()
    for name in (name for name in aims if name not in layers):
        runs = (partial(batch.run, model) for batch in batches)
        found[name] = _fitted_experts(name, model.get_submodule(name), aims[name].format, runs)
        count()
    return found


def _counted_run(block: nn.Module, layers: Mapping[str, nn.Module], call: Batch) -> tuple[Any, Counter[nn.Module]]:
    """The block's output, and how often each layer ran."""
    counts = Counter[nn.Module]()
    with watching(layers.values(), lambda layer, _: counts.update([layer])):
        output = _hidden(call.run(block))
    return output, counts


def _in_block(
    path: str, block: nn.Module, aims: Mapping[str, Aim], count: Count, exact: list[Batch], rough: list[Batch]
) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """Its weights, and its outputs in the original model and in the quantized one."""
    asked = {name: each for name, each in block.named_modules(prefix=path) if name in aims}
    layers = {name: each for name, each in asked.items() if is_linear(each)}
    found: dict[str, Any] = {}
    values: dict[str, torch.Tensor] = {}

    def run_rough(*args: Any, **kwargs: Any) -> Any:
        return functional_call(block, values, args, kwargs, tie_weights=False)

    outputs, counts = zip(*(_counted_run(block, layers, call) for call in exact), strict=True)
    most_calls = {name: max(1, *(each[layer] for each in counts)) for name, layer in layers.items()}
    groups = input_sharers(block, layers, exact[0]) if layers else []
    # Layers that share their first input may not share their second.
    is_once = {name: calls == 1 for name, calls in most_calls.items()}
    groups = [part for each in groups for part in ([each] if all(map(is_once.get, each)) else [[one] for one in each])]
    groups += [[name] for name in layers if not any(name in group for group in groups)]  # such as a rare expert's
    for group in groups:
        first, calls = layers[group[0]], most_calls[group[0]]
        moments = Moments(weight_of(first))
        for exact_call, rough_call in zip(exact, rough, strict=True):
            wanted, x = inputs_of(first, block, exact_call, calls), inputs_of(first, run_rough, rough_call, calls)
            # An expert may have been sent other tokens.
            moments.add(x, wanted if len(wanted) == len(x) == calls * len(rows_of(exact_call)) else None)
        for name in group:
            found[name] = weight = fitted(name, weight_of(layers[name]), aims[name], moments)
            key = f"{name}.weight".removeprefix(f"{path}.")
            values[key] = weight.dequantize().T if is_conv1d(layers[name]) else weight.dequantize()
            count()
    for name, module in (each for each in asked.items() if each[0] not in layers):
        found[name] = _fitted_experts(name, module, aims[name].format, (partial(call.run, run_rough) for call in rough))
        for stack, weight in zip(STACKS, found[name], strict=True):
            values[f"{name}.{stack}".removeprefix(f"{path}.")] = as_held(module, stack, weight.dequantize())
        count()
    return found, list(outputs), [_hidden(call.run(run_rough)) for call in rough]


def _blockwise(
    model: nn.Module, aims: Mapping[str, Aim], batches: Sequence[Batch], count: Count
) -> Iterator[dict[str, Any]]:
    blocks = _chain(model, aims, batches[0])
    inside = {name for path, block in blocks.items() for name, _ in block.named_modules(prefix=path)}
    calls = [_block_calls(model, list(blocks.values()), batch) for batch in batches if blocks]
    yield _in_one_pass(model, {name: each for name, each in aims.items() if name not in inside}, batches, count)
    exact = rough = [each[0].args[0] for each in calls]
    for place, (path, block) in enumerate(blocks.items()):
        given = [[*map(_with_input, (each[place] for each in calls), hidden)] for hidden in (exact, rough)]
        found, exact, rough = _in_block(path, block, aims, count, *given)
        yield found


def quantize_by_gptq(
    model: nn.Module, aims: Mapping[str, Aim], batches: Sequence[Batch]
) -> Generator[tuple[str, Any], None, None]:
    """A layer that has been yielded is not used again, so the caller may replace it. Experts come as two stacks."""
    with progress_bar("GPTQ", "layer", len(aims), smoothing=0, leave=False) as bar:
        stages = _blockwise(model, aims, batches, bar.update)
        while True:
            with evaluating(model), torch.no_grad():
                found = next(stages, None)
            if found is None:
                return
            yield from found.items()
