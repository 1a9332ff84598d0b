"""Brings what earlier releases stored up to today's formats."""

import json
import sqlite3
from contextlib import suppress
from typing import Any

from ..core import Trial

UNREADABLE = (ValueError, TypeError, KeyError, AttributeError)


def trial_from_1(record: dict[str, Any]) -> Trial:
    """Of a store or a recording."""
    return Trial.from_record({"measured_at" if name == "heat" else name: value for name, value in record.items()})


def trials_of_store_1(database: sqlite3.Connection) -> dict[int, Trial]:
    """By row. Those that cannot be read are left out."""
    found = {}
    for row, record in database.execute("SELECT id, CAST(record AS BLOB) FROM trials ORDER BY id"):
        with suppress(*UNREADABLE):
            found[row] = trial_from_1(json.loads(record))
    return found


def store_1_to_2(database: sqlite3.Connection) -> None:
    """A problem's key was Python's text for its arguments, and is now JSON."""
    database.executemany(
        "UPDATE trials SET problem = ?, record = ? WHERE id = ?",
        (
            (json.dumps(trial.problem.key.to_record()), json.dumps(trial.to_record()), row)
            for row, trial in trials_of_store_1(database).items()
        ),
    )
    database.execute("ALTER TABLE trials RENAME COLUMN heat TO measured_at")
    database.execute("PRAGMA user_version = 2")
