"""Number formats, by name."""

import torch

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STORAGE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def format_name(given: object, argument: str) -> str:
    """The canonical name of a format, given by name in any letter case or as a torch dtype."""
    if isinstance(given, torch.dtype) and given in STORAGE_NAMES:
        return STORAGE_NAMES[given]
    if isinstance(given, str) and given.strip().lower() in DTYPES:
        return given.strip().lower()
    raise ValueError(f"{argument} is {given!r}; it must be one of the formats {', '.join(DTYPES)}")
