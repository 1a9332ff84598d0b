"""Applies methods to a model, a block at a time."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.func import functional_call

from ...core.progress import progress_bar
from ..calibration import Batch, device_of, evaluating, input_sharers, inputs_of, moved, rows_of, watching
from ..quantized_experts import STACKS, as_held, routed
from ..quantized_linear import is_conv1d, is_linear, weight_of
from ..texts import is_causal
from .aims import Aim, with_shared_scales
from .blocks import block_calls, chain_of, hidden_of, visiting, with_input
from .clipping import Clip
from .composition import Methods
from .experts import fitted_experts, uncalibrated_experts
from .folds import fold
from .journal import Journal
from .links import links_in, shared_parameters
from .moments import Moments
from .scaling import Sample, Scaler


class Fitted(NamedTuple):
    weight: Any  # a QTensor, or for experts, two
    x_scale: torch.Tensor | None = None

    def to(self, device: torch.device) -> "Fitted":
        weight = (
            tuple(each.to(device) for each in self.weight) if isinstance(self.weight, tuple) else self.weight.to(device)
        )
        return Fitted(weight, None if self.x_scale is None else self.x_scale.to(device))


class _Calls:
    """A block's calls in the original model, and where a method follows errors, in the quantized one."""

    def __init__(self, block: nn.Module, calls: Sequence[Batch], exact: list[Any], rough: list[Any] | None) -> None:
        self.block, self._calls, self._exact, self._rough = block, calls, exact, rough
        self.values: dict[str, torch.Tensor] = {}  # of the weights that are done

    def _with(self, hidden: Iterable[Any]) -> Iterator[Batch]:
        return (moved(with_input(call, each), each.device) for call, each in zip(self._calls, hidden, strict=True))

    def exact(self) -> Iterator[Batch]:
        return self._with(self._exact)

    def rough(self) -> Iterator[Batch]:
        return self._with(self._rough or self._exact)

    def run_rough(self, *args: Any, **kwargs: Any) -> Any:
        return functional_call(self.block, self.values if self._rough else {}, args, kwargs, tie_weights=False)

    def moments(self, layer: nn.Module, count: int, is_causal: bool) -> Moments:
        """Of so many calls of the layer in each."""
        moments = Moments(weight_of(layer))
        for exact, rough in zip(self.exact(), self.rough(), strict=True):
            wanted = inputs_of(layer, self.block, exact, count)
            x = inputs_of(layer, self.run_rough, rough, count) if self._rough else wanted
            is_paired = len(wanted) == len(x) == count * len(rows_of(exact))  # an expert may have met other tokens
            if self._rough and is_paired:
                moments.add(x, wanted, exact.args[0].shape[-2] * is_causal)
            else:
                moments.add(x)
        return moments

    def advance(self) -> None:
        """In place, since the hidden states are most of the memory."""
        for place, call in enumerate(self.rough() if self._rough else ()):
            self._rough[place] = hidden_of(call.run(self.run_rough))  # type: ignore[index]
        for place, call in enumerate(self.exact()):
            self._exact[place] = hidden_of(call.run(self.block))


def _groups(block: nn.Module, layers: Mapping[str, nn.Module], call: Batch) -> Iterator[tuple[list[str], int]]:
    """Layers that share their inputs, in order, with how often each runs."""
    counts = Counter[nn.Module]()
    with watching(layers.values(), lambda layer, _: counts.update([layer])):
        groups = input_sharers(block, layers, call)
    groups += [[name] for name in layers if not counts[layers[name]]]  # such as a rare expert's
    for group in groups:
        # Layers that share their first input may not share their second.
        is_once = all(counts[layers[name]] <= 1 for name in group)
        yield from [(group, 1)] if is_once else (([name], counts[layers[name]]) for name in group)


