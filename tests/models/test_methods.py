import copy
import gc

import pytest
import torch

import workbench as wb
from tests.support.checkpoints import logits, same_bits, small_model
from tests.support.models import Letters, error, stack
from workbench.models.calibration import batches_of
from workbench.models.conversion import apply_recipe
from workbench.models.methods.aims import Aim
from workbench.models.methods.blockwise import Fitting
from workbench.models.methods.composition import methods_of
from workbench.models.methods.folds import is_norm
from workbench.models.methods.journal import Journal, JournalOnDisk
from workbench.models.methods.moments import Moments
from workbench.models.recipes import sites_of

IDS = torch.randint(64, (4, 48), generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "llama": {"num_attention_heads": 4, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 32},
    "phi3": {"pad_token_id": 0},
    "gpt2": {},
    "bloom": {},
}


def uneven(kind="llama", dtype=torch.float32):
    """A few channels of each norm stand out, as in a trained model."""
    model = small_model(kind, dtype, num_hidden_layers=2, initializer_range=0.05, **FAMILIES[kind])
    for norm in filter(is_norm, model.modules()):
        norm.weight.data[::16] += 12
    return model


def only_folded(model, method):
    """No layer is replaced."""
    aims = {name: Aim("int4/g32", "int8/row") for name in sites_of(model) if name != "lm_head"}
    methods = methods_of([method, "clip"], aims.values())
    assert dict(Fitting(model, aims, methods, batches_of(model, IDS), None, Journal()).run()).keys() == aims.keys()


@pytest.mark.parametrize(
    ("kind", "method"),
    [(kind, "smooth" if place % 2 else "awq") for place, kind in enumerate(FAMILIES)]
    + [(kind, "rotate") for kind in ("llama", "qwen3", "gemma", "phi3")],
)
def test_what_is_folded_leaves_the_output_as_it_was(kind, method):
    model = uneven(kind)
    right, before = logits(model), copy.deepcopy(model.state_dict())
    only_folded(model, method)
    assert error(logits(model), right) < 2e-5
    assert any(each.dim() == 1 and not torch.equal(each, before[name]) for name, each in model.state_dict().items())


@pytest.mark.parametrize("method", ["awq", "smooth", "best", ["rotate", "smooth", "awq", "gptq"]])
def test_restore_undoes_every_fold_bit_for_bit(method, device):
    model = uneven(dtype=torch.bfloat16).to(device)
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    wb.restore(wb.convert(model, {"*": "int4/g32", "embed_tokens": "int8/row"}, method=method, calibration=IDS))
    assert model.state_dict().keys() == before.keys()
    assert all(
        same_bits(each, before[name]) and each.device.type == device for name, each in model.state_dict().items()
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.to_dict() == config


@pytest.mark.parametrize(
    ("method", "recipe"),
    [("awq", "int3/g64/asym"), ("smooth", ("int4/row", "int8/row")), ("rotate", ("int4/row", "int8/row"))],
)
def test_each_pays_where_channels_stand_out(method, recipe, device):
    model = uneven().to(device)
    right, nearest = logits(model), logits(wb.convert(copy.deepcopy(model), recipe))
    wb.convert(model, recipe, method=[method, "rtn"], calibration=None if method == "rotate" else IDS)
    assert error(logits(model), right) < 0.8 * error(nearest, right)


def test_a_folded_model_saves_for_transformers_and_reports_against_its_original(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, original = uneven(), uneven()
    wb.convert(model, "int8/row", method=["rotate", "awq"], calibration=IDS)
    converted, sizes = logits(model), {"prompt_tokens": 4, "new_tokens": 2}
    own, given = (wb.report(model, IDS[:1], original=each, **sizes).frame() for each in (None, original))
    assert own.loc["perplexity"].tolist() == pytest.approx(given.loc["perplexity"].tolist())
    assert torch.equal(logits(model), converted)
    wb.save(model, tmp_path)
    assert torch.equal(logits(wb.load(tmp_path)), converted)
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), converted) < 1e-4


def test_a_rotation_that_cannot_be_folded_is_refused_and_changes_nothing():
    model = uneven("gpt2")
    right = logits(model)
    with pytest.raises(ValueError, match="'rotate' cannot be folded"):
        wb.convert(model, "int4/g32", method="rotate")
    assert torch.equal(logits(model), right)


def test_a_function_gets_the_weight_its_format_and_its_inputs_statistics():
    model, x, calls = stack(32, 8), torch.randn(50, 32), []
    weight = model[0].weight.detach().clone()

    def halved(weight, format, statistics):
        calls.append(statistics)
        return wb.quantize(weight.mul_(0.5), format)

    wb.convert(model, "int4/g16", method=halved, calibration=[x[:20], x[20:]])
    assert torch.equal(model[0].weight.dequantize(), wb.quantize(weight / 2, "int4/g16").dequantize())
    torch.testing.assert_close(tuple(calls[0]), (50, x.abs().amax(0), x.abs().mean(0), x.T @ x / 50))
    assert torch.equal(wb.restore(model)[0].weight, weight)
    wb.convert(model, "int4/g16", method=halved)
    assert calls[1] is None


