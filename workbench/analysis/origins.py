"""Ties each line of TTGIR, PTX or SASS to the line of source that it came from."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from ..backends.binary import Listing

Place = tuple[str, int]  # a file, and a line of it
Traced = Iterator[tuple[str, list[Place]]]  # each line, with its place and then its callers'


class Line(NamedTuple):
    text: str
    file: str = ""
    line: int = 0
    source: str = ""


def _ttgir(text: str) -> Traced:
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))

    def places(location: str) -> list[Place]:
        if found := re.fullmatch(r'"(.*)":(\d+):\d+', location):
            return [(found[1], int(found[2]))]
        return [place for alias in re.findall(r"#loc\d*", location) for place in places(aliases[alias])]

    for line in text.splitlines():
        if not line.startswith("#loc"):
            yield re.sub(r' loc\((?:"[^"]*"\(#loc\d*\)|#loc\d*)\)', "", line), places(line.rpartition(" loc(")[2])


def _ptx(text: str) -> Traced:
    files = dict(re.findall(r'^\s*\.file\s+(\d+) "(.*?)"', text, re.MULTILINE))
    callers: dict[tuple[str, ...], list[Place]] = {}
    places: list[Place] = []
    for line in re.split(r"^\s*\.(?:file|section)\s", text, maxsplit=1, flags=re.MULTILINE)[0].splitlines():
        if found := re.match(r"\s*\.loc\s+(\d+) (\d+) (\d+)(?:.*inlined_at (\d+) (\d+) (\d+))?", line):
            places = [(files[found[1]], int(found[2])), *callers.get(found.groups()[3:], ())]
            places += [(file, int(number)) for file, number in re.findall(r"@\[ (.*?):(\d+):", line)]  # Triton's way
            callers[found.groups()[:3]] = places
        elif line.strip() and not re.match(r"\s*(//|\$L__(tmp|func_))", line):
            yield line.expandtabs(4), places


def _sass(text: str) -> Traced:
    places: list[Place] = []
    is_stale = True
    for line in text.splitlines():
        if found := re.match(r'\s*//## File "(.*?)", line (\d+)', line):
            places, is_stale = [*([] if is_stale else places), (found[1], int(found[2]))], False
        elif found := re.match(r"\s*/\*(\w+)\*/\s+(.*?) ?;", line):
            is_stale = True
            yield f"    /*{found[1]}*/ {found[2]}", places
        elif line.endswith(":"):
            yield line, []


READERS: dict[str, Callable[[str], Traced]] = {"ttgir": _ttgir, "ptx": _ptx, "sass": _sass}


def lines_of(listing: Listing, stage: str) -> list[Line]:
    """Each has its innermost place in the kernel's own files, but for those that only wrap an instruction."""
    files = {PurePath(name).name: text.splitlines() for name, text in listing.files.items()}
    if stage == "source":
        return [Line(text, name, number, text) for name, lines in files.items() for number, text in enumerate(lines, 1)]
    found = []
    for text, places in READERS[stage](listing.stages[stage]):
        named = [(PurePath(file).name, number) for file, number in places]
        known = [(file, number) for file, number in named if 0 < number <= len(files.get(file, ()))]
        file, number = min(known, key=lambda place: place[0] in listing.wrappers, default=("", 0))
        found.append(Line(text, file, number, files[file][number - 1].strip() if file else ""))
    return found
