import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support.checkpoints import REAL, logits, same_bits, small_model
from tests.support.models import by_bits, error, formats, other_model
from workbench.cli import main, quantize
from workbench.cli.model_card import recipe_sheet
from workbench.models import reports, study
from workbench.models.methods import Gptq

transformers = pytest.importorskip("transformers")
BRIEF = ["--length", "32", "--windows", "4"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working one, with a model and a text in it."""
    from tokenizers import Tokenizer, models

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reports, "CPU_TURNS", 1)
    small_model(dtype=torch.bfloat16, num_hidden_layers=2, initializer_range=0.1).save_pretrained("original")
    letters = Tokenizer(models.BPE({chr(64 + each): each for each in range(64)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("original")
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog " * 12)
    return tmp_path


def run(capsys, *arguments):
    assert main([*arguments, *BRIEF, "--json"]) == 0
    tables = json.loads(capsys.readouterr().out)["tables"]
    return {row["figure"]: row for row in tables[1]["rows"]}


def quantized(capsys, *options, out="out", model="original"):
    return run(capsys, "quantize", model, "--out", out, "--tune", "0", *options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_the_folder_can_be_handed_on_and_is_what_was_measured(capsys, folder, home, device):
    options = "--format", "int4/g32", "--method", "awq,best", "--text", "text.txt", "--device", device
    figures = quantized(capsys, *options, model=str(folder / "original"))
    assert {"README.md", "tokenizer.json", "tuned.json", "model.safetensors"} < set(os.listdir("out"))
    stored = load_file("out/model.safetensors")
    assert {each.dtype for each in stored.values() if each.is_floating_point()} == {torch.bfloat16}
    assert figures["weights_mb"]["quantized"] == pytest.approx(sum(each.nbytes for each in stored.values()) / 1e6, 0.02)
    card = (folder / "out" / "README.md").read_text()
    assert all(
        each in card for each in ("gptq", "`text.txt`", "int4/g32", f"{figures['kl']['quantized']:.5g}", "tokens/s")
    )
    assert str(folder) not in card + (folder / "out" / "config.json").read_text()
    assert not list(home.glob("resume*/*"))

    model = wb.load("out", dtype=torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    assert error(logits(theirs), logits(model)) < 0.01
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    held = torch.tensor(tokenizer((folder / "text.txt").read_text())["input_ids"][128:256]).view(4, 32)
    again = wb.report(model, held, original=wb.load("original", dtype=torch.float32)).frame()
    assert again.after.kl == pytest.approx(figures["kl"]["quantized"], 1e-3 if device == "cpu" else 0.2)
    assert (
        figures["kl"]["quantized"] < quantized(capsys, *options[:2], "--method", "rtn", *options[4:])["kl"]["quantized"]
    )


@pytest.mark.parametrize("budget", [("--bits", "5"), ("--max-kl", "0.01")])
@pytest.mark.one_in(2)
def test_an_interrupted_run_goes_on_to_the_same_checkpoint(budget, capsys, monkeypatch):
    monkeypatch.setattr(study, "times_us", by_bits)
    monkeypatch.setattr(study, "obstacle", lambda model: "not timed here")
    options, rounded, round_all = (*budget, "--text", "text.txt", "--device", "cpu"), [], Gptq.round_all
    quantized(capsys, *options, out="whole")

    def counted(*args):
        if rounded.append(None) or len(rounded) == 6:
            raise KeyboardInterrupt
        return round_all(*args)

    monkeypatch.setattr(Gptq, "round_all", counted)
    assert main(["quantize", "original", "--out", "out", *BRIEF, *options]) == 130
    assert not os.path.exists("out")
    monkeypatch.setattr(quantize, "plan", None)
    quantized(capsys, *options)
    assert len(rounded) == 8 + 1
    whole, resumed = (load_file(f"{each}/model.safetensors") for each in ("whole", "out"))
    assert all(same_bits(whole[name], resumed[name]) for name in whole | resumed)
    assert {"int8/row", "int4/g64/asym"} < {weight for _, weight in formats(wb.load("out")).values()}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--format", "int4/g"], "int4/g"),
        (["--format", "int4/g32,int8/row"], "it takes one"),
        (["--format", "nf4/g32"], "wb.save writes only"),
        (["--format", "int4/g32", "--bits", "5"], "not allowed with"),
        (["--formats", "int8/row"], "goes with --bits"),
        (["--bits", "2"], "4 or more"),
        (["--max-kl", "nan"], "finite"),
        (["--method", "gptq,awq"], "at most one that rounds"),
        (["--method", "qptg"], "must be one of"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--text", os.devnull], "is empty"),
        (["--inputs", "text.txt"], "text.txt"),
        (["--out", "original"], "already has"),
        (["--out", "text.txt/out"], "Not a directory"),
        (["--out", "."], "working folder"),
        (["--device", "tpu"], "one device"),
        (["--tune", "-1"], "0 or more"),
    ],
)
def test_a_bad_option_fails_before_the_long_work(options, words, capsys, monkeypatch):
    for name in ("plan", "apply_recipe"):
        monkeypatch.setattr(quantize, name, None)
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", "original", "--out", "out", *options])
    assert words in capsys.readouterr().err
    assert not os.path.exists("out")


def test_the_card_counts_every_expert_s_weights():
    model = small_model("mixtral", num_local_experts=4)
    whole = sum(each.numel() for name, each in model.named_parameters() if "proj" in name or "lm_head" in name)
    for each in (model, wb.convert(small_model("mixtral", num_local_experts=4), "int8/row")):
        assert sum(row["weights"] for row in recipe_sheet(each, "").rows) == whole


def test_the_user_s_own_card_is_kept(capsys, folder):
    (folder / "out").mkdir()
    (folder / "out" / "README.md").write_text("mine")
    with pytest.warns(UserWarning, match="is kept as"):
        quantized(capsys, "--format", "e4m3/tensor*e4m3/tensor")
    assert (folder / "out" / "README.md.bak").read_text() == "mine"
    assert wb.load("out").model.layers[0].mlp.up_proj.x_scale > 0


def test_a_vision_model_takes_inputs_and_keeps_its_processor(capsys, folder):
    model, inputs = other_model("vision")
    model.save_pretrained("vit")
    (folder / "vit" / "preprocessor_config.json").write_text("{}")
    save_file({"pixel_values": torch.cat([each["pixel_values"] for each in inputs]).double()}, "images.safetensors")
    assert list(quantized(capsys, model="vit")) == ["weights_mb"]
    with pytest.raises(SystemExit):
        quantized(capsys, "--method", "gptq", model="vit")
    assert "pixel_values with --inputs" in capsys.readouterr().err
    figures = quantized(capsys, "--inputs", "images.safetensors", "--format", "int8/row", model="vit")
    assert 0 < figures["relative_error"]["quantized"] < 0.1
    assert (folder / "out" / "preprocessor_config.json").exists()
    assert run(capsys, "report", "out", "--original", "vit", "--inputs", "images.safetensors")["kl"]["quantized"] > 0


def test_a_report_finds_the_original_by_the_card(capsys, folder):
    quantized(capsys, "--format", "int8/row")
    with pytest.raises(SystemExit):
        run(capsys, "report", "out")
    assert "--original" in capsys.readouterr().err
    (folder / "out" / "README.md").write_text("---\nbase_model:\n- original\n---\n")
    figures = run(capsys, "report", "out", "--text", "text.txt")
    assert 0 < figures["kl"]["quantized"] < 1e-3
    assert figures["weights_mb"]["quantized"] < 0.7 * figures["weights_mb"]["original"]


@pytest.mark.skipif(not REAL.exists(), reason="needs other tools' checkpoints, which are not part of the project")
def test_a_report_takes_another_tool_s_folder(capsys, folder):
    (folder / "words.txt").write_text(" ".join(f"t{each}" for each in range(10, 200)))
    command = "report", str(REAL / "awq-4bit"), "--original", str(REAL / "ct-fp8-dynamic")
    assert run(capsys, *command, "--text", "words.txt")["kl"]["quantized"] > 0
    with pytest.warns(UserWarning, match="knows none of this text's words"):
        run(capsys, *command, "--text", "text.txt")


@pytest.mark.slow
def test_the_folder_holds_the_winners_of_its_own_products(capsys):
    run(capsys, "quantize", "original", "--out", "out", "--tune", "15", "--device", "cpu")
    assert "int4/g128" in open("out/tuned.json").read()  # noqa: SIM115
