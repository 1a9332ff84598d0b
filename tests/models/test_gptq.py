import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.checkpoints import small_model
from tests.support.models import error, stack
from workbench.models.methods import gptq
from workbench.models.methods.aims import Aim
from workbench.models.methods.moments import Moments


def correlated(rows, k):
    generator = torch.Generator().manual_seed(0)
    x, mixing = torch.randn(rows, k, generator=generator), torch.randn(k, k, generator=generator)
    return x * 0.97 ** torch.arange(k) @ mixing * torch.rand(k, generator=generator) / 4


def test_it_equals_the_textbook_steps_in_float64(monkeypatch):
    """One column at a time, the largest input first, inverting what remains of the Hessian anew."""
    monkeypatch.setattr(gptq, "COLUMNS_AT_ONCE", 16)
    x, weight = correlated(300, 40), stack(40, 12)[0].weight.detach()
    found = wb.convert(stack(40, 12), "int4/g16/asym", calibration=x)[0].weight
    hessian, left, codes = (x.T @ x).double(), weight.double(), torch.zeros(12, 40)
    order = hessian.diagonal().argsort(descending=True).tolist()
    hessian += (hessian.diagonal() + hessian.diagonal().median()).diag() / 50
    for place, column in enumerate(order):
        scale, zero = found.scales[:, column // 16].double(), found.zeros[:, column // 16]
        codes[:, column] = ((left[:, column] / scale).round() + zero).clamp(0, 15)
        inverse = hessian[order[place:]][:, order[place:]].inverse()[0]
        left[:, order[place:]] -= (left[:, column] - (codes[:, column] - zero) * scale).outer(inverse / inverse[0])
    assert torch.equal(found.codes, codes.byte())


@pytest.mark.parametrize("format", ["int4/g128/asym", "int3/g64", "int2/g32/asym", "int8/row", "int4/8x64", "e4m3/row"])
def test_it_loses_less_than_rounding_to_nearest_on_inputs_that_it_has_not_seen(format, device):
    model, (seen, unseen) = stack(576, 24).to(device), correlated(1200, 576).to(device).split(1000)
    nearest = wb.convert(copy.deepcopy(model), format)
    fitted = wb.convert(copy.deepcopy(model), format, method="gptq", calibration=seen)
    with torch.no_grad():
        assert error(fitted(unseen), model(unseen)) < 0.6 * error(nearest(unseen), model(unseen))
    assert (fitted[0].weight.format, fitted[0].weight.nbytes) == (format, nearest[0].weight.nbytes)


@pytest.mark.parametrize("kind", ["llama", "bloom", "gpt2"])
def test_a_language_model_comes_closer_and_can_be_restored(kind, device):
    model = small_model(kind, num_hidden_layers=2, initializer_range=0.1).to(device)
    ids = torch.randint(12, (12, 64))
    with torch.no_grad():
        right = model(ids.to(device)).logits
        nearest = error(wb.convert(model, "int3/g32")(ids.to(device)).logits, right)
        wb.convert(wb.restore(model), "int3/g32", method="gptq", calibration=ids)
        assert error(model(ids.to(device)).logits, right) < 0.6 * nearest
        assert torch.equal(wb.restore(model)(ids.to(device)).logits, right)


def test_later_layers_make_up_for_earlier_ones():
    model, x = stack(64, 64, 8), correlated(2000, 64)
    recipe = {"0": "int2/g32", "2": "int8/row"}
    both = wb.convert(copy.deepcopy(model), recipe, method="gptq", calibration=x)
    first = wb.convert(copy.deepcopy(model), {"0": recipe["0"]}, method="gptq", calibration=x)
    assert error(both(x), model(x)) < 0.9 * error(first(x), model(x))


def test_errors_that_the_inputs_do_not_explain_are_not_fitted():
    x, weight = torch.randn(160, 128), torch.randn(256, 128)
    noisy, skewed = Moments(weight), Moments(weight)
    noisy.add(x, x + 0.3 * torch.randn_like(x))  # least squares would add a quarter of the weight, at random
    skewed.add(x := torch.randn(4000, 128), 1.3 * x)
    found = [gptq.Gptq().round_all([weight], [Aim("int8/row")], each)[0].dequantize() for each in (noisy, skewed)]
    assert error(found[0], weight) < 0.06
    assert error(found[1], 1.3 * weight) < 0.02


def test_a_sequence_s_first_token_counts_for_more_unless_it_is_massive():
    x = torch.eye(3)[2].repeat(64, 1)
    x[0], x[32] = torch.tensor([[1.0, 0, 0], [0, 50, 0]])
    (moments := Moments(x)).add(x, x, 32)
    assert (moments.statistics().hessian.diagonal() * 64).tolist() == pytest.approx([4, 2500, 62])


def test_any_module_with_any_inputs_and_a_layer_that_never_runs():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

        def forward(self, x, gain):
            return self.parts[0](x) + gain * self.parts[1](x)

    model, x = Branching(), correlated(500, 64)
    right, nearest = model(x, 2), wb.convert(copy.deepcopy(model), "int4/g32")
    wb.convert(model, "int4/g32", method="gptq", calibration=[(x[:250], 2), {"x": x[250:], "gain": 2}])
    assert error(model(x, 2), right) < 0.8 * error(nearest(x, 2), right)
    assert error(model.parts[2].weight.dequantize(), wb.restore(nearest).parts[2].weight) < 0.1


@pytest.mark.parametrize(
    ("ids", "words"),
    [([[64]], "the model has 64 tokens"), ([1, 2], r"\[windows, length\]"), ([[1] * 2049], "at most 2048")],
)
def test_token_ids_are_checked_before_the_model_sees_them(ids, words):
    with pytest.raises(ValueError, match=words):
        wb.convert(small_model(), "int4/g32", method="gptq", calibration=torch.tensor(ids))
