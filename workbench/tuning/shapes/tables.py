"""Tables of shapes, with columns found by name, and PyTorch's TunableOp files."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...core import Problem
from ...core.errors import naming
from . import cells
from .workload import Workload

SEPARATORS = ",;\t| "
HEADER_WITHIN = 50  # rows
COLUMNS = {
    "m": ("m",),
    "n": ("n",),
    "k": ("k",),
    "batch": ("batch", "b"),
    "x": ("x", "dtype", "format", "q_dtype_w"),  # the last is AITER's, whose tables are of both operands in 8 bits
    "weight": ("weight",),
    "layout": ("layout",),
    "bias": ("bias",),
    "calls": ("calls", "count"),
}
FIELD_OF = {name: field for field, names in COLUMNS.items() for name in names}
SPREADSHEET_ERROR = re.compile(r"#(N/A|\S+[!?]|#{3,})")
TUNABLE_OP = re.compile(r"(\w+?)TunableOp_(\w+)_[nt]{2}", re.IGNORECASE)
SIGNATURE = re.compile(r"([nt])([nt])_(\d+)_(\d+)_(\d+)(?:_b_(\d+))?(_\w*)?", re.IGNORECASE)
TUNABLE_TYPES = re.compile(r"float8_e[45]m[23](?:fn)?(?:uz)?|[^_]+")


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line where it ends. Blank rows, comments and Markdown's rules are left out."""
    lines = (line.strip() if separator == " " else line for line in io.StringIO(text, newline=None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            row = [cell.strip(" \t\xa0\ufeff\u200b\x1a") for cell in row]
            if "".join(row).strip("-:") and not _is_remark(row):
                yield reader.line_num, row[1:] if separator == " " and row[0] == "#" else row
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def _names(row: list[str]) -> list[str]:
    return [FIELD_OF.get(cell.lstrip("# ").lower(), "") for cell in row]


def _is_header(row: list[str]) -> bool:
    return {"n", "k"} <= set(_names(row))


def _is_remark(row: list[str]) -> bool:
    broken_cell = len(row) > 1 and SPREADSHEET_ERROR.fullmatch(row[0])
    return row[0].startswith(("#", "```")) and not broken_cell and not _is_header(row)


def _is_tunable_op(row: list[str]) -> bool:
    return len(row) > 1 and any(TUNABLE_OP.fullmatch(cell) for cell in row[:2])


def _problem(names: list[str], row: list[str]) -> tuple[Problem, int]:
    if any(row[len(names) :]):
        raise ValueError(f"it has {len(row)} cells and the header {len(names)}; quote a number that holds a separator")
    given = {name: row[place] if place < len(row) else "" for place, name in enumerate(names) if name}
    fields: dict[str, Any] = {"m": 1}
    for name, text in given.items():
        if name in ("m", "n", "k") or (text and name in ("batch", "calls")):
            fields[name] = cells.size(name, text)
        elif text and name in ("x", "weight"):
            fields[name] = cells.number_format(name, text)
        elif text:
            fields[name] = cells.flag(name, text) if name == "bias" else text.lower()
    calls = fields.pop("calls", 1)
    return Problem(**fields), calls


def _read_columns(rows: Iterator[tuple[int, list[str]]], line: int, header: list[str], needs_m: bool) -> Workload:
    names, found = _names(header), Workload()
    with naming(f"line {line}"):
        if twice := [cell for cell, name in zip(header, names, strict=True) if name and names.count(name) > 1]:
            raise ValueError(f"the columns {' and '.join(map(repr, twice))} mean the same; keep one")
        if needs_m and "m" not in names:
            raise ValueError("the header has no column M; add one, or give m")
    for line, row in rows:
        with naming(f"line {line}"):
            if _is_header(row):  # where files were joined
                names = _names(row)
            else:
                found.add(*_problem(names, row))
    return found


def _tunable_problem(op: str, signature: str) -> Problem | None:
    """None for a dtype that has no format here. BLAS is column-major, so the weight comes first throughout."""
    named, sizes = TUNABLE_OP.fullmatch(op), SIGNATURE.fullmatch(signature)
    if not named or not sizes:
        raise ValueError(f"{op[:60]!r} and {signature[:60]!r} are no TunableOp, such as GemmTunableOp_Half_TN,tn_8_4_2")
    types = [cells.SPELLINGS.get(name, name) for name in TUNABLE_TYPES.findall(named[2].lower())]
    if not all(name in (*cells.DTYPES, "tf32") for name in types):
        return None
    rest = (sizes[7] or "").lower()
    weight, x, out = types if len(types) == 3 else (types[0], types[0], "")
    if len(types) == 3 and "_rw_1" not in rest:
        weight, x = (name.replace("/row", "/tensor") for name in (weight, x))
    n, m, k, batch = (int(size or 1) for size in sizes.groups()[2:6])
    bias = "bias" in named[1].lower() or ("_bias_" in rest and "_bias_none" not in rest)
    out = out if out in ("bf16", "fp16", "fp32") else ""
    return Problem(m, n, k, x, weight, batch=batch, out=out, layout=(sizes[2] + sizes[1]).lower(), bias=bias)


def _read_tunable_ops(rows: Iterator[tuple[int, list[str]]], place: int) -> Workload:
    found, skipped = Workload(), []
    for line, row in rows:
        op, signature = [*row, "", ""][place : place + 2]
        with naming(f"line {line}"):
            if op.lower() == "validator":
                continue
            if problem := _tunable_problem(op, signature):
                found.add(problem)
            else:
                skipped.append(f"line {line}, {op}")
    if skipped:
        warnings.warn(f"{len(skipped)} lines are left out, for a dtype with no format: {skipped[0]}", stacklevel=4)
    return found


def read_table(text: str, needs_m: bool) -> Workload:
    for separator in SEPARATORS:
        for line, row in islice(rows := _rows(text, separator), HEADER_WITHIN):
            if _is_tunable_op(row):
                from_here = ((number, each) for number, each in _rows(text, separator) if number >= line)
                return _read_tunable_ops(from_here, int(not TUNABLE_OP.fullmatch(row[0])))
            # Spaces also part the words of a title, such as "Shapes by N and K".
            if _is_header(row) and (separator != " " or 2 * sum(map(bool, _names(row))) > len(row)):
                return _read_columns(rows, line, row, needs_m)
    raise ValueError(f"none of its first {HEADER_WITHIN} rows names the columns M, N and K, or is a TunableOp")
