import json
import os
import re
import sys
from unittest.mock import ANY

import pytest
import torch
from safetensors import safe_open

import workbench as wb
from tests.support.checkpoints import DOWN, REAL, edit_tensors, logits, same_bits, small_model
from tests.support.trials import made_up
from workbench.models.checkpoints import saver, staging, tensor_files
from workbench.models.fusion import problems
from workbench.models.quantized_linear import QuantizedLinear, weight_of
from workbench.store.trials import user_store

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:compressed-tensors has no Conv1D")

SAVED = ["config.json", "generation_config.json", "model.safetensors", "tuned.json"]
INTEGERS = {
    "*q_proj": "int2/g32",
    "*k_proj": "int3/g32/asym",
    "*v_proj": "int3/row",
    "*o_proj": "int2/g16/asym",
    "*gate_proj": "int4/g128",
    "*up_proj": "int4/g128",
    "*down_proj": "int4/g128/asym",
}
BYTES = {
    "*q_proj": ("e4m3/row", "e4m3/row"),
    "*k_proj": ("int8/row", "int8/row/asym"),
    "*v_proj": ("e4m3/tensor", "e4m3/tensor"),
    "*o_proj": "int8/g32/asym",
    "*gate_proj": "e4m3/g32",
    "*up_proj": ("int8/row", "int4/g32"),
    "*down_proj": ("e4m3/g128", "e4m3/128x128"),
}
ODD_BLOCKS = {
    "*q_proj": "int4/tensor/asym",
    "*k_proj": "int4/column",
    "*v_proj": "int4/24x40/asym",
    "*o_proj": "int8/tensor",
    "*down_proj": "int3/g100/asym",
}
CASES = {
    "llama, one format": ("llama", "int4/g32"),
    "llama, 2 to 4 bits": ("llama", INTEGERS),
    "llama, 8 bits": ("llama", BYTES),
    "llama, odd blocks": ("llama", ODD_BLOCKS),
    "gpt2": ("gpt2", {"*c_attn": "int4/g48/asym", "*c_fc": ("int8/row", "int8/row"), "*mlp.c_proj": "int3/g32"}),
    "bloom": ("bloom", ("int8/row", "int8/row")),
}


def converted(kind="llama", recipe="int4/g32", dtype=torch.float32, **settings):
    wide = {"intermediate_size": 576} if kind == "llama" else {}
    return wb.convert(small_model(kind, dtype, **{"tie_word_embeddings": True} | wide | settings), recipe)


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def assert_same_model(loaded, model):
    found, expected = loaded.state_dict(), model.state_dict()
    assert found.keys() == expected.keys()
    assert not [name for name in expected if not same_bits(found[name], expected[name])]
    assert problems(loaded, 1) == problems(model, 1)


def plainly_loaded(folder, model, dtype=torch.float32):
    """Checks that transformers alone finds every tensor, and arrives at the model's own weights."""
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    logits(plain)  # the first call decompresses
    for name, layer in quantized_layers(model).items():
        assert same_bits(weight_of(plain.get_submodule(name)).data, layer.weight.dequantize(dtype)), name
    for name, parameter in model.named_parameters():
        assert torch.equal(plain.get_parameter(name), parameter.to(dtype).cpu()), name
    return plain


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models" / "saved"


@pytest.mark.parametrize("case", CASES)
def test_load_gives_back_the_saved_model_bit_for_bit(folder, device, case):
    model = converted(*CASES[case], torch.bfloat16).to(device)
    wb.save(model, folder)
    assert_same_model(wb.load(folder, device=device), model)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_a_saved_model_gives_the_same_logits_once_loaded(folder, device, kind):
    model = wb.convert(small_model(kind), "int4/g32/asym").to(device)
    wb.save(model, folder)
    assert same_bits(logits(wb.load(folder, device=device)), logits(model))


@pytest.mark.parametrize("case", CASES)
def test_plain_transformers_gets_the_same_weights(folder, case):
    model = converted(*CASES[case])
    wb.save(model, folder)
    plain = plainly_loaded(folder, model)
    assert plain.lm_head.weight is plain.get_input_embeddings().weight


