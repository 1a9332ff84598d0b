import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.trials import H100, made_up
from workbench.core import Resources
from workbench.store.trials import Store

TRIAL = made_up(config={"block_m": 64}, resources=Resources(1, 2, 3, 4, 5, 0.5, 6, 1.5, 0.1, 7, 1))
WRITER = """
import itertools, pathlib, sys, warnings
from tests.support.trials import made_up
from workbench.store.trials import Store
warnings.simplefilter("error")
store = Store(pathlib.Path(sys.argv[1]))
for count in range(int(sys.argv[3])):
    store.add([made_up(kernel=sys.argv[2], measured_at=count)])
    print(count, flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder?" / "trials.sqlite"


def stored(store):
    return store.trials(H100.name, "sweep", TRIAL.problem)


def execute(path, statement, *values):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement, values)


def writer(path, name, count):
    return subprocess.Popen([sys.executable, "-c", WRITER, path, name, str(count)], stdout=subprocess.PIPE, text=True)


def test_a_trial_comes_back_whole_and_reading_creates_nothing(path):
    assert stored(Store(path)) == []
    assert not path.parent.exists()
    Store(path).add([TRIAL])
    assert stored(Store(path)) == [TRIAL]


def test_a_store_of_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as database:
        database.executescript(Path(__file__).with_name("store-format-1.sql").read_text())
    store = Store(tmp_path / "old.sqlite")
    assert stored(store) == [TRIAL]
    store.add([TRIAL])
    assert stored(Store(store.path)) == [TRIAL, TRIAL]


@pytest.mark.slow
def test_writers_at_once_lose_nothing_even_if_one_is_killed(path):
    victim, others = writer(path, "victim", 10**6), [writer(path, name, 40) for name in "abc"]
    confirmed = [victim.stdout.readline() for _ in range(25)]
    victim.kill()
    confirmed += victim.communicate()[0].split()
    assert [len(other.communicate()[0].split()) for other in others] == [40] * 3
    kernels = [trial.kernel for trial in stored(Store(path))]
    assert [kernels.count(name) for name in "abc"] == [40] * 3
    assert kernels.count("victim") >= len(confirmed)


def overwrite_a_page(path):
    data = bytearray(path.read_bytes())
    data[4096:8192] = b"\xff" * 4096
    path.write_bytes(data)


DAMAGE = {
    "half a file": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "one byte": lambda path: path.write_bytes(b"S"),
    "not a database": lambda path: path.write_bytes(b"\xff\xfe" * 999),
    "a bad page": overwrite_a_page,
    "a newer format": lambda path: execute(path, "PRAGMA user_version = 99"),
    "another program's": lambda path: execute(path, "PRAGMA application_id = 0"),
    "read-only": lambda path: path.chmod(0o444),
    "a read-only folder": lambda path: path.parent.chmod(0o555),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unusable_store_warns_is_left_alone_and_work_goes_on(path, damage):
    Store(path).add([TRIAL] * 40)
    DAMAGE[damage](path)
    before, store, new = path.read_bytes(), Store(path), made_up(kernel="new")
    with pytest.warns(UserWarning, match="cannot be used"):
        found = store.add([new]) or stored(store)
    assert found == [TRIAL] * 40 * ("read-only" in damage) + [new]
    assert path.read_bytes() == before


def test_an_empty_file_is_a_new_store(path):
    path.parent.mkdir()
    path.touch()
    Store(path).add([TRIAL])
    assert stored(Store(path)) == [TRIAL]


@pytest.mark.parametrize("record", [b"\xff", "{", "[]", None, json.dumps(TRIAL.to_record() | {"times_us": []})])
def test_one_bad_row_does_not_hide_the_rest(path, record):
    Store(path).add([TRIAL, TRIAL])
    execute(path, "UPDATE trials SET record = ? WHERE id = 1", record)
    with pytest.warns(UserWarning, match="cannot be read"):
        assert stored(Store(path)) == [TRIAL]


def test_trials_added_in_the_background_are_all_stored_even_after_an_interrupt(path):
    def interrupted():
        with Store(path).adding() as add:
            for _ in range(5):
                add(TRIAL)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert stored(Store(path)) == [TRIAL] * 5
