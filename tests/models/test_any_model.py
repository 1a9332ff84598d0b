"""Reports and plans of vision, speech and encoder models."""

import copy

import pytest
import torch

import workbench as wb
from tests.support.models import Letters, by_bits, error, other_model
from workbench.models import study
from workbench.models.outputs import Output, output_of
from workbench.models.recorded_times import predicted_us, recorded_card


@pytest.mark.parametrize("kind", ["vision", "encoder", "speech"])
def test_a_report_compares_outputs_and_the_user_s_metric(kind, device):
    model, inputs = other_model(kind)
    original = copy.deepcopy(model.to(device))
    wb.convert(model, "int4/g32", method="best", calibration=inputs)
    inputs = [each | ({"decoder_input_ids": torch.tensor([[1, 5, 9]])} if kind == "speech" else {}) for each in inputs]

    def first(each):
        return each(**{name: part.to(device) for name, part in inputs[0].items()})[0]

    def total(each):
        return first(each).sum()

    table = wb.report(model, inputs[:1], metric=total).frame()
    assert table.loc["relative_error"].tolist() == pytest.approx([0, error(first(model), first(original))], 1e-3)
    assert table.loc["total"].tolist() == pytest.approx([total(each).item() for each in (original, model)], 1e-4)
    assert ("kl" in table.index) == (kind != "encoder")
    assert (table.loc["pass_ms"] > 0).all()


def test_text_serves_an_encoder_and_no_vision_model():
    encoder, vision = (wb.convert(other_model(kind)[0], "int8/row") for kind in ("encoder", "vision"))
    assert 0 < wb.report(encoder, tokenizer=Letters(), windows=2, length=16).frame().after.relative_error < 0.1
    with pytest.raises(ValueError, match="takes no text"):
        wb.report(vision)


@pytest.mark.parametrize(("kind", "rows"), [("speech", 150), ("vision", 17), ("encoder", 12)])
def test_a_plan_times_each_layer_at_its_own_rows(kind, rows):
    model, inputs = other_model(kind)
    plan = wb.plan(model, inputs, formats=["int4/g32"], bits=4, card="H100")
    table = plan.frame()
    assert table.m.iloc[0] == rows
    assert table.m.nunique() > 1
    projection = wb.Problem(rows, 64, 64, device="cuda")
    assert table.time_us.iloc[0] / predicted_us(projection, recorded_card("H100")) in map(pytest.approx, (1, 3))
    assert f" to {rows}, " in repr(plan)
    assert ("squared error" in repr(plan)) == (kind == "encoder")


@pytest.mark.parametrize("kind", ["vision", "encoder", "speech"])
def test_a_mix_s_loss_is_predicted_from_a_small_sample(kind, monkeypatch):
    monkeypatch.setattr(study, "times_us", by_bits)
    model, inputs = other_model(kind)
    if kind == "vision":
        model.classifier.weight.data *= 4  # so that it is sure of its answers
    plan = wb.plan(model, inputs, formats=["int8/row", "int4/g32"], bits=5)
    assert plan.frame().query("chosen").format.nunique() > 1
    assert 0.4 < plan.predicted_kl / plan.measured_kl < 2.5


@pytest.mark.parametrize("are_logits", [False, True])
def test_a_probe_has_the_hessian_of_the_loss_as_its_covariance(are_logits):
    exact = Output(torch.tensor([[4.0, 0, -1]]).expand(20000, 3), are_logits)
    change = torch.tensor([0.02, -0.03, 0.01])
    squares = (exact.probe(torch.Generator().manual_seed(0)) @ change).square()
    assert float(squares.sum()) / 2 == pytest.approx(exact.loss(exact._replace(values=exact.values + change)), 0.05)


def test_a_loss_is_no_output():
    found = output_of({"loss": torch.ones(1), "ids": torch.ones(3).long(), "sample": torch.ones(2, 3)})
    assert (found.values.shape, found.are_logits) == ((2, 3), False)
    with pytest.raises(TypeError, match="floating-point tensor"):
        output_of("words")
