"""What wb.save and save_pretrained leave in a folder, and who can load it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.support.checkpoints import DOWN, TOKENS, edit_tensors, logits, small_model, write_gptq_model
from tests.support.models import error

from .test_unusual_layers import SIZES, Adapted

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.* cannot load this folder")


class Tokenizer:
    def __init__(self, **files):
        self.files = files

    def save_pretrained(self, folder):
        for name, text in self.files.items():
            Path(folder, name.replace("_dot_", ".")).write_text(text)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_save_pretrained_writes_what_from_pretrained_loads(tmp_path):
    model = wb.convert(small_model(), "int4/g32")
    model.save_pretrained(tmp_path / "saved")
    assert error(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model)) < 1e-5


def test_save_pretrained_never_writes_over_the_original(tmp_path):
    (model := small_model()).save_pretrained(folder := tmp_path / "original")
    before = contents(folder)
    with pytest.raises(FileExistsError, match="another folder"):
        wb.convert(model, "int4/g32").save_pretrained(folder)
    assert contents(folder) == before
    wb.restore(model).save_pretrained(folder)
    assert contents(folder) == before


def test_a_quantized_head_with_a_tied_bias_loads_back(tmp_path):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, vocab_size=64)).eval()
    model.cls.predictions.bias.data.normal_()
    wb.save(wb.convert(model, {"decoder": "int8/row"}), tmp_path / "saved")
    assert torch.equal(logits(wb.load(tmp_path / "saved")), logits(model))


def test_a_model_that_its_config_does_not_describe_is_refused_before_writing(tmp_path):
    model = small_model()
    model.set_submodule(DOWN, Adapted(model.get_submodule(DOWN)))
    with pytest.raises(ValueError, match="adapter"):
        wb.save(wb.convert(model, "int4/g32"), tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_nothing_that_was_written_for_an_earlier_model_stays(tmp_path):
    folder, model = tmp_path / "saved", wb.convert(small_model(), "int4/g32")
    wb.save(model, folder, Tokenizer(tokenizer_dot_json="first", chat_template_dot_jinja="first"))
    (folder / "notes.txt").write_text("mine")
    wb.save(model, folder, Tokenizer(tokenizer_dot_json="second"))
    found = contents(folder)
    assert (found["tokenizer.json"], found["notes.txt"]) == (b"second", b"mine")
    assert "chat_template.jinja" not in found


def test_a_tokenizer_s_file_that_the_user_has_changed_is_kept_aside(tmp_path):
    folder, model = tmp_path / "saved", wb.convert(small_model(), "int4/g32")
    wb.save(model, folder, Tokenizer(chat_template_dot_jinja="first"))
    (folder / "chat_template.jinja").write_text("mine")
    with pytest.warns(UserWarning, match="kept as chat_template.jinja.bak"):
        wb.save(model, folder, Tokenizer(tokenizer_dot_json="second"))
    assert contents(folder)["chat_template.jinja.bak"] == b"mine"
    assert "chat_template.jinja" not in contents(folder)


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os, pathlib, sys; from workbench.models.checkpoints.staging import staged\n"
        "with staged(pathlib.Path(sys.argv[1]), lambda _: set()) as (stage, _): (stage / 'half').touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "in" / "saved"], check=True)
    assert os.listdir(tmp_path / "in")
    wb.save(wb.convert(small_model(), "int4/g32"), tmp_path / "in" / "saved")
    assert os.listdir(tmp_path / "in") == ["saved"]


@pytest.mark.parametrize(
    ("recipe", "why"),
    [
        ("int4/g32", ""),
        (("e4m3/row", "e4m3/row"), ""),
        ("int3/g32", "2 and 3 bits"),
        ("int4/g48", "groups of 32, 64 or 128"),
        ({"*": "int4/g32", "k_proj": "int8/g32"}, "differ in format"),
        ({"*": "int4/g32", "up_proj": None}, "differ in format"),
    ],
)
def test_it_says_whether_vllm_can_take_the_folder(tmp_path, recwarn, recipe, why):
    saved = wb.save(wb.convert(small_model(), recipe), tmp_path / "saved")
    assert why in saved.loaders["vLLM"]
    assert bool(why) == bool(saved.loaders["vLLM"])
    assert bool(why) == any("vLLM cannot load" in str(each.message) for each in recwarn)
    assert not saved.loaders["transformers"]


def test_a_mix_that_vllm_would_misread_is_refused(tmp_path):
    model = wb.convert(small_model(), {"*": "int4/g32/asym", "v_proj": "int4/g32"})
    with pytest.raises(ValueError, match="vLLM would misread"):
        wb.save(model, tmp_path / "saved")


def test_save_pretrained_refuses_what_transformers_could_not_load(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    model = wb.convert(transformers.T5ForConditionalGeneration(config), "int4/g32")
    assert "initializes layers" in wb.save(model, tmp_path / "ours").loaders["transformers"]
    with pytest.raises(ValueError, match=r"Use wb\.save"):
        model.save_pretrained(tmp_path / "theirs")


def test_an_activation_s_scales_are_applied_and_a_stray_tensor_is_refused(tmp_path):
    model, scales = small_model("bloom"), torch.linspace(0.5, 2, 256)
    folder = write_gptq_model(tmp_path / "scaled", model, lambda name: ".h." in name)
    edit_tensors(folder, {"transformer.h.0.mlp.gelu_impl.scales": scales})
    model.transformer.h[0].mlp.dense_4h_to_h.weight.data /= scales
    with torch.no_grad():
        assert error(wb.load(folder, dtype=torch.float32)(TOKENS).logits, logits(model)) < 1e-5
    edit_tensors(folder, {"transformer.h.0.mlp.dense_4h_to_h.smoothing": scales})
    with pytest.raises(ValueError, match="smoothing has no place"):
        wb.load(folder)
