"""The user's trials, in SQLite.

Each write is one transaction, so any number of processes may write, and a killed one loses nothing that
it stored. A store that is damaged, read-only or from a newer release is never written to: new trials are
then kept in memory, with a warning.
"""

import json
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..core import Key, Problem, Trial
from ..core.home import home
from . import migrations

FORMAT_VERSION = 2
APPLICATION_ID = 0x57424E43  # "WBNC": tells our file from any other database
WAIT_SECONDS = 60

SCHEMA = (
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY, card TEXT, problem TEXT, method TEXT, measured_at REAL, record TEXT)""",
    "CREATE INDEX by_problem ON trials (card, method, problem, measured_at)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
LATEST = """
    SELECT record FROM trials WHERE (card, method, problem) = (?, ?, ?)
    AND measured_at = (SELECT max(measured_at) FROM trials WHERE (card, method, problem) = (?, ?, ?)) ORDER BY id"""


def latest_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Of each problem, the trials that were measured last."""
    trials = list(trials)
    latest = {trial.problem.key: trial.measured_at for trial in sorted(trials, key=lambda trial: trial.measured_at)}
    return [trial for trial in trials if trial.measured_at == latest[trial.problem.key]]


def _text(key: Key) -> str:
    return json.dumps(key.to_record())


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsaved: list[Trial] = []
        self._writable: bool | None = None  # not known until the first write
        self._warned: set[str] = set()
        self._is_old = False  # of format 1 and read-only, so that its trials are held in memory

    def _warn(self, trouble: str) -> None:
        if trouble not in self._warned:
            self._warned.add(trouble)
            warnings.warn(f"The trial store {self.path} {trouble}", stacklevel=1)

    def _give_up(self, error: Exception) -> None:
        self._writable = False
        self._warn(
            f"cannot be used ({error}). It is left as it is, and new trials last only as long as this process. "
            "Move it aside, or set WORKBENCH_HOME to another folder."
        )

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[tuple[sqlite3.Connection, int]]:
        """A connection, and the store's format: 0 while it is empty."""
        uri = f"{self.path.as_uri()}?mode={'rwc' if mode == 'IMMEDIATE' else 'rw'}"
        with closing(sqlite3.connect(uri, uri=True, timeout=WAIT_SECONDS, isolation_level=None)) as database:
            database.execute(f"BEGIN {mode}")
            (owner,), (version,), (objects,) = (
                database.execute(query).fetchone()
                for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
            )
            if objects and owner != APPLICATION_ID:
                raise sqlite3.DatabaseError("it is some other program's database")
            if objects and not 1 <= version <= FORMAT_VERSION:
                raise sqlite3.DatabaseError(f"its format is {version}, and this release reads {FORMAT_VERSION}")
            yield database, version if objects else 0
            database.execute("COMMIT")

    def _check_writable(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # By the mode bits, which root would otherwise write straight through.
        if any(path.exists() and not path.stat().st_mode & 0o222 for path in (self.path, self.path.parent)):
            raise PermissionError("it is read-only")
        if self.path.exists():
            with self._transaction("DEFERRED") as (database, version):
                # SQLite takes a file shorter than its header for a new database.
                if not version and self.path.stat().st_size:
                    raise sqlite3.DatabaseError("it is not a trial store")
                if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    raise sqlite3.DatabaseError("it is damaged")

    def trouble(self) -> str:
        """Why it cannot be written; empty if it can."""
        try:
            self._check_writable()
        except (sqlite3.Error, OSError) as error:
            return str(error)
        return ""

    def add(self, trials: Sequence[Trial]) -> None:
        """All or none."""
        rows = [
            (t.machine.name, _text(t.problem.key), t.method, t.measured_at, json.dumps(t.to_record())) for t in trials
        ]
        try:
            if self._writable is None:
                self._check_writable()
                self._writable = True
            if self._writable:
                with self._transaction("IMMEDIATE") as (database, version):
                    for statement in () if version else SCHEMA:
                        database.execute(statement)
                    if version == 1:
                        migrations.store_1_to_2(database)
                    database.executemany("INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?)", rows)
                return
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)
        self._unsaved += trials

    @contextmanager
    def adding(self) -> Iterator[Callable[[Trial], None]]:
        """Gives an `add` that waits only for the write before its own, since a disk can take as long as a trial."""
        writes: list[Future[None]] = []

        def add(trial: Trial) -> None:
            if writes:
                writes.pop().result()
            writes.append(writer.submit(self.add, [trial]))

        with ThreadPoolExecutor(1) as writer:
            yield add
        for write in writes:
            write.result()

    def _migrate(self) -> None:
        try:
            self._check_writable()
            with self._transaction("IMMEDIATE") as (database, version):
                if version == 1:  # unless another process has been quicker
                    migrations.store_1_to_2(database)
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)
            with self._transaction("DEFERRED") as (database, _):
                self._unsaved[:0], self._is_old = migrations.trials_of_store_1(database).values(), True

    def _column(self, query: str, *values: str) -> list[Any]:
        try:
            while self.path.exists() and not self._is_old:
                with self._transaction("DEFERRED") as (database, version):
                    if version != 1:
                        database.text_factory = bytes
                        return [value for (value,) in database.execute(query, values)] if version else []
                self._migrate()
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)
        return []

    def _names(self, query: str, *values: str) -> list[str]:
        return [name.decode(errors="replace") for name in self._column(query, *values) if isinstance(name, bytes)]

    def _select(self, query: str, *values: str) -> list[Trial]:
        trials = []
        for record in self._column(query, *values):
            try:
                trials.append(Trial.from_record(json.loads(record)))
            except migrations.UNREADABLE:
                self._warn("holds trials that cannot be read. They are skipped, and left as they are.")
        return trials

    def _in_memory(self, card: str, method: str) -> list[Trial]:
        return [trial for trial in self._unsaved if (trial.machine.name, trial.method) == (card, method)]

    def trials(self, card: str, method: str, problem: Problem) -> list[Trial]:
        """The oldest first."""
        query = "SELECT record FROM trials WHERE card = ? AND method = ? AND problem = ? ORDER BY id"
        stored = self._select(query, card, method, _text(problem.key))
        return stored + [trial for trial in self._in_memory(card, method) if trial.problem.key == problem.key]

    def latest(self, card: str, method: str, key: Key) -> list[Trial]:
        """The trials that were measured last, together."""
        stored = self._select(LATEST, *(card, method, _text(key)) * 2)
        return latest_trials(stored + [trial for trial in self._in_memory(card, method) if trial.problem.key == key])

    def problems(self, card: str, method: str) -> list[Key]:
        """Only the index is read."""
        stored = []
        for text in self._names("SELECT DISTINCT problem FROM trials WHERE card = ? AND method = ?", card, method):
            with suppress(*migrations.UNREADABLE):
                stored.append(Key.from_record(json.loads(text)))
        return list(dict.fromkeys(stored + [trial.problem.key for trial in self._in_memory(card, method)]))

    def cards(self) -> list[str]:
        stored = self._names("SELECT DISTINCT card FROM trials")
        return list(dict.fromkeys(stored + [trial.machine.name for trial in self._unsaved]))


_store_at = cache(Store)


def user_store() -> Store:
    return _store_at(home() / "trials.sqlite")
