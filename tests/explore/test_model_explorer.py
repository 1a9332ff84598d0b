"""The model explorer, driven from Python."""

import pytest
import torch

import workbench as wb
from tests.support import models
from tests.support.checkpoints import logits, small_model
from tests.support.models import by_bits, formats
from workbench.models import study

pytest.importorskip("anywidget", reason="needs the lab extra")

from tests.support.explorers import error, figure, press, reason, title
from workbench.explore import model_explorer
from workbench.explore.job import Progress
from workbench.explore.job_bar import status_of

TEXT = "the quick brown fox jumps over the lazy dog " * 4


class Letters(models.Letters):
    def decode(self, ids):
        return "<b>" + super().decode(ids)

    def save_pretrained(self, folder):
        (folder / "letters.txt").touch()


@pytest.fixture
def model(device, monkeypatch):
    monkeypatch.setattr(study, "times_us", by_bits)
    return small_model(num_hidden_layers=2, initializer_range=0.1).to(device)


def explore(given):
    return press(wb.explore.model(given, TEXT, tokenizer=Letters(), windows=2, length=32))


def test_from_the_map_to_a_checkpoint(model, tmp_path, device):
    right, explorer = logits(model), explore(model)
    assert set(figure(explorer.chart).data[0].y) == {"self_attn.q+k+v", "self_attn.o", "mlp.gate+up", "mlp.down"}
    times, losses = figure(explorer.curve).data[0].x, figure(explorer.curve).data[0].y
    assert list(times) == sorted(set(times), reverse=True)
    assert list(losses) == sorted(losses)
    assert (times[0] * 1e3, times[-1] * 1e3, losses[0]) == pytest.approx((15 * 32, 14 * 4 + 32, 0))

    explorer.curve.on_click({"customdata": len(times) - 2})
    measured = figure(press(explorer, explorer.measure_button).curve).data[2]
    assert measured.x == pytest.approx((times[0], times[-2]))
    assert all(each in explorer.table.value for each in ("matrices is&lt;b&gt;", "wb.decoder, tokens/s", "gate_up"))

    explorer.folder.value = str(tmp_path / "saved")
    assert "Saved in" in press(explorer, explorer.save_button).note.value
    assert (tmp_path / "saved" / "letters.txt").exists()
    assert torch.equal(logits(model), right)
    assert formats(wb.load(tmp_path / "saved", device=device)) == formats(wb.convert(model, explorer.plan))
    report = wb.report(model, TEXT, tokenizer=Letters(), windows=2, length=32, new_tokens=2)
    assert measured.y == pytest.approx((0, report.frame().after.kl), rel=1e-3)
    explorer.slider.value = 0
    assert not explorer.note.value


def test_a_clicked_layer_opens_under_its_name_and_replaces_the_one_before(model, monkeypatch):
    monkeypatch.setattr(model_explorer, "USUAL", ["int4/g32"])
    explorer = explore(model)
    first = press(explorer, explorer.open_button).state.answer.opened
    explorer.chart.on_click({"x": 1, "y": "mlp.down"})
    (opened := press(explorer, explorer.open_button).state.answer.opened).wait()
    assert title(opened).startswith("model.layers.1.mlp.down_proj of LlamaForCausalLM: 64×64×96")
    assert torch.equal(opened.results.weight, model.model.layers[1].mlp.down_proj.weight)
    assert 0.01 < opened.frame().format_error[0] < 0.3
    assert first.comm is None


def test_a_recorded_card_s_times_are_labelled(model):
    explorer = explore(model)
    explorer.card.value = "H100"
    assert "recorded on NVIDIA H100" in figure(press(explorer).curve).layout.title.text


def test_bad_input_is_shown_and_loses_no_plan(model):
    explorer = explore(model)
    plan = explorer.plan
    for control, value, button, words in [
        (explorer.formats, "int9", None, "Formats is &#x27;int9"),
        (explorer.prompt, "", explorer.measure_button, "Prompt is empty"),
        (explorer.folder, " ", explorer.save_button, "Folder is empty"),
    ]:
        before, control.value = control.value, value
        assert words in error(press(explorer, button))
        control.value = before
    assert explorer.plan is plan


def test_after_a_failed_run_the_earlier_model_cannot_pass_for_the_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "times_us", by_bits)
    small_model("gpt2").save_pretrained(folder := str(tmp_path / "first"))
    explorer = explore(folder)
    explorer.name.value, explorer.folder.value = str(tmp_path / "absent"), str(tmp_path / "saved")
    assert "there is no folder" in error(press(explorer))
    assert explorer.save_button.disabled
    assert "absent" in reason(explorer)
    assert "no plan for" in error(press(explorer, explorer.save_button))
    assert not (tmp_path / "saved").exists()
    explorer.name.value = folder
    assert explorer.plan.model == folder
    assert folder in repr(explorer.plan)
    for _ in range(2):
        assert "compressed-tensors has no Conv1D" in press(explorer, explorer.save_button).bar.warnings.value
    explorer.close()
    assert explorer.plan.model == folder
    assert explorer.state.answer.study is None


def test_the_status_gives_the_stage_and_the_time_left():
    assert status_of(Progress("Running", "Solving", 3, 20, 203)) == "Solving: 3 of 20, about 3 min left"
    assert status_of(Progress("Running", "Loading gpt2")) == "Loading gpt2…"


@pytest.mark.slow
def test_a_speech_model_is_planned_on_its_inputs_and_measured_by_a_metric(monkeypatch, tmp_path):
    monkeypatch.setattr(study, "times_us", by_bits)
    model, inputs = models.other_model("speech")
    explorer = press(wb.explore.model(model, inputs, metric=lambda each: {"<converted>": len(each.state_dict())}))
    assert {"encoder fc1", "decoder fc1"} < set(figure(explorer.chart).data[0].y)
    assert " to 150, " in figure(explorer.curve).layout.title.text
    table = press(explorer, explorer.measure_button).table.value
    assert f"&lt;converted&gt;</span><span>{len(model.state_dict())}<" in table
    assert "tokens/s" not in table
    explorer.folder.value = str(tmp_path / "saved")
    assert "Saved in" in press(explorer, explorer.save_button).note.value
