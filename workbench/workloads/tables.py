"""Tables of shapes, with columns found by name. A row that can be read in two ways is an error."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice
from typing import Any

from ..core import Problem
from ..core.errors import naming
from ..core.files import keyword
from . import cells, rows
from .other_tuners import read_tunable_ops, tunable_op_place
from .rows import Row
from .workload import Workload

HEADER_WITHIN = 50  # rows
MOST_READINGS = 500  # of one row
SIZES = ("m", "n", "k")
COLUMNS = {
    "m": ("m",),
    "n": ("n",),
    "k": ("k",),
    "batch": ("batch", "b", "batch_size", "batch_count"),
    # q_dtype_w is AITER's, whose tables are of both operands in 8 bits.
    "x": ("x", "dtype", "format", "x_dtype", "a_dtype", "in_dtype", "indtype", "input_dtype", "q_dtype_w"),
    "weight": ("weight", "weight_dtype", "w_dtype", "b_dtype", "weight_format"),
    "out": ("out", "outdtype", "out_dtype", "output_dtype", "c_dtype"),
    "layout": ("layout",),
    "a_t": ("a_t", "transa", "trans_a", "transpose_a"),
    "b_t": ("b_t", "transb", "trans_b", "transpose_b"),
    "bias": ("bias",),
    "calls": ("calls", "count"),
}
FIELD_OF = {name: field for field, names in COLUMNS.items() for name in names}
WORDS = re.compile(r"notes?|comments?|remarks?|name|layer|label|description|model")  # columns that hold no numbers
TOTAL = re.compile(r"(grand |sub-?)?totals?|sum|summe|gesamt|mean|average|avg")

Reading = tuple[Problem, int]  # and its calls


def _heading(cell: str) -> str:
    """Without a unit in brackets."""
    return re.sub(r"\s*[(\[].*", "", keyword(cell)).strip("#*` ").replace(" ", "_")


def _headings(row: Row) -> list[str]:
    return [_heading(cell) for cell in (row.cells[1:] if row.line and row.cells[0] == "#" else row.cells)]


def _is_header(row: Row) -> bool:
    names = [FIELD_OF.get(each, "") for each in _headings(row)]
    # Spaces also part the words of a title, such as "Shapes by N and K".
    is_title = row.line and 2 * sum(map(bool, names)) <= len(names) and len(rows.fields(row.line)) < 3
    return {"n", "k"} <= set(names) and not is_title


class Table:
    """A header, and the rows down to the next one."""

    def __init__(self, header: Row, body: Sequence[Row], needs_m: bool) -> None:
        self._spans = list(rows.fields(header.line.replace("#", " ", header.cells[0] == "#")))
        self._headings = _headings(header)
        if len(self._spans) > 2:  # aligned columns, whose headings may have several words
            self._headings = [_heading(header.line[start:end]) for start, end in self._spans]
        if not {"n", "k"} <= {FIELD_OF.get(each) for each in self._headings} or len(self._spans) <= 2:
            self._spans, self._headings = [], _headings(header)
        self._names = names = [FIELD_OF.get(each, "") for each in self._headings]
        with naming(header.place):
            if twice := [
                cell for cell, name in zip(header.cells, names, strict=False) if name and names.count(name) > 1
            ]:
                raise ValueError(f"the columns {' and '.join(map(repr, twice))} mean the same; keep one")
            if "layout" in names and {"a_t", "b_t"} & set(names):
                raise ValueError("it has a layout column and a transposition too; keep one")
            if needs_m and "m" not in names:
                raise ValueError("the header has no column M; add one, or give m")
        self._body = [row for row in body if self._is_data(row)]
        self._fewest_cells = min((len(row.cells) for row in self._body), default=0)
        self._of_words = {
            place
            for place, heading in enumerate(self._headings)
            if not names[place] and (WORDS.fullmatch(heading) or any(self._has_words(row, place) for row in self._body))
        }

    @staticmethod
    def _has_words(row: Row, place: int) -> bool:
        return place < len(row.cells) and bool(re.match(r"(?!nan|inf|n/a)[^\W\d]", keyword(row.cells[place])))

    def _is_data(self, row: Row) -> bool:
        """Not a remark, or a line of words between the rows. A row may be named #1, though."""
        if rows.swallows_a_row(row):
            raise ValueError(f"{row.place}: a quote is left open, and takes in the rows below; close it")
        if row.is_remark:
            return not self._names[0] and bool(re.match(r"#\d", row.cells[0])) and len(row.cells) > 2
        filled = [cell for cell in row.cells if cell]
        return len(filled) > 1 or not re.fullmatch(r"[^\W\d]\D*\d*\D*", filled[0])

    def _sizes(self, given: Sequence[str]) -> dict[str, str]:
        return {name: cell for name, cell in zip(self._names, given, strict=False) if name in SIZES}

    def _reading(self, given: Sequence[str]) -> Reading:
        if any(given[len(self._names) :]):
            raise ValueError(
                f"it has {len(given)} cells and the header {len(self._names)}; quote a number that holds a separator"
            )
        fields: dict[str, Any] = {"m": 1}
        for name, text in zip(self._names, [*given, *[""] * len(self._names)], strict=False):
            if name in SIZES or (text and name in ("batch", "calls")):
                fields[name] = cells.size(name, text)
            elif text and name in ("x", "weight", "out"):
                fields[name] = cells.number_format(name, text)
            elif name in ("bias", "a_t", "b_t"):
                fields[name] = cells.flag(name, text)
            elif text and name:
                fields[name] = keyword(text)
        if "a_t" in fields or "b_t" in fields:
            fields["layout"] = "".join("nt"[fields.pop(name, False)] for name in ("a_t", "b_t"))
        calls = fields.pop("calls", 1)
        return Problem(**fields), calls

    def _valid(self, ways: Iterator[list[str]]) -> dict[Reading, list[str]]:
        found = {}
        for way in islice(ways, MOST_READINGS):
            with suppress(ValueError):
                found[self._reading(way)] = way
        return found

    def _by_position(self, row: Row) -> list[str] | None:
        """In aligned columns, each field goes with the heading above it. None if the row is not aligned so."""
        fields = rows.fields(row.line)
        if not self._spans or len(fields) == len(self._spans):
            return list(fields.values()) if self._spans else None
        placed = [""] * len(self._spans)
        for (start, end), text in fields.items():
            above = [place for place, (left, right) in enumerate(self._spans) if start < right and left < end]
            if len(above) == 1 and not placed[above[0]]:
                placed[above[0]] = text
            elif above or end > self._spans[0][0]:  # what lies left of all headings is an index
                return None
        return placed

    def _with_blanks(self, given: list[str]) -> Iterator[list[str]]:
        """Spaces do not show which cells a short row lacks."""
        optional = [place for place, name in enumerate(self._names) if name not in SIZES]
        for blank in combinations(optional, len(self._names) - len(given)):
            rest = iter(given)
            yield ["" if place in blank else next(rest) for place in range(len(self._names))]

    def _with_thousands(self, given: list[str]) -> Iterator[list[str]]:
        """Each way in which the separator may have cut numbers such as 14,336 in two."""
        for place in range(len(given) - 1):
            if re.fullmatch(r"[1-9]\d{0,2}(_\d{3})*", given[place]) and re.fullmatch(r"\d{3}", given[place + 1]):
                yield (joined := [*given[:place], f"{given[place]}_{given[place + 1]}", *given[place + 2 :]])
                yield from self._with_thousands(joined)

    def _may_be_shifted(self, row: Row, given: list[str]) -> bool:
        if row.separator not in (",", " "):
            return False
        has_more = len(given) > min(len(self._names), self._fewest_cells)
        return has_more or any(
            re.fullmatch(r"0\d\d", cell) or (cell.isdigit() and place in self._of_words and place > 0)
            for place, cell in enumerate(given)
        )

    def _cells(self, row: Row) -> list[str]:
        """One for each column."""
        if row.line and (placed := self._by_position(row)):
            return placed
        given, count = row.cells, len(self._names)
        if row.line and len(given) > count and count - 1 in self._of_words and not given[count - 1].isdigit():
            given = [*given[: count - 1], " ".join(given[count - 1 :])]  # a note of several words
        ways = self._valid(self._with_blanks(given) if row.line and len(given) < count else iter([given]))
        if ways and self._may_be_shifted(row, given):
            ways |= self._valid(self._with_thousands(given))
        if len(ways) > 1:
            first, second = (
                f"{problem.label}" + (f", {calls} times" if calls > 1 else "") for problem, calls in [*ways][:2]
            )
            raise ValueError(f"it may mean {first} or {second}; fill every cell, and write numbers with digits alone")
        return next(iter(ways.values()), given)

    def _is_total(self, given: list[str], above: Sequence[Problem], since: int, is_last: bool) -> bool:
        """Of all the rows above, or of those `since` the last total."""
        label = next((cell for cell in given if TOTAL.fullmatch(keyword(cell).rstrip(":"))), "")
        if not (label or is_last):
            return False
        sizes = {name: cells.size(name, text) for name, text in self._sizes(given).items() if cells.is_size(text)}
        are_sums = any(
            all(size == sum(getattr(each, name) for each in above[start:]) for name, size in sizes.items())
            for start in (0, since)
        )
        if label and (are_sums or len(sizes) < sum(name in SIZES for name in self._names)):
            return True
        if label and is_last:
            raise ValueError(f"it is named {label!r}, but its sizes are no sums; remove it, or give it another name")
        if are_sums and len(above) > 1 and len(set(sizes.values())) > 1:  # squares of 1024, 2048 and 3072 are none
            raise ValueError("its sizes are the sums of those above; name it Total, or if it is a shape, move it up")
        return False

    def _is_units(self, given: list[str]) -> bool:
        texts = self._sizes(given).values()
        return not any(re.search(r"[\d#]|^(nan|inf|n/a)", keyword(text)) for text in texts) and not any(
            map(cells.is_size, given)
        )

    def readings(self) -> Iterator[Reading]:
        above: list[Problem] = []
        since_total = 0
        for row in self._body:
            with naming(row.place):
                given = self._cells(row)
                if row is self._body[0] and self._is_units(given):
                    continue
                if self._is_total(given, above, since_total, row is self._body[-1]):
                    since_total = len(above)
                    continue
                reading = self._reading(given)
            above.append(reading[0])
            yield reading