def test_a_recipe_takes_ready_weights_and_folds_nothing_into_them():
    model = uneven()
    ready = wb.quantize(model.model.layers[1].mlp.up_proj.weight.detach(), "int8/row")
    wb.convert(model, {"*": "int4/g32", "1.mlp.up_proj": ready}, method=["awq", "gptq"], calibration=IDS)
    block = model.model.layers[1]
    assert torch.equal(block.mlp.up_proj.weight.dequantize(), ready.dequantize())
    assert torch.equal(block.post_attention_layernorm.weight, uneven().model.layers[1].post_attention_layernorm.weight)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"method": "best"}, "calibration is None"),
        ({"method": "gtpq"}, "it must be one of 'rtn'"),
        ({"method": ["gptq", "awq"], "calibration": IDS}, "then at most one that rounds"),
        ({"method": []}, "then at most one that rounds"),
        ({"method": lambda weight, format, statistics: weight}, "it must give a wb.QTensor"),
        ({"method": lambda weight, format, statistics: wb.quantize(weight, "int8/row")}, "it must give int4/g32"),
        ({"recipe": {"q_proj": wb.quantize(torch.ones(64, 64), "int8/row")}}, "must match one linear layer"),
        ({"recipe": {"lm_head": wb.quantize(torch.ones(8, 64), "int8/row")}}, r"of shape \(64, 64\)"),
        ({"device": "gpu"}, "it must be one device"),
        ({"calibration": "absent.txt"}, "absent.txt"),
    ],
)
def test_a_bad_argument_says_so_and_changes_nothing(arguments, words):
    model = uneven()
    right = logits(model)
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=words):
        wb.convert(model, **{"recipe": "int4/g32"} | arguments)
    assert torch.equal(logits(model), right)


def test_a_calibration_may_be_text_or_a_file_as_it_is_saved(tmp_path):
    text = "A naïve café’s menu,\nline after line. " * 12
    (path := tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    given = Letters()(text, "pt")["input_ids"], text, path, str(path)
    found = [logits(wb.convert(uneven(), "int4/g32", calibration=each, tokenizer=Letters())) for each in given]
    assert all(torch.equal(each, found[0]) for each in found)


@pytest.mark.parametrize(("x_format", "largest"), [("e4m3/tensor", 448), ("int8/tensor", 127), ("nvfp4", 6 * 448)])
def test_a_calibration_fixes_the_scale_of_a_whole_input(x_format, largest):
    model, x = stack(64, 32), torch.randn(40, 64)
    wb.convert(model, (x_format, x_format), method="rtn", calibration=[x[:10], x[10:]])
    assert float(model[0].x_scale) == pytest.approx(float(x.abs().max()) / largest)
    with torch.no_grad():
        torch.testing.assert_close(model(x)[:1], model(x[:1]))


@pytest.mark.gpu
def test_blocks_visit_the_card_one_at_a_time():
    model, right = uneven(), logits(uneven())
    places = []
    for block in model.model.layers:
        block.register_forward_pre_hook(
            lambda *_: places.append([each.input_layernorm.weight.is_cuda for each in model.model.layers])
        )
    here = wb.convert(uneven(), "int4/g32", method=["awq", "gptq"], calibration=IDS)
    wb.convert(model, "int4/g32", method=["awq", "gptq"], calibration=IDS, device="cuda")
    assert {tuple(each) for each in places} == {(False, False), (True, False), (False, True)}
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {"cpu"}
    assert error(logits(model), right) < 1.3 * error(logits(here), right)
    assert torch.equal(logits(wb.restore(model)), right)


def test_a_layers_hessian_is_freed_without_waiting_for_the_collector():
    model = uneven()
    gc.collect()
    gc.disable()
    try:
        wb.convert(model, "int4/g32", method="gptq", calibration=IDS)
        assert not any(type(each) is Moments for each in gc.get_objects())
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_are_summed_in_fp32(device, dtype):
    x = torch.randn(3, 100, 72, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    moments, rows = Moments(x[0]), x.flatten(0, 1).double()
    for each in x:
        moments.add(each)
    torch.testing.assert_close(moments.statistics().hessian.double(), rows.T @ rows / 300, rtol=1e-5, atol=1e-6)


def test_an_interrupted_run_changes_nothing_and_goes_on_from_its_journal():
    def run(model, limit):
        done = []

        class Counting(wb.methods.Gptq):
            def round_all(self, weights, *rest):
                if len(done) >= limit:
                    raise KeyboardInterrupt
                done.extend(weights)
                return super().round_all(weights, *rest)

        journal = JournalOnDisk(model.parameters(), "settings")
        apply_recipe(model, "int4/g32", ["awq", Counting()], batches_of(model, IDS), None, journal)
        return len(done)

    model, whole = uneven(), wb.convert(uneven(), "int4/g32", method=["awq", "gptq"], calibration=IDS)
    with pytest.raises(KeyboardInterrupt):
        run(model, 10)
    assert torch.equal(logits(model), logits(uneven()))
    assert run(model, 99) == 4
    assert torch.equal(logits(model), logits(whole))
    assert run(uneven(dtype=torch.bfloat16), 99) == 14