@dataclass
class Fitting:
    model: nn.Module
    aims: Mapping[str, Aim]
    methods: Methods
    batches: Sequence[Batch]
    device: torch.device | None  # where blocks are worked on, if not where they are
    journal: Journal
    count: Callable[[int], object] = int  # is told of layers that are done

    def _rounded(
        self, layers: Mapping[str, nn.Module], moments: Moments | None, aims: Mapping[str, Aim]
    ) -> dict[str, Fitted]:
        """Layers that share an input."""
        names = [name for name in layers if aims[name].ready is None]
        weights, own = [weight_of(layers[name]) for name in names], [aims[name] for name in names]
        found = dict(
            zip(names, self.methods.rounder.fitted(names[0], weights, own, moments) if names else (), strict=True)
        )
        static = {
            name: aims[name].static_scale(moments.absmax)
            for name in layers
            if moments and moments.rows and aims[name].has_static_scale
        }
        return {name: Fitted(found.get(name, aims[name].ready), static.get(name)) for name in layers}

    def _experts(self, name: str, runs: Iterable[Callable[[], object]]) -> dict[str, Fitted]:
        module, calls = self.model.get_submodule(name), list[list[torch.Tensor]]()

        def see(_: nn.Module, call: Batch) -> None:
            calls.append([each.clone() for each in routed(module, *call.args, **call.kwargs)[:2]])

        with watching([module], see):
            for run in runs if self.methods.rounder.uses_calibration else ():
                run()
        fit = partial(fitted_experts, calls=calls) if calls else uncalibrated_experts
        return {name: Fitted(fit(name, module, self.aims[name].format, self.methods.rounder))}

    def _recalled(self, names: Sequence[str], work: Callable[[], Mapping[str, Fitted]]) -> dict[str, Fitted]:
        found = {name: Fitted(*kept) for name in names if (kept := self.journal.get(name))}
        if len(found) < len(names):
            for name, each in (found := dict(work())).items():
                self.journal.put(name, tuple(each))
        self.count(len(names))
        return {name: each.to(device_of(self.model.get_submodule(name))) for name, each in found.items()}

    def _scale(
        self, path: str, block: nn.Module, calls: Callable[[], Iterator[Batch]], scaler: Scaler, key: str
    ) -> None:
        aims = {
            name.removeprefix(f"{path}."): aim
            for name, aim in self.aims.items()
            if name.startswith(path and f"{path}.")
        }
        ready = [each for name, aim in aims.items() if aim.ready for each in block.get_submodule(name).parameters()]
        links = links_in(block, next(calls()), shared_parameters(self.model) | set(map(id, ready)))
        keyed = {f"{key} {path} {link.readers[0]}": link for link in links if not aims.keys().isdisjoint(link.readers)}
        known = {key: self.journal.get(key) for key in keyed}
        firsts = {block.get_submodule(link.readers[0]): key for key, link in keyed.items() if known[key] is None}
        samples = {key: Sample(weight_of(layer), len(self.batches)) for layer, key in firsts.items()}
        with watching(firsts, lambda layer, call: samples[firsts[layer]].add(rows_of(call))):
            for call in calls() if firsts else ():
                call.run(block)
        for key, link in keyed.items():
            if key in samples:
                names = [name for name in link.readers if name in aims]
                weights = [weight_of(block.get_submodule(name)) for name in names]
                known[key] = scaler.scales(link, samples.pop(key), weights, [aims[name] for name in names])
                self.journal.put(key, known[key])
            scales = known[key].to(link.channels.device)
            for name, values in (link.into_readers(block, scales) | link.into_source(block, scales)).items():
                fold(block.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], values)

    def _scale_by_all(self, path: str, block: nn.Module, calls: Callable[[], Iterator[Batch]]) -> None:
        for place, scaler in enumerate(self.methods.scalers):
            self._scale(path, block, calls, scaler, f"{place} {scaler.name}")

    def _in_one_pass(self, names: Sequence[str]) -> Iterator[dict[str, Fitted]]:
        """Those outside the chain of blocks, and all where there is no calibration."""
        layers = {name: each for name in names if is_linear(each := self.model.get_submodule(name))}
        aims = with_shared_scales(self.aims, layers)
        moments = {
            layer: Moments(weight_of(layer))
            for name, layer in layers.items()
            if self.batches and not self.journal.get(name)
        }
        with watching(moments, lambda layer, call: moments[layer].add(rows_of(call))):
            for batch in self.batches if moments else ():
                batch.run(self.model)
        found: dict[str, Fitted] = {}
        for name in names:
            runs = (partial(batch.run, self.model) for batch in self.batches)
            work = partial(self._experts, name, runs)
            if name in layers:
                work = partial(self._rounded, {name: layers[name]}, moments.pop(layers[name], None), aims)
            found |= self._recalled([name], work)
            if not self.batches:  # nothing runs again, so the layer may be replaced at once
                yield found
                found = {}
        yield found

    def _in_block(self, path: str, calls: _Calls) -> dict[str, Fitted]:
        block, found = calls.block, dict[str, Fitted]()
        self._scale_by_all(path, block, calls.exact)
        asked = {name: each for name, each in block.named_modules(prefix=path) if name in self.aims}
        layers = {name: each for name, each in asked.items() if is_linear(each)}
        aims = with_shared_scales(self.aims, layers)

        def rounded(group: Sequence[str], count: int) -> dict[str, Fitted]:
            moments = calls.moments(layers[group[0]], count, is_causal(self.model))
            return self._rounded({name: layers[name] for name in group}, moments, aims)

        for group, count in list(_groups(block, layers, next(calls.exact()))):
            found |= self._recalled(group, partial(rounded, group, count))
            for name in group:
                values = found[name].weight.dequantize()
                calls.values[f"{name}.weight".removeprefix(f"{path}.")] = (
                    values.T if is_conv1d(layers[name]) else values
                )
        for name, module in (each for each in asked.items() if each[0] not in layers):
            runs = (partial(call.run, calls.run_rough) for call in calls.rough())
            found |= self._recalled([name], partial(self._experts, name, runs))
            for stack, weight in zip(STACKS, found[name].weight, strict=True):
                calls.values[f"{name}.{stack}".removeprefix(f"{path}.")] = as_held(module, stack, weight.dequantize())
        return found

    def _embedding(self, name: str) -> dict[str, Fitted]:
        """Its inputs are one-hot, so no column can make up for another."""
        aim, rounder = self.aims[name], Clip() if self.methods.rounder.needs_calibration else self.methods.rounder
        weight = weight_of(self.model.get_submodule(name))
        return {name: Fitted(aim.ready or rounder.fitted(name, [weight], [aim], None)[0])}

    def _stages(self) -> Iterator[dict[str, Fitted]]:
        for rotation in self.methods.rotations:
            rotation.fold_into(self.model)
        tables = [name for name in self.aims if isinstance(self.model.get_submodule(name), nn.Embedding)]
        yield from replace(self, aims={name: aim for name, aim in self.aims.items() if name not in tables})._products()
        for name in tables:
            yield self._recalled([name], partial(self._embedding, name))

    def _products(self) -> Iterator[dict[str, Fitted]]:
        blocks = chain_of(self.model, self.aims, self.batches[0]) if self.batches else {}
        inside = {name for path, block in blocks.items() for name, _ in block.named_modules(prefix=path)}
        calls = block_calls(self.model, list(blocks.values()), self.batches) if blocks else []
        if not blocks:
            self._scale_by_all("", self.model, partial(iter, self.batches))
        yield from self._in_one_pass([name for name in self.aims if name not in inside])
        exact = [each[0].args[0].to(self.device) for each in calls]
        rough = list(exact) if self.methods.rounder.follows_errors else None
        calls = [[with_input(call, None) for call in each] for each in calls]
        for place, (path, block) in enumerate(blocks.items()):
            with visiting(block, self.device):
                found = self._in_block(path, given := _Calls(block, [each[place] for each in calls], exact, rough))
                if place + 1 < len(blocks):
                    given.advance()
                del given
            yield {name: each.to(device_of(self.model.get_submodule(name))) for name, each in found.items()}

    def run(self, on_progress: Callable[[int, int], object] | None = None) -> Generator[tuple[str, Fitted], None, None]:
        """A layer that has been yielded is not used again, so the caller may replace it."""
        quiet, done = {} if self.methods.takes_long and not on_progress else {"disable": True}, 0

        def count(more: int) -> None:
            nonlocal done
            bar.update(more)
            if on_progress:
                on_progress(done := done + more, len(self.aims))

        with progress_bar(self.methods.name, "layer", len(self.aims), smoothing=0, leave=False, **quiet) as bar:
            self.count, stages = count, self._stages()
            while True:
                with evaluating(self.model) if self.methods.takes_long else nullcontext(), torch.no_grad():
                    found = next(stages, None)
                if found is None:
                    return
                yield from found.items()
                if self.batches and torch.cuda.is_initialized():
                    torch.cuda.empty_cache()  # the pools of GPTQ's graphs are kept until then
