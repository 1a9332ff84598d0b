"""Tables, as Markdown for people and as JSON for programs."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# What some rows have for a peer, though neither is a rival.
PREDICTION, BEFORE_CONVERTING = "the plan's prediction", "the same in bf16"


class Column(NamedTuple):
    key: str  # in JSON
    title: str
    form: str = ""  # of a number, for `str.format`


class Sheet(NamedTuple):
    title: str
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]  # JSON gets every key, and Markdown the columns
    ok: bool = True

    def markdown(self) -> str:
        lines = [[each.title for each in self.columns], ["--:" if each.form else "---" for each in self.columns]]
        lines += [[_cell(row[each.key], each.form) for each in self.columns] for row in self.rows]
        return "\n".join([f"### {self.title}", "", *(f"| {' | '.join(cells)} |" for cells in lines)])


def _missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _cell(value: object, form: str) -> str:
    return "" if _missing(value) else " ".join((form or "{}").format(value).replace("|", "\\|").split())


def as_json(machine: str, sheets: Sequence[Sheet]) -> str:
    tables = [
        {
            "title": sheet.title,
            "ok": sheet.ok,
            "rows": [{key: None if _missing(value) else value for key, value in row.items()} for row in sheet.rows],
        }
        for sheet in sheets
    ]
    return json.dumps({"format_version": 1, "machine": machine, "tables": tables}, indent=2)
