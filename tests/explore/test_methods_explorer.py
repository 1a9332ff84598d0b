"""The methods explorer, driven from Python."""

import pytest
import torch

import workbench as wb
from tests.support.checkpoints import logits, small_model
from tests.support.models import Letters, other_model

pytest.importorskip("anywidget", reason="needs the lab extra")

from tests.support.explorers import error, figure, press

IDS = torch.randint(12, (10, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_each_method_is_judged_on_what_it_has_not_seen(device):
    model = small_model(initializer_range=0.1).to(device)
    right = logits(model)
    explorer = press(wb.explore.methods(model, IDS, format="int3/g32", methods=["rtn", ["rotate", "gptq"]], windows=8))
    bars = figure(explorer.chart).data[0]
    assert list(bars.y) == ["rtn", "rotate + gptq"]
    assert list(bars.x) == explorer.frame().loss.tolist()
    assert torch.equal(logits(model), right)
    wb.convert(model, "int3/g32", method=["rotate", "gptq"], calibration=IDS[:8])
    assert bars.x[0] > bars.x[1] == pytest.approx(wb.report(model, IDS[8:], new_tokens=2).frame().after.kl, 1e-3)


def test_a_bad_method_is_named_and_a_good_one_follows():
    explorer = wb.explore.methods(other_model("encoder")[0], tokenizer=Letters(), windows=2, length=16)
    explorer.methods.value = "rtn, gptq + awq"
    assert "at most one that rounds" in error(press(explorer))
    explorer.methods.value = "best"
    assert press(explorer).frame().method[0].startswith("best: ")
