"""Sample inputs, and runs of a model on them that leave it as it was."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends.torch_private import tree_map_only
from .padding import without_padding
from .quantized_linear import weight_of

TOKENS_AT_ONCE, ANSWER_TOKENS = 512, 16


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, module: Callable[..., Any]) -> Any:
        return module(*self.args, **self.kwargs)


def device_of(model: nn.Module) -> torch.device:
    return next(each.device for tensors in (model.parameters(), model.buffers()) for each in tensors)


def moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def check_token_ids(model: nn.Module, ids: object, argument: str = "calibration") -> torch.Tensor:
    """On a GPU, an id or a position out of range would be an assert that ends the process's use of the card."""
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
        kind = f"tensor of {ids.dtype}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise TypeError(f"{argument} is a {kind}; it must be a tensor of token ids, [windows, length]")
    if ids.dim() != 2 or not ids.numel():
        raise ValueError(f"{argument} has shape {tuple(ids.shape)}; it must be [windows, length], and not empty")
    config = getattr(model, "config", None)
    words, places = (getattr(config, name, None) or torch.inf for name in ("vocab_size", "max_position_embeddings"))
    if int(ids.min()) < 0 or int(ids.max()) >= words:
        raise ValueError(f"{argument} has ids from {int(ids.min())} to {int(ids.max())}; the model has {words} tokens")
    if ids.shape[1] > places:
        raise ValueError(f"{argument} has windows of {ids.shape[1]} tokens; the model takes at most {places}")
    return ids.long()


def _with_decoder_input(model: Any, batch: Batch) -> Batch:
    """An encoder and decoder that is given only the encoder's input goes on with its own answer."""
    is_given = len(batch.args) > 1 or any(name.startswith(("decoder_input", "labels")) for name in batch.kwargs)
    if is_given or not (hasattr(model, "generate") and getattr(model.config, "is_encoder_decoder", False)):
        return batch
    from transformers import GenerationMixin

    greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": ANSWER_TOKENS, "max_length": None}
    with evaluating(model):  # not the model's own generate: Whisper's leaves the first tokens out
        ids = GenerationMixin.generate(model, *batch.args, **batch.kwargs | greedy | {"use_cache": True})
    return batch._replace(kwargs=batch.kwargs | {"decoder_input_ids": ids})


def batches_of(model: nn.Module, calibration: object) -> list[Batch]:
    """Of token ids, of a tensor with samples along its first axis, or of a list of tensors, tuples or dicts.

    Padding is taken out, so that nothing is ever fitted to it or judged on it.
    """
    if isinstance(calibration, torch.Tensor) and not calibration.is_floating_point():
        ids = check_token_ids(model, calibration)
        calibration = ids.split(max(1, TOKENS_AT_ONCE // ids.shape[1]))
    elif isinstance(calibration, (torch.Tensor, Mapping)):
        calibration = [calibration]
    samples = list(calibration) if isinstance(calibration, Iterable) else []
    if not samples or not all(isinstance(each, (torch.Tensor, tuple, Mapping)) for each in samples):
        raise TypeError(
            f"calibration is a {type(calibration).__name__} with no inputs in it; it must be token ids "
            "[windows, length], or a list of the model's inputs: tensors, tuples of arguments or dicts of them"
        )
    usual = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    batches = [
        each
        if isinstance(each, Batch)
        else Batch((), usual | dict(each))
        if isinstance(each, Mapping)
        else Batch(each if isinstance(each, tuple) else (each,), usual)
        for each in samples
    ]
    batches = [Batch(*each) for batch in batches for each in without_padding(model, *batch)]
    if not batches:
        raise ValueError("calibration holds nothing but padding")
    device = device_of(model)
    batches = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), batches)
    return [_with_decoder_input(model, each) for each in batches]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class Enough(Exception):
    """A hook raises this to end a run early."""


def watching(modules: Iterable[nn.Module], see: Callable[[nn.Module, Batch], None]) -> ExitStack:
    """Shows `see` each call's arguments before it runs.

    Not a generator: one that swallowed Enough would tie it, and every caller's tensors, into a reference cycle.
    """
    with ExitStack() as hooks:
        hooks.enter_context(suppress(Enough))
        for module in modules:
            hooks.enter_context(
                module.register_forward_pre_hook(lambda each, *given: see(each, Batch(*given)), with_kwargs=True)
            )
        return hooks.pop_all()


def input_of(call: Batch) -> torch.Tensor:
    found: torch.Tensor = call.args[0] if call.args else next(iter(call.kwargs.values()))
    return found


def rows_of(call: Batch) -> torch.Tensor:
    return (x := input_of(call)).reshape(-1, x.shape[-1])


def inputs_of(layer: nn.Module, model: Callable[..., Any], batch: Batch, calls: int) -> torch.Tensor:
    """The rows of so many calls of the layer, or of as many as there are. The run goes no further."""
    found = [weight_of(layer).new_zeros((0, weight_of(layer).shape[1]))]

    def see(_: nn.Module, call: Batch) -> None:
        found.append(rows_of(call).clone() if calls > 1 else rows_of(call))  # the model may write over it
        if len(found) > calls:
            raise Enough

    with watching([layer], see):
        batch.run(model)
    return found[-1] if len(found) <= 2 else torch.cat(found)


def input_sharers(model: nn.Module, layers: Mapping[str, nn.Module], batch: Batch) -> list[list[str]]:
    """The layers that run, in order. Siblings called in a row on one tensor, as q, k and v are, go together."""
    names, groups = {layer: name for name, layer in layers.items()}, list[list[str]]()
    last: list[Any] = [None, None]

    def see(layer: nn.Module, call: Batch) -> None:
        if name := names.pop(layer, None):
            x, parent = input_of(call), name.rpartition(".")[0]
            if x is not last[0] or parent != last[1]:
                groups.append([])
            groups[-1].append(name)
            last[:] = x, parent

    with torch.no_grad(), watching(layers.values(), see):
        batch.run(model)
    return groups
