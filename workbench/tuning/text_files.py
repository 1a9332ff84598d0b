"""Reads the text files that users hand in."""

import json
from pathlib import Path
from typing import Any

MOST_BYTES = 16 << 20


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """UTF-8, 16 or 32, with or without a mark. Any other encoding spoils only letters beyond ASCII."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"it is larger than {most_bytes >> 20} MiB, the most that is read")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive; save it as CSV or JSON")
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: it is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
