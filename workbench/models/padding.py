"""Takes the padding out of a batch of a model's inputs."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

Call = tuple[tuple[Any, ...], dict[str, Any]]

DECODER_MASK, TORCH_MASK = "decoder_attention_mask", "src_key_padding_mask"
MASKS = ("attention_mask", DECODER_MASK, TORCH_MASK)


def _kept(named: dict[str, Any]) -> dict[str, torch.Tensor]:
    """For each mask [sequences, length], where the real tokens are. torch's own marks the padding.

    One that lies over another axis, such as a spectrogram's last, does not count.
    """
    lengths = {size for name, each in named.items() if name not in MASKS for size in getattr(each, "shape", ())[:2]}
    masks = {name: each for name in MASKS if isinstance(each := named.get(name), torch.Tensor) and each.dim() == 2}
    over_tokens = {name: each for name, each in masks.items() if each.shape[1] in lengths}
    return {name: (each == 0 if name == TORCH_MASK else each != 0).cpu() for name, each in over_tokens.items()}


def _sequence(model: nn.Module, named: dict[str, Any], kept: dict[str, torch.Tensor], row: int) -> dict[str, Any]:
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    time_first = TORCH_MASK in kept and any(not getattr(each, "batch_first", True) for each in model.modules())
    count, found = len(next(iter(kept.values()))), dict(named)
    for name, value in named.items():
        if not isinstance(value, torch.Tensor) or not value.dim():
            continue
        is_decoders = name.startswith("decoder_") or (name == "labels" and has_decoder)
        mask = kept.get(DECODER_MASK) if is_decoders else kept.get("attention_mask", kept.get(TORCH_MASK))
        swapped = time_first and name not in MASKS and value.dim() == 3
        value = value.transpose(0, 1) if swapped else value
        if len(value) not in (1, count):
            raise ValueError(f"calibration is padded, and its {name} cannot be split by sequence; give one at a time")
        value = value[min(row, len(value) - 1)][None]
        if mask is not None and value.shape[1:2] == mask.shape[1:]:
            value = value[:, mask[row]]
        found[name] = value.transpose(0, 1) if swapped else value
    return found


def without_padding(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
    """The call itself, or if it is padded, one for each of its sequences that has any token."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name if each.kind == each.POSITIONAL_OR_KEYWORD else f"*{each.name}" for each in parameters]
    names = [names[place] if place < len(names) else f"*{place}" for place in range(len(args))]
    named = dict(zip(names, args, strict=True)) | kwargs
    kept = _kept(named)
    if all(each.all() for each in kept.values()):
        yield args, kwargs
        return
    for row in range(len(next(iter(kept.values())))):
        if all(each[row].any() for each in kept.values()):
            found = _sequence(model, named, kept, row)
            yield tuple(found[name] for name in names), {name: found[name] for name in kwargs}
