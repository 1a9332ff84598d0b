"""Text to judge a model on, as windows of token ids."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.files import MOST_BYTES, decoded
from ..core.problem import check_size
from .calibration import check_token_ids

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 64, 512  # of a calibration that is given as text
FILE_NAME = re.compile(r"[^\n]{0,250}\.(txt|md|text|raw)|\S{0,250}/\S*", re.IGNORECASE)  # as no calibration would be
CHARACTERS_A_TOKEN = 16  # more than any tokenizer's mean


def usual_text() -> str:
    """English prose that comes with Python: the reference that `help` shows."""
    from pydoc_data.topics import topics

    return "\n".join(" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())


def tokenizer_of(model: nn.Module) -> Any:
    if not (name := getattr(model, "name_or_path", "")):
        raise ValueError("tokenizer is None, and the model has no name to find one by; give one, or token ids as text")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def read_text(path: os.PathLike[str] | str) -> str:
    """Its start, if it is long, with plain line ends."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    # A cut within a character would make it read as another encoding.
    end = next((at for at in range(MOST_BYTES, 0, -4) if at >= len(data) or data[at] < 128), MOST_BYTES)
    return "\n".join(decoded(data[:end]).splitlines())


def inputs_in(model: nn.Module, calibration: Any, tokenizer: Any) -> Any:
    """Text as windows of token ids. Any other calibration is given back as it is."""
    if isinstance(calibration, list | tuple) and calibration and all(isinstance(each, str) for each in calibration):
        calibration = "\n\n".join(calibration)
    if isinstance(calibration, os.PathLike) or (isinstance(calibration, str) and FILE_NAME.fullmatch(calibration)):
        calibration = read_text(calibration)
    if not isinstance(calibration, str):
        return calibration
    return windows_of(model, calibration, tokenizer or tokenizer_of(model), WINDOWS, LENGTH)


def windows_of(model: nn.Module, text: object, tokenizer: Any, windows: int, length: int) -> torch.Tensor:
    """Up to this many windows, from the start. Given token ids are taken whole."""
    windows, length = check_size("windows", windows), check_size("length", length)
    if text is None or isinstance(text, str):
        length = min(length, getattr(getattr(model, "config", None), "max_position_embeddings", None) or length)
        start = (usual_text() if text is None else text)[: CHARACTERS_A_TOKEN * windows * length]
        ids = torch.tensor(tokenizer(start, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.int64)
        length = max(1, min(length, len(ids)))
        text = ids[: min(windows, len(ids) // length) * length].view(-1, length)
    if isinstance(text, torch.Tensor) and text.dim() == 2 and text.shape[1] < 2:
        raise ValueError(f"text gives windows of {text.shape[1] * bool(len(text))} tokens; they must have 2 or more")
    return check_token_ids(model, text, "text")