def test_plain_transformers_gets_narrow_codes_exactly_in_bf16_too(folder):
    model = converted("llama", INTEGERS, torch.bfloat16)
    wb.save(model, folder)
    plainly_loaded(folder, model, torch.bfloat16)


def test_the_config_says_what_each_layer_is(folder):
    wb.save(converted(recipe={"*q_proj": ("e4m3/row", "e4m3/tensor"), "*down_proj": "int4/g128/asym"}), folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (config["format"], len(config["ignore"])) == ("mixed-precision", 6)
    query, down = config["config_groups"].values()
    inputs = query["input_activations"]
    assert (inputs["type"], inputs["strategy"], inputs["dynamic"]) == ("float", "token", True)
    assert (down["targets"], down["input_activations"], down["weights"]["group_size"]) == ([DOWN], None, 64)


def test_a_static_input_scale_and_a_quantized_tied_head_survive(folder):
    model = converted(recipe={"*q_proj": "int4/g32"})
    head = wb.quantize(model.lm_head.weight.data, "int8/row")
    model.lm_head = QuantizedLinear(head, None, "int8/tensor", torch.tensor(0.03))
    wb.save(model, folder)
    assert_same_model(wb.load(folder), model)
    assert plainly_loaded(folder, model).lm_head.input_scale == torch.tensor(0.03)
    assert model.config.tie_word_embeddings


@pytest.mark.skipif(not REAL.is_dir(), reason="needs other projects' checkpoints")
@pytest.mark.parametrize("name", ["awq-4bit", "gptq-3bit-asym", "gptq-4bit-asym-zero0"])
def test_other_tools_checkpoints_can_be_saved_again(folder, name):
    model = wb.load(REAL / name)
    wb.save(model, folder)
    assert_same_model(wb.load(folder), model)
    plainly_loaded(folder, model)


def test_an_unconverted_model_is_saved_plain(folder):
    model = small_model()
    wb.save(model, folder)
    assert same_bits(logits(plainly_loaded(folder, model)), logits(model))


def test_conv1d_layers_warn_and_need_their_codes(folder):
    with pytest.warns(UserWarning, match="other loaders get 4 layers dequantized"):
        wb.save(converted("gpt2"), folder)
    wb.save(converted("gpt2", "int3/g32"), folder.with_name("other"))
    (folder.with_name("other") / "conv1d.codes").replace(folder / "conv1d.codes")
    with pytest.raises(ValueError, match=r"conv1d\.codes comes from another save"):
        wb.load(folder)
    with pytest.raises(ValueError, match=r"conv1d\.codes is missing"):
        wb.load(folder.with_name("other"))


@pytest.mark.parametrize(
    ("format", "x_format", "message"),
    [
        ("e5m2/row", None, "has its weight in e5m2/row"),
        ("nf4/g32", None, "has its weight in nf4/g32"),
        ("int4/g32/scale:e8m0", None, "has its weight in int4/g32/scale:e8m0"),
        ("nvfp4", "nvfp4", "has its input in nvfp4, whose second scale must be static"),
        ("e4m3/row", "e5m2/row", "has its input in e5m2/row"),
        ("e4m3/row", "e4m3/32x32", "has its input in e4m3/32x32"),
        (None, None, "has act-order groups"),
    ],
)
def test_what_cannot_be_expressed_is_refused_before_writing(folder, format, x_format, message):
    model, ones = small_model(), torch.ones(64, 96)
    ordered = wb.QTensor.from_codes(ones.int(), 1.0, "int4/g32", group_index=torch.arange(96) % 3)
    model.set_submodule(DOWN, QuantizedLinear(wb.quantize(ones, format) if format else ordered, None, x_format))
    with pytest.raises(ValueError, match=f"{DOWN} {message}"):
        wb.save(model, folder)
    assert not os.listdir(folder.parent)


def test_bad_arguments_and_a_missing_package_are_named(folder, monkeypatch):
    with pytest.raises(TypeError, match="model is a Linear"):
        wb.save(torch.nn.Linear(2, 2), folder)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is on the meta device"):
        wb.save(small_model().to("meta"), folder)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(ImportError, match="pip install compressed-tensors"):
        wb.save(converted(), folder)
    assert not os.listdir(folder.parent)


def test_the_models_own_tuned_configurations_go_beside_it_and_stay(folder, home):
    model = converted()
    own = [problem for m in (1, 48) for problem in problems(model, m) if problem.gated]
    user_store().add([made_up(problem=each, method="final") for each in (*own, wb.Problem(1, 8, 8))])
    for _ in range(2):
        wb.save(model, folder)
        entries = json.loads((folder / "tuned.json").read_text())["entries"]
        assert [wb.Problem(**entry["problem"]) for entry in entries] == own
        (home / "trials.sqlite").unlink(missing_ok=True)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_again_replaces_the_shards_and_keeps_all_else(folder, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchanged", lambda *folders: False)
    (folder / "notes").mkdir(parents=True, mode=0o700)
    folder.chmod(0o750)
    (folder / "notes" / "a.txt").write_text("mine")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "link").symlink_to("notes")
    kept, model = contents(folder), converted()
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "SHARD_BYTES", 30_000)
        wb.save(model, folder)
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    assert_same_model(wb.load(folder), model)
    plainly_loaded(folder, model)

    wb.save(model := converted(recipe="int8/row"), folder)
    assert_same_model(wb.load(folder), model)
    assert sorted(os.listdir(folder)) == sorted([*SAVED, "link", "notes", "tokenizer.json"])
    assert kept.items() <= contents(folder).items()
    assert (os.listdir(folder.parent), folder.stat().st_mode & 0o777) == (["saved"], 0o750)
    assert len({(folder / name).stat().st_mode for name in SAVED}) == 1


