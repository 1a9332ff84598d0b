"""A Markdown page whose tables lie between marks, so that they can be replaced and the words around them kept."""

import re
from pathlib import Path

from ..core.files import replace_file

END = "<!-- end -->"
BLOCK = re.compile(rf"^<!-- table: (\S+) -->\n(?:(?!<!-- table: ).*\n)*?{END}$", re.MULTILINE)


def read_page(path: Path) -> str:
    """A page that is not there yet is empty."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    closed = {found.start() for found in BLOCK.finditer(text)}
    for mark in re.finditer(r"^<!-- table: .*", text, re.MULTILINE):
        if mark.start() not in closed:
            line = text.count("\n", 0, mark.start()) + 1
            raise ValueError(f"{path}, line {line}: {mark[0]} has no {END} after it")
    return text


def write_page(path: Path, text: str) -> None:
    replace_file(path, text.encode())


def put_block(path: Path, name: str, markdown: str) -> None:
    """In place of the block of that name, or else at the end."""
    text, block = read_page(path), f"<!-- table: {name} -->\n{markdown}\n{END}"
    if name in BLOCK.findall(text):
        write_page(path, BLOCK.sub(lambda found: block if found[1] == name else found[0], text))
    else:
        write_page(path, f"{text.rstrip()}\n\n{block}\n".lstrip())
