"""Cuts text and workbooks into rows of cells."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

from . import cells

SEPARATORS = ",;\t|"
MOST_UNZIPPED_BYTES = 256 << 20
INVISIBLE = " \t\r\n\xa0\ufeff\u200b\x1a\0"
SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|\S+[!?]|#{3,})")

Span = tuple[int, int]


class Row(NamedTuple):
    place: str  # such as "line 3"
    cells: list[str]
    separator: str = ""  # none in a workbook
    line: str = ""  # as it was typed, if spaces part its cells

    @property
    def is_remark(self) -> bool:
        return self.cells[0].startswith(("#", "```")) and not SPREADSHEET_ERROR.fullmatch(self.cells[0])


def _is_blank(row: list[str]) -> bool:
    """Markdown's rules count too."""
    return not "".join(row).strip("-:=+")


def separated(text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if not _is_blank(row := [cell.strip(INVISIBLE) for cell in row]):
                yield Row(f"line {start}", row, separator)
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {start}: {error}; is a quote left open?") from None


def swallows_a_row(row: Row) -> bool:
    """Whether a quote was left open, so that the next lines became part of a cell."""
    later = (line for cell in row.cells for line in cell.splitlines()[1:])
    return bool(row.separator) and any(sum(map(cells.is_size, line.split(row.separator))) > 1 for line in later)


def _word(found: re.Match[str]) -> str:
    return found[0].strip(INVISIBLE + '"')


def spaced(text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not _is_blank(row := [_word(each) for each in re.finditer(r'"[^"]*"|[^ \t\n]+', line)]):
            yield Row(f"line {number}", row, " ", line.rstrip().expandtabs())


def fields(line: str) -> dict[Span, str]:
    """What two spaces or more set apart, by its place in the line."""
    return {each.span(): _word(each) for each in re.finditer(r"[^ ]+(?: [^ ]+)*", line)}


def _text(value: object, formula: object) -> str:
    """A formula that no program has worked out yet has no value, and must not pass for an empty cell."""
    shown = formula if value is None and str(formula).startswith("=") else value
    return "" if shown is None else str(shown).strip(INVISIBLE)


def sheets(data: bytes) -> list[list[Row]]:
    """The visible ones."""
    import openpyxl

    found = []
    try:
        if sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MOST_UNZIPPED_BYTES:
            raise ValueError(f"it unpacks to more than {MOST_UNZIPPED_BYTES >> 20} MiB")
        books = (openpyxl.load_workbook(io.BytesIO(data), True, data_only=each).worksheets for each in (True, False))
        for sheet, formulas in zip(*books, strict=True):
            sheet.reset_dimensions(), formulas.reset_dimensions()  # some programs write them wrongly
            pairs = enumerate(zip(sheet.values, formulas.values, strict=True), 1)
            rows = (Row(f"sheet {sheet.title!r}, row {number}", [*map(_text, *pair)]) for number, pair in pairs)
            if sheet.sheet_state == "visible":
                found.append([row for row in rows if not _is_blank(row.cells)])
    except Exception as error:  # zip and XML parsers each have their own
        raise ValueError(f"it cannot be read as an .xlsx workbook ({error}); save it as one, or as CSV") from None
    return found
