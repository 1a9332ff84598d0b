"""Where a scale for each input channel can be folded away: from the layers that read it, into the one that made it.

Names and shapes only suggest a link. It counts if the block still gives the same output with scales put through it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.func import functional_call

from ...backends.torch_private import tree_leaves
from ..calibration import Batch, input_of, watching
from ..quantized_linear import is_conv1d, is_linear, weight_of
from .folds import gain_offset, is_norm


class Link(NamedTuple):
    source: str
    readers: tuple[str, ...]
    channels: torch.Tensor  # for each of the readers' columns, the source's row. Heads that share values share rows

    def tied(self, sizes: torch.Tensor) -> torch.Tensor:
        """Each column's mean with those that must have its scale."""
        means = sizes.new_zeros(int(self.channels.max()) + 1)
        return means.scatter_reduce(0, self.channels, sizes, "mean", include_self=False)[self.channels]

    def into_readers(self, block: nn.Module, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        layers: dict[str, Any] = {name: block.get_submodule(name) for name in self.readers}
        return {
            f"{name}.weight": (each.weight * (scales[:, None] if is_conv1d(each) else scales)).to(each.weight.dtype)
            for name, each in layers.items()
        }

    def into_source(self, block: nn.Module, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        source: Any = block.get_submodule(self.source)
        rows = scales.new_ones(len(weight_of(source))).index_put_((self.channels,), scales)
        offset = gain_offset(source) if is_norm(source) else 0.0
        found = {
            "weight": (source.weight.float() + offset) / (rows[:, None] if isinstance(source, nn.Linear) else rows)
            - offset
        }
        if source._parameters.get("bias") is not None:
            found["bias"] = source.bias / rows
        return {f"{self.source}.{name}": each.to(source.weight.dtype) for name, each in found.items()}


def _channels(source: nn.Module, width: int, head: int) -> Iterator[torch.Tensor]:
    """The last rows, as in a merged gate and up; or with grouped heads, fewer of them, each read several times."""
    rows = len(weight_of(source))
    columns = torch.arange(width, device=weight_of(source).device)
    if rows >= width:
        yield rows - width + columns
    for group in (each for each in range(2, width // head + 1) if width % (each * head) == 0):
        if width // group in (rows, (rows - width) / 2):
            yield rows - width // group + columns // (group * head) * head + columns % head


def _suggested(block: nn.Module, call: Batch) -> Iterator[list[Link]]:
    """For each input that linear layers read, the links that it may have."""
    names = {each: name for name, each in block.named_modules() if name and (is_linear(each) or is_norm(each))}
    groups: list[tuple[torch.Tensor, list[nn.Module], list[nn.Module]]] = []  # an input, its readers, and sources
    latest: list[nn.Module] = []

    def see(module: nn.Module, given: Batch) -> None:
        if is_norm(module):
            latest.append(module)
        elif readers := next((readers for x, readers, _ in groups if x is input_of(given)), None):
            readers.append(module)
        else:
            groups.append((input_of(given), [module], [*(groups[-1][1] if groups else ()), *latest]))
            latest.clear()

    with watching(names, see):
        call.run(block)
    for x, readers, sources in groups:
        read = tuple(dict.fromkeys(names[each] for each in readers))
        head = getattr(block.get_submodule(read[0].rpartition(".")[0]), "head_dim", x.shape[-1])
        yield [
            Link(names[source], read, channels)
            for source in reversed(sources)
            if source not in readers and (is_linear(source) or len(weight_of(source)) == x.shape[-1])
            for channels in _channels(source, x.shape[-1], head)
        ]


def _holds(link: Link, block: nn.Module, call: Batch, right: torch.Tensor) -> bool:
    def change(values: Mapping[str, torch.Tensor]) -> float:
        output = functional_call(block, dict(values), call.args, call.kwargs, tie_weights=False)
        return float((tree_leaves(output)[0].float() - right.float()).norm())

    scales = 2.0 ** (link.channels * 5 // 3 % 3 - 1)  # powers of two, so that nothing is rounded
    half = link.into_readers(block, scales)
    return change(half | link.into_source(block, scales)) < max(1e-3, 4 * torch.finfo(right.dtype).eps) * change(half)


def shared_parameters(model: nn.Module) -> set[int]:
    holders = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {each for each, count in holders.items() if count > 1}


def links_in(block: nn.Module, call: Batch, fixed: set[int]) -> list[Link]:
    """`fixed` are the ids of parameters that must not change."""

    def is_free(link: Link) -> bool:
        modules = [block.get_submodule(name) for name in (link.source, *link.readers)]
        plain = all(type(each._parameters.get("weight")) is nn.Parameter for each in modules)
        return plain and not any(id(each) in fixed for module in modules for each in module.parameters())

    right = tree_leaves(call.run(block))[0]
    found = (
        next((link for link in links if is_free(link) and _holds(link, block, call, right)), None)
        for links in _suggested(block, call)
    )
    return [link for link in found if link]
