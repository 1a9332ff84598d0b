"""What each release wrote opens whole. The files under released/ are never edited."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from workbench.selection.choice import current_choice
from workbench.store import recordings
from workbench.store.trials import user_store

CARD = "NVIDIA H100 PCIe"  # the trials were relabelled, so that no shipped recording can stand in for them


@pytest.fixture(params=sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.name)
def released(request):
    return request.param


def stored(store):
    return [
        trial
        for card in store.cards()
        for method in ("sweep", "final")
        for key in store.problems(card, method)
        for trial in (store.latest(card, method, key) if key.op != "function" else functions(store, card, method, key))
    ]


def functions(store, card, method, key):
    return store.trials(card, method, store.latest(card, method, key)[0].problem)


def assert_its_winners_are_chosen(released):
    machine = next(trial.machine for trial in stored(user_store()) if trial.machine.name == CARD)
    winners = json.loads((released / "winners.json").read_text())
    assert len(winners) == 6
    for winner in winners:
        problem = wb.Problem(**winner["problem"])
        kernel, config = current_choice(problem, machine)
        assert (kernel.name, config) == (winner["kernel"], winner["config"])
        assert user_store().latest(CARD, "final", problem.key)


def measurements(records):
    return sorted((each["kernel"], list(each["times_us"]), each.get("heat") or each["measured_at"]) for each in records)


@pytest.mark.parametrize("read_only", [False, True])
def test_a_store(released, home, read_only):
    path = Path(shutil.copyfile(released / "trials.sqlite", home / "trials.sqlite"))
    with closing(sqlite3.connect(path)) as database:
        records = [json.loads(record) for (record,) in database.execute("SELECT record FROM trials")]
    path.chmod(0o444 if read_only else 0o644)
    with pytest.warns(UserWarning, match="read-only") if read_only else nullcontext():
        found = stored(user_store())
    assert measurements(trial.to_record() for trial in found) == measurements(records)
    assert_its_winners_are_chosen(released)
    assert read_only == (path.read_bytes() == (released / "trials.sqlite").read_bytes())


def test_a_tuned_table(released):
    wb.import_tuned(released / "tuned.json")
    assert len(stored(user_store())) == 18
    assert_its_winners_are_chosen(released)


def test_recorded_trials(released):
    path = released / "recorded-final.jsonl.gz"
    records = [*map(json.loads, gzip.decompress(path.read_bytes()).splitlines()[1:])]
    assert measurements(trial.to_record() for trial in recordings.read(path)) == measurements(records)


def test_a_checkpoint_a_state_dict_and_a_pickled_qtensor(released):
    values, model = load_file(released / "values.safetensors"), wb.load(released / "checkpoint")
    assert torch.equal(torch.load(released / "qtensor.pt", weights_only=False).dequantize(), values.pop("qtensor"))
    for _ in range(2):
        for name, right in values.items():
            assert torch.equal(model.get_submodule(name).weight.dequantize(torch.float32), right)
            model.get_submodule(name).scales.zero_()
        model.load_state_dict(load_file(released / "state_dict.safetensors"))
