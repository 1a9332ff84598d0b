import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import workbench as wb
from tests.selection.test_choice import TILE, chosen, remember
from tests.support import faulty as modes
from tests.support.trials import H100, made_up
from workbench.core.machine import machine_of
from workbench.selection import choice
from workbench.selection.catalog import catalog
from workbench.selection.choice import current_choice
from workbench.store.trials import user_store

PROBLEM, OTHER = wb.Problem(100, 100, 100, device="cuda"), wb.Problem(900, 100, 900, device="cuda")
ELSEWHERE = replace(H100, name="a card that no test machine has")


@pytest.fixture
def path(tmp_path):
    remember(PROBLEM, measured_at=5.0, machine=ELSEWHERE)
    remember(PROBLEM, measured_at=5.0, machine=ELSEWHERE, config=TILE | {"block_k": 16}, times_us=(9.0,))
    wb.export_tuned(tmp_path / "tuned.json")
    return tmp_path / "tuned.json"


@pytest.fixture
def move_house(home):
    def move():
        (home / "trials.sqlite").unlink()
        choice.forget()

    return move


def test_an_ops_options_survive_a_table_and_keep_its_winners_apart(tmp_path, move_house):
    full, causal = (wb.Problem(99, 99, 64, op="attention", device="cuda", options={"causal": c}) for c in (False, True))
    config = {"block_n": 32, "stages": 5, "take_turns": 0}
    remember(causal, machine=ELSEWHERE, kernel="gluon_attention", config=config)
    wb.export_tuned(tmp_path / "tuned.json")
    move_house()
    assert wb.import_tuned(tmp_path / "tuned.json").best.problem == causal
    assert current_choice(causal, ELSEWHERE).config == config
    assert current_choice(full, ELSEWHERE).config != config


def edit(path, **changes):
    table = json.loads(path.read_text())
    table["entries"][0] |= changes
    path.write_text(json.dumps(table))


def stored(problem=PROBLEM):
    return user_store().trials(ELSEWHERE.name, "final", problem)


def test_a_table_carries_every_trial_of_a_final_and_importing_twice_adds_nothing(path, move_house):
    before = stored()
    move_house()
    assert chosen(PROBLEM, ELSEWHERE).source == "default"
    for _ in range(2):
        assert wb.import_tuned(path).best.config == TILE
    assert stored() == before
    assert chosen(PROBLEM, ELSEWHERE).config == TILE


def test_exporting_into_a_table_keeps_what_it_held(path, move_house):
    move_house()
    remember(OTHER, machine=ELSEWHERE)
    remember(PROBLEM, measured_at=7.0, machine=ELSEWHERE, config=TILE | {"block_k": 32})
    wb.export_tuned(path)
    move_house()
    wb.import_tuned(path)
    assert ([trial.measured_at for trial in stored()], len(stored(OTHER))) == ([5.0, 5.0, 7.0], 1)
    assert chosen(PROBLEM, ELSEWHERE).config.block_k == 32


def test_an_older_table_does_not_displace_a_later_final_but_an_edit_does(path):
    remember(PROBLEM, measured_at=7.0, machine=ELSEWHERE, config=TILE | {"block_k": 32})
    wb.import_tuned(path)
    assert chosen(PROBLEM, ELSEWHERE).config.block_k == 32
    edit(path, config=TILE | {"block_n": 64})
    wb.import_tuned(path)
    assert chosen(PROBLEM, ELSEWHERE).config.block_n == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": TILE | {"block_m": 7}}, "entry 1, 100×100×100 bf16: refused: block_m is 7"),
        ({"config": {"blok_m": 32}}, "no knob 'blok_m'"),
        ({"config": {"block_m": "wide"}}, "entry 1: knob block_m is 'wide'"),
        ({"kernel": "os.system"}, "kernel is 'os.system'; it must be one of"),
        ({"kernel": "cublas", "config": {}}, "cublas is a peer"),
        ({"measured": "today"}, "entry 1: measured_at is 'today'"),
        ({"problem": {"m": 0, "n": 1, "k": 1}}, "entry 1: m is 0"),
        ({"result": {}}, "entry 1: it has no 'resources'"),
    ],
)
def test_a_bad_entry_is_named_and_nothing_is_stored(path, move_house, changes, message):
    move_house()
    edit(path, **changes)
    with pytest.raises(ValueError, match=message):
        wb.import_tuned(path)
    assert not stored()


def test_an_entry_for_this_machine_must_give_the_right_answer(tmp_path, move_house, monkeypatch):
    monkeypatch.setitem(catalog(), "faulty", modes.faulty)
    problem, path = wb.Problem(1, 2048, 4096, "fp32", device="cpu"), tmp_path / "tuned.json"
    remember(problem, machine=machine_of("cpu"), kernel="faulty", config={"mode": modes.WRONG})
    wb.export_tuned(path)
    move_house()
    with pytest.raises(ValueError, match="wrong: 1 of 2048 outputs are wrong"):
        wb.import_tuned(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "it is not a gemm-workbench tuned table"),
        ('{"format": "gemm-workbench tuned table", "format_version": 2, "entries": []}', "its format is 2"),
        ('{"format": "gemm-', "line 1: it is not valid JSON"),
    ],
)
def test_another_file_is_neither_read_nor_overwritten(path, text, message):
    path.write_text(text)
    for call in (wb.import_tuned, wb.export_tuned):
        with pytest.raises(ValueError, match=message):
            call(path)
    assert path.read_text() == text


def test_a_table_of_format_1_still_opens_whole(tmp_path):
    """The file is released: never regenerate it."""
    released = Path(__file__).with_name("tuned-format-1.json")
    wb.import_tuned(shutil.copy(released, tmp_path))
    assert stored() == [
        made_up(problem=PROBLEM, machine=ELSEWHERE, method="final", measured_at=5.0, config=config, times_us=times)
        for config, times in ((TILE, (1.0, 2.0, 3.0)), (TILE | {"block_k": 16}, (9.0,)))
    ]


def test_exports_at_once_keep_every_entry_and_the_file_s_mode(path):
    problems = [replace(PROBLEM, m=m) for m in range(1, 9)]
    for problem in problems:
        remember(problem)
    path.chmod(0o640)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(wb.export_tuned, path), problems))
    assert len(json.loads(path.read_text())["entries"]) == 9
    assert path.stat().st_mode & 0o777 == 0o640
