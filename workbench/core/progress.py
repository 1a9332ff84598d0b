"""A progress bar for long work, in a terminal or a notebook."""

from collections.abc import Callable
from typing import Any

on_open: list[Callable[[Any], None]] = []


def progress_bar(description: str, unit: str, total: int | None = None, **options: Any) -> Any:
    """A tqdm, with the time left. It is drawn at once, since a first step can be long."""
    from tqdm.auto import tqdm

    options = {"disable": None, "miniters": 0} | options
    bar = tqdm(desc=description, unit=unit, total=total, **options)
    for listener in on_open:
        listener(bar)
    return bar
