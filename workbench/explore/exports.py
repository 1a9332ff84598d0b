"""A table as a new CSV file."""

import itertools
from base64 import b64encode
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def _as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a name or a message as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(table: "pd.DataFrame", name: str) -> tuple[Path, str]:
    """In the working folder. Gives its path, and HTML that says so and offers it as a download."""
    words = table.select_dtypes(exclude=["number", "bool"])
    text = table.assign(**{str(column): words[column].map(_as_text) for column in words}).to_csv(index=False)
    path = next(path for i in itertools.count(1) if not (path := Path(f"{name}-{i}.csv")).exists())
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    link = f'<a download="{path}" href="data:text/csv;base64,{b64encode(text.encode()).decode()}">download</a>'
    return path, f"Saved {escape(str(path))} (<u>{link}</u>)"
