from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.support.checkpoints import logits, small_model
from tests.support.models import formats
from workbench.models import study

pytest.importorskip("anywidget", reason="needs the lab extra")

from workbench.explore import plan_views

TEXT = "the quick brown fox jumps over the lazy dog " * 4


class Letters:
    def __call__(self, text, return_tensors=None, **_):
        ids = [ord(each) % 64 for each in text]
        return {"input_ids": torch.tensor([ids]) if return_tensors else ids}

    def decode(self, ids):
        return "<b>" + "".join(chr(64 + each) for each in ids)

    def save_pretrained(self, folder):
        (folder / "letters.txt").touch()


@pytest.fixture
def explorer(device, monkeypatch):
    """Layers this small gain nothing, so their times are made up: one microsecond a bit."""

    def by_bits(model, keys, batch):
        times = dict.fromkeys(keys.values(), 0.0)
        for layer, key in keys.items():
            times[key] += int(getattr(layer, "format", "int32")[3:].partition("/")[0])
        return times

    monkeypatch.setattr(study, "times_us", by_bits)
    model = small_model(num_hidden_layers=2, initializer_range=0.1).to(device)
    return wb.explore.model(model, TEXT, tokenizer=Letters(), windows=2, length=32)


def press(explorer, button=None):
    explorer.run_now(button)
    assert not explorer.job.error.value


def test_from_the_map_to_a_checkpoint(explorer, tmp_path, device):
    model, traces = explorer._given, explorer.figure.data
    right = logits(model)
    assert explorer.save_button.disabled
    press(explorer)
    assert set(traces[plan_views.MAP].y) == {"self_attn.q+k+v", "self_attn.o", "mlp.gate+up", "mlp.down"}
    times, losses = traces[plan_views.CURVE].x, traces[plan_views.CURVE].y
    assert list(times) == sorted(set(times), reverse=True)
    assert list(losses) == sorted(losses)
    assert (times[0] * 1e3, times[-1] * 1e3, losses[0]) == pytest.approx((15 * 32, 14 * 4 + 32, 0))

    explorer._on_curve(None, SimpleNamespace(point_inds=[len(times) - 2]), None)
    press(explorer, explorer.measure_button)
    assert traces[plan_views.MEASURED].x == pytest.approx((times[0], times[-2]))
    assert "matrices is&lt;b&gt;" in explorer.table.value

    explorer.folder.value = str(tmp_path / "saved")
    press(explorer, explorer.save_button)
    assert (tmp_path / "saved" / "letters.txt").exists()
    assert torch.equal(logits(model), right)
    assert formats(wb.load(tmp_path / "saved", device=device)) == formats(wb.convert(model, explorer.plan))
    report = wb.report(model, TEXT, tokenizer=Letters(), windows=2, length=32, new_tokens=2)
    assert traces[plan_views.MEASURED].y == pytest.approx((0, report.frame().after.kl), rel=1e-3)


def test_a_clicked_layer_opens_in_the_precision_explorer_with_its_own_tensors(explorer, monkeypatch):
    given = []
    monkeypatch.setattr(
        "workbench.explore.model_explorer.precision",
        lambda *tensors: given.extend(tensors) or wb.explore.precision(*tensors, ["int4/g32"]),
    )
    press(explorer)
    explorer._on_map(None, SimpleNamespace(xs=[1], ys=["mlp.down"]), None)
    press(explorer, explorer.open_button)
    assert given[0].shape == (64, 96)
    assert torch.equal(given[1], explorer._given.model.layers[1].mlp.down_proj.weight)
    assert 0.01 < explorer.layer_explorer.frame().format_error[0] < 0.3


def test_a_recorded_cards_times_are_labelled(explorer):
    explorer.card.value = "H100"
    press(explorer)
    assert "recorded on NVIDIA H100" in explorer.figure.layout.annotations[1].text


def test_bad_input_is_shown_and_the_last_plan_stays(explorer):
    press(explorer)
    plan = explorer.plan
    for control, value, button, words in [
        (explorer.formats, "int5", None, "int5"),
        (explorer.prompt, "", explorer.measure_button, "the prompt is empty"),
        (explorer.folder, " ", explorer.save_button, "the folder has no name"),
    ]:
        control.value = value
        explorer.run_now(button)
        assert words in explorer.job.error.value
    assert explorer.plan is plan
