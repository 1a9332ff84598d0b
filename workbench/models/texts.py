"""Text to judge a model on, as windows of token ids."""

from typing import Any

import torch
from torch import nn

from ..core.problem import check_size
from .calibration import check_token_ids

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
