"""A model's chain of blocks, so that each can be run alone."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ..calibration import Batch, Enough, device_of, watching


def hidden_of(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


def chain_of(model: nn.Module, aims: Collection[str], batch: Batch) -> dict[str, nn.Module]:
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
        chained = bool(args) and (not ran or args[0] is last[0]) and hidden_of(output) is not args[0]
        ran.append(block if stateless and chained else model)
        last[0] = hidden_of(output)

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


def with_input(call: Batch, hidden: Any) -> Batch:
    return call._replace(args=(hidden, *call.args[1:]))


def block_calls(model: nn.Module, blocks: Sequence[nn.Module], batches: Sequence[Batch]) -> list[list[Batch]]:
    """For each batch, each block's arguments. Only the first block's keep their hidden state."""
    found: list[list[Batch]] = []
    bare: set[nn.Module] = set()

    def see(block: nn.Module, call: Batch) -> None:
        found[-1].append(with_input(call, None) if found[-1] else call)
        if block is blocks[-1]:
            raise Enough

    def note(block: nn.Module, _: Any, output: Any) -> None:
        bare.update([block] * isinstance(output, torch.Tensor))

    with ExitStack() as changes:
        for block in blocks:
            changes.enter_context(block.register_forward_hook(note))
        for batch in batches:
            found.append([])
            with watching(blocks, see):
                batch.run(model)
            # A block that gives only its hidden state has no say in the others' arguments, and need not run again.
            for block in bare if len(found) == 1 else ():
                changes.enter_context(patch.object(block, "forward", lambda hidden, *_, **__: hidden))
    return found


@contextmanager
def visiting(block: nn.Module, device: torch.device | None) -> Iterator[None]:
    home = device and device_of(block)
    try:
        block.to(device)
        yield
    finally:
        block.to(home)