def _read(listed: Sequence[Row], needs_m: bool) -> Workload:
    """Files that were joined have a header each."""
    found, starts = Workload(), [place for place, row in enumerate(listed) if _is_header(row)]
    for start, end in zip(starts, [*starts[1:], len(listed)], strict=True):
        for reading in Table(listed[start], listed[start + 1 : end], needs_m).readings():
            found.add(*reading)
    return found


def _read_rows(source: Iterator[Row], needs_m: bool) -> Workload | None:
    """None if the rows hold no table."""
    seen: list[Row] = []
    for row in islice(source, HEADER_WITHIN):
        seen.append(row)
        if (place := tunable_op_place(row)) is not None:
            return read_tunable_ops([*seen, *source], place)
        if _is_header(row):
            return _read([row, *source], needs_m)
    return None


NO_TABLE = f"none of its first {HEADER_WITHIN} rows names the columns M, N and K, or is a TunableOp"


def read_table(text: str, needs_m: bool) -> Workload:
    for source in (*(rows.separated(text, each) for each in rows.SEPARATORS), rows.spaced(text)):
        if (found := _read_rows(source, needs_m)) is not None:
            return found
    raise ValueError(NO_TABLE)


def read_workbook(data: bytes, needs_m: bool) -> Workload:
    """Of every sheet that holds a table."""
    tables = [each for sheet in rows.sheets(data) if (each := _read_rows(iter(sheet), needs_m)) is not None]
    if not tables:
        raise ValueError(f"on each sheet, {NO_TABLE}")
    found = Workload()
    for table in tables:
        for problem in table:
            found.add(problem, table.calls[problem])
    return found