@pytest.mark.parametrize(
    ("module", "step", "is_replaced"),
    [(saver, "write_shards", False), (staging, "_link_kept_files", False), (staging, "_swap", True)],
)
def test_an_interrupted_save_leaves_one_whole_checkpoint(folder, monkeypatch, module, step, is_replaced):
    old, new, original = converted(), converted(recipe="int8/row"), getattr(module, step)
    wb.save(old, folder)
    (folder / "notes").mkdir()
    (folder / "notes" / "a.txt").write_text("mine")

    def then_interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(module, step, then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        wb.save(new, folder)
    assert_same_model(wb.load(folder), new if is_replaced else old)
    assert (os.listdir(folder.parent), (folder / "notes" / "a.txt").read_text()) == (["saved"], "mine")


def test_another_tools_checkpoint_and_the_working_folder_are_not_replaced(folder, monkeypatch):
    small_model().save_pretrained(folder)
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"already has model\.safetensors, and wb\.save did not write it"):
        wb.save(converted(), folder)
    monkeypatch.chdir(folder.parent)
    with pytest.raises(ValueError, match="is the working folder"):
        wb.save(converted(), ".")
    assert (contents(folder), os.listdir(folder.parent)) == (before, ["saved"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "in format 2, and this release reads 1; upgrade"),
        ("int4/g32", "int4/g64", f"{DOWN}.weight: it was saved as int4/g64, but its scales or zero points differ"),
        ("int4/g32", "int3/g32", f"{DOWN}.weight: config.json makes it int4/g32, but it was saved as int3/g32"),
    ],
)
def test_a_record_that_is_newer_or_disagrees_is_refused(folder, old, new, message):
    wb.save(converted(recipe={"*down_proj": "int4/g32"}), folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        record = file.metadata()["gemm_workbench"]
    layers = {DOWN: {"weight": "int4/g32", "x": None}}
    assert json.loads(record) == {"format_version": 1, "layers": layers, "conv1d_config": None, "files": ANY}
    edit_tensors(folder, {}, {"gemm_workbench": record.replace(old, new)})
    with pytest.raises(ValueError, match=re.escape(message)):
        wb.load(folder)
