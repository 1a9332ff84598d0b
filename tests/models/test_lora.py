import subprocess
import sys

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.checkpoints import TOKENS, logits, small_model
from tests.support.models import error, formats

peft = pytest.importorskip("peft")


def trained(model, targets):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM"))
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3), []
    for _ in range(8):
        losses.append(model(ids := TOKENS.to(model.device), labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]
    return model


@pytest.mark.parametrize(
    ("kind", "recipe", "targets"),
    [
        ("llama", "int4/g32", "all-linear"),
        ("llama", ("int8/row", "int8/row"), ["q_proj", "k_proj", "v_proj", "down_proj"]),
        ("llama", "int4/g32/asym", ["o_proj", "gate_proj", "up_proj"]),
        ("gpt2", "int4/g32", ["c_fc"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Conv1D")
def test_an_adapter_attaches_trains_merges_and_saves(kind, recipe, targets, tmp_path, device):
    def base():
        return wb.convert(small_model(kind).to(device), recipe)

    model, tolerance = trained(base(), targets), 1e-4 if isinstance(recipe, str) else 0.05  # x is exact once merged
    tuned = logits(model)
    assert error(logits(base()), tuned) > 4 * tolerance
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), tuned)
    model.merge_adapter()
    assert error(logits(model), tuned) < tolerance
    model.unmerge_adapter()
    assert torch.equal(logits(model), tuned)
    wb.save(merged := model.merge_and_unload(safe_merge=True), tmp_path / "merged")
    assert error(logits(wb.load(tmp_path / "merged", device=device)), tuned) < tolerance
    plain = [name for name, (_, weight) in formats(merged).items() if weight == "float32" and name != "lm_head"]
    assert 0 < error(logits(wb.convert(merged, dict.fromkeys(plain, "int8/row"))), tuned) < 0.05


def test_gradients_pass_straight_through_a_quantized_input():
    def gradients(recipe):
        model = wb.convert(small_model(mlp_bias=True), recipe)
        model(TOKENS, labels=TOKENS).loss.backward()
        return [each.grad for each in model.parameters()]

    pairs = zip(gradients(("int8/row", "int8/row")), gradients("int8/row"), strict=True)
    assert all(0 < error(*each) < 0.05 for each in pairs)


def test_our_layers_pass_for_torchs_only_while_it_attaches():
    model = wb.convert(small_model(), "int4/g32")
    with pytest.raises(ValueError, match="absent"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["absent"]))
    assert not isinstance(model.model.layers[0].mlp.up_proj, nn.Linear)
    assert torch.equal(logits(wb.restore(model)), logits(small_model()))


def test_folds_are_not_undone_beneath_an_adapter_that_was_fitted_to_them():
    merged = trained(wb.convert(small_model(), "int4/g32", method="rotate"), "all-linear").merge_and_unload()
    with pytest.raises(ValueError, match="fitted to its folded weights"):
        wb.restore(merged)


@pytest.mark.slow
def test_peft_may_be_imported_after_the_conversion():
    code = """
import sys, torch, workbench as wb
model = wb.convert(torch.nn.Sequential(torch.nn.Linear(32, 8)), "int4/g32")
assert "peft" not in sys.modules
import peft
assert peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))(torch.ones(1, 32)).requires_grad
"""
    subprocess.run([sys.executable, "-c", code], check=True)
