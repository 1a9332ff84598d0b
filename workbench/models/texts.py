"""Text to judge a model on, as windows of token ids."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.files import MOST_BYTES, decoded
from ..core.problem import check_size
from .calibration import check_token_ids

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 64, 512  # of a calibration that is given as text
HELD_OUT = 4  # windows or inputs, on which a result is judged
FILE_NAME = re.compile(r"[^\n]{0,250}\.(txt|md|text|raw)|\S{0,250}/\S*", re.IGNORECASE)  # as no calibration would be
FEW_TOKENS = 16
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


def is_causal(model: Any) -> bool:
    return hasattr(model, "generate") and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def takes_text(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def check_takes_text(model: nn.Module) -> None:
    if not (takes_text(model) or is_causal(model)):
        raise ValueError(f"a {type(model).__name__} takes no text; give a list of its inputs in the place of text")


def is_text(given: object) -> bool:
    """None stands for the usual text."""
    is_list = isinstance(given, list | tuple) and bool(given) and all(isinstance(each, str) for each in given)
    return is_list or given is None or isinstance(given, str | os.PathLike)


def inputs_in(model: nn.Module, given: Any, tokenizer: Any, windows: int = WINDOWS, length: int = LENGTH) -> Any:
    """Text as windows of token ids. Any other calibration is given back as it is."""
    if given is None or not is_text(given):
        return given
    if isinstance(given, os.PathLike) or (isinstance(given, str) and FILE_NAME.fullmatch(given)):
        given = read_text(given)
    text = given if isinstance(given, str) else "\n\n".join(given)
    return windows_of(model, text, tokenizer or tokenizer_of(model), windows, length)


def held_out(model: nn.Module, given: Any, tokenizer: Any, windows: int, length: int) -> tuple[Any, Any]:
    """Inputs to fit to, and others to judge on."""
    if is_text(given):
        check_takes_text(model)
    found = inputs_in(model, usual_text() if given is None else given, tokenizer, windows + HELD_OUT, length)
    found = [found] if isinstance(found, Mapping) else found
    if len(found) == 1 and isinstance(found, torch.Tensor) and not found.is_floating_point() and found.shape[1] >= 4:
        found = found[0, : found.shape[1] // 2 * 2].view(2, -1)
    if len(found) < 2:
        raise ValueError("there is too little text or input to fit to one part, and judge on another")
    count = min(HELD_OUT, max(1, len(found) - windows, len(found) // 5))
    return found[:-count][:windows], found[-count:]


def windows_of(model: nn.Module, text: object, tokenizer: Any, windows: int, length: int) -> torch.Tensor:
    """Up to this many windows, from the start. Given token ids are taken whole."""
    windows, length = check_size("windows", windows), check_size("length", length)
    if text is None or isinstance(text, str):
        length = min(length, getattr(getattr(model, "config", None), "max_position_embeddings", None) or length)
        start = (usual_text() if text is None else text)[: CHARACTERS_A_TOKEN * windows * length]
        ids = torch.tensor(tokenizer(start, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.int64)
        if len(ids) > FEW_TOKENS and len(ids.unique()) == 1:
            warnings.warn("the tokenizer knows none of this text's words, so figures of it say nothing", stacklevel=2)
        length = max(1, min(length, len(ids)))
        text = ids[: min(windows, len(ids) // length) * length].view(-1, length)
    if isinstance(text, torch.Tensor) and text.dim() == 2 and text.shape[1] < 2:
        raise ValueError(f"text gives windows of {text.shape[1] * bool(len(text))} tokens; they must have 2 or more")
    return check_token_ids(model, text, "text")
