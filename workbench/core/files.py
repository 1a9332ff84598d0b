"""Reads the text that users hand in, and changes their files without ever leaving one half written."""

import fcntl
import json
import math
import os
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MOST_BYTES = 16 << 20
COMMENT = r"//[^\r\n]*+|/\*(?:[^*]|\*(?!/))*+\*/"
NOT_JSON = re.compile(rf'(?P<text>"(?:[^"\\\n]|\\.)*+")|{COMMENT}|```\w*|,(?=(?:\s|{COMMENT})*+[]}}])')


def read_bytes(path: Path, most_bytes: int = MOST_BYTES) -> bytes:
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"it is larger than {most_bytes >> 20} MiB, the most that is read")
    return data


def decoded(data: bytes) -> str:
    """An encoding that is not listed spoils only letters beyond ASCII."""
    from charset_normalizer import from_bytes

    return str(
        from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"], threshold=math.inf).best()
    )


def parse_json(text: str) -> Any:
    """As people edit and paste it: with comments, a comma after the last item, or a code fence around it."""
    plain = NOT_JSON.sub(lambda found: found["text"] or "\n" * found[0].count("\n"), text)
    try:
        return json.loads(plain)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: it is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def number(value: Any) -> Any:
    """12 for 12.0 or "12", and 0.5 for "0.5". All else stays as it is."""
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d+(\.\d*)?([eE][-+]?\d+)?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def keyword(text: str) -> str:
    """Without the case, spaces and odd letter forms that typing or pasting gives it."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def read_json(path: Path, most_bytes: int = MOST_BYTES) -> Any:
    return parse_json(decoded(read_bytes(path, most_bytes)))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps out every other process and thread that asks for this path. The lock's own file goes with it."""
    lock = path.with_name(f".{path.name}.lock")
    while True:
        with lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # Its last holder may have removed the file that we waited on.
            if os.fstat(file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def keep_access(old: Path, new: Path) -> None:
    """Gives `new` the mode and, where we may, the owner of the file that it replaces."""
    if old.exists():
        with suppress(PermissionError):
            os.chown(new, (facts := old.stat()).st_uid, facts.st_gid)
        shutil.copymode(old, new)


def replace_file(path: Path, data: bytes) -> None:
    """In one step, and through a link."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        with (aside := Path(folder, path.name)).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        keep_access(path, aside)
        aside.replace(path)
