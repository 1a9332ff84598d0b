"""Checks what a decoder is asked, before any of it reaches the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import torch

from ...core.problem import check_size
from ...functional.checks import check_tensor

IDS = (torch.int64, torch.int32)


def token_ids(ids: Any, vocabulary: int) -> torch.Tensor:
    """On a GPU, an id out of range would be an assert that ends the process's use of the card."""
    check_tensor("ids", ids, IDS)
    found: torch.Tensor = ids.cpu()
    if found.numel() and not 0 <= found.min() <= found.max() < vocabulary:
        raise ValueError(f"ids run from {found.min()} to {found.max()}; the model has 0 to {vocabulary - 1}")
    return found


def packed(ids: Any, mask: Any, vocabulary: int) -> tuple[torch.Tensor, list[int]]:
    """The tokens that the mask keeps, one sequence after another, and each sequence's count."""
    check_tensor("ids", ids, IDS)
    if ids.dim() != 2 or not ids.numel():
        raise ValueError(f"ids has shape {tuple(ids.shape)}; it must be [sequences, length], with at least one token")
    mask = torch.ones_like(ids, device="cpu") if mask is None else mask
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"attention_mask must be a tensor of 0 and 1, with the shape of ids: {tuple(ids.shape)}")
    kept = mask.cpu().bool()
    if 0 in (lengths := kept.sum(1).tolist()):
        raise ValueError(f"attention_mask keeps no token of sequence {lengths.index(0)}")
    return token_ids(ids.cpu()[kept], vocabulary), lengths


def _number(argument: str, given: Any, most: float, words: str) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) <= most:
        raise ValueError(f"{argument} is {given!r}; it must be {words}")
    return float(given)


def sampling_settings(temperature: Any = 0.0, top_k: Any = None, top_p: Any = None) -> list[float]:
    """As ops/sample.py takes them."""
    return [
        _number("temperature", temperature, torch.finfo(torch.float32).max, "a finite number, 0 or more"),
        0.0 if top_k is None or top_k == 0 else check_size("top_k", top_k),
        1.0 if top_p is None else _number("top_p", top_p, 1, "None, or from 0 to 1"),
    ]


def seed_of(seed: Any, temperature: float) -> int:
    """As 64 signed bits. A greedy call leaves torch's generator alone."""
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu")) if temperature else 0
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise TypeError(f"seed is {seed!r}; it must be a whole number, or None")
    return (int(seed) + 2**63) % 2**64 - 2**63


def _ids(argument: str, given: Any) -> list[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    found = [] if given is None else list(given) if isinstance(given, list | tuple | set) else [given]
    if not all(isinstance(each, int) and not isinstance(each, bool) for each in found):
        raise TypeError(f"{argument} is {given!r}; it must be a token's id, a list of those, or None")
    return found


def end_tokens(config: Any, eos_token_id: Any, pad_token_id: Any) -> tuple[list[int], int]:
    """The ids that end a sequence, and the one that pads it afterwards."""
    ends = _ids("eos_token_id", config.eos_token_id if eos_token_id is ... else eos_token_id)
    pads = _ids("pad_token_id", config.pad_token_id if pad_token_id is ... else pad_token_id)
    return ends, [*pads, *ends, 0][0]


@contextmanager
def ending(streamer: Any) -> Iterator[None]:
    """Whatever happens, or its reader would wait for ever."""
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise TypeError(f"streamer is a {type(streamer).__name__}; it must have put and end, as transformers' do")
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()
