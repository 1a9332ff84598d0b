from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.support.checkpoints import logits, small_model
from tests.support.models import Letters, formats, real_model
from workbench.benchmarks import models
from workbench.models.quality import quality
from workbench.models.texts import tokenizer_of, windows_of

WIKITEXT = Path(__file__).parents[3] / "shared" / "data" / "wikitext-2" / "test.txt"
IDS = torch.randint(3, 64, (3, 24), generator=torch.Generator().manual_seed(0))
BRIEF = {"prompt_tokens": 8, "new_tokens": 4}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_figures_are_those_of_the_two_models(kind, device):
    original, model = (small_model(kind, initializer_range=0.1).to(device) for _ in range(2))
    state, ids = formats(wb.convert(model, "int3/g32")), IDS.to(device)
    right, report = logits(model), wb.report(model, IDS, **BRIEF)
    with torch.no_grad():
        before, after = original(ids, labels=ids), model(ids, labels=ids)
    kl = F.kl_div(after.logits.log_softmax(-1), before.logits.softmax(-1), reduction="sum") / ids.numel()
    agreement = (before.logits.argmax(-1) == after.logits.argmax(-1)).float().mean()
    table = report.frame()
    assert list(table.loc["perplexity"]) == pytest.approx([float(each.loss.exp()) for each in (before, after)], 1e-4)
    assert list(table.loc["kl"]) == pytest.approx([0, float(kl)], 1e-3)
    assert list(table.loc["top_token_agreement"]) == pytest.approx([1, float(agreement)])
    assert (table.loc[["prefill_tokens_s", "decode_tokens_s"]] > 0).all(axis=None)
    decodes = kind == "llama"
    assert ("decoder_tokens_s" in table.index) == ("Where a token" in report._repr_html_()) == decodes
    assert [each.part.tolist().count("attention") for each in report.profiles().values()] == [1, 1] * decodes
    assert sum(each.nbytes for each in original.parameters()) / 1e6 < table.before.peak_memory_mb
    assert table.after.peak_memory_mb < table.before.peak_memory_mb

    kernels = report.kernels().set_index("model").kernel
    assert set(kernels["after"]) - set(kernels["before"])
    assert device == "cuda" or kernels["after"].str.fullmatch(r"workbench::cpu_\w+ int3/g32").any()
    assert "perplexity" in repr(report)
    assert "perplexity" in report._repr_html_()
    assert formats(model) == state
    assert torch.equal(logits(model), right)
    assert model.lm_head.weight.device.type == device


def test_the_usual_text_needs_no_download_and_an_original_may_be_given():
    model = wb.convert(small_model(), "int8/row", keep_originals=False)
    with pytest.raises(ValueError, match="no original"):
        wb.report(model, IDS)
    report = wb.report(model, tokenizer=Letters(), original=small_model(), windows=2, length=16, **BRIEF)
    assert "2 × 16 tokens" in report.heading
    assert 0 < report.frame().after.kl < 1e-4
    assert [len(each) for each in report.samples.values()] == [4, 4]


def test_a_short_text_is_one_window():
    assert windows_of(small_model(), "abc", Letters(), 4, 512).tolist() == [[33, 34, 35]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"text": ""}, "windows of 0 tokens"),
        ({"text": "a"}, "2 or more"),
        ({"text": [3]}, "no inputs in it"),
        ({"metric": "accuracy"}, "it must be a function"),
        ({"metric": lambda model: "good", "windows": 1, "length": 8}, "metric gives a str"),
        ({"tokenizer": None}, "tokenizer is None"),
        ({"new_tokens": 1}, "new_tokens is 1"),
        ({"new_tokens": 2048}, "room for 2047"),
        ({"original": torch.nn.ReLU()}, "original is a ReLU"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        wb.report(wb.convert(small_model(), "int8/row"), **{"tokenizer": Letters()} | options)


def test_an_unconverted_model_has_no_report():
    with pytest.raises(ValueError, match=r"wb\.convert"):
        wb.report(small_model(), IDS)


def test_the_benchmark_notices_wrong_tokens():
    model = small_model()
    with torch.no_grad():
        models.check_tokens(model, IDS[:1], models.generate(model, IDS[:1], 4))
        with pytest.raises(RuntimeError, match="below the likeliest"):
            models.check_tokens(model, IDS[:1], IDS[1:2, :4])


@pytest.mark.skipif(not WIKITEXT.exists(), reason="needs WikiText-2, which is not part of the project")
@pytest.mark.slow
def test_rounding_to_nearest_gives_the_known_loss():
    model = wb.load(real_model(), dtype=torch.float32)
    ids, exact = windows_of(model, WIKITEXT.read_text(), tokenizer_of(model), 4, 512), []
    with torch.no_grad():
        assert quality(model, ids, exact)["perplexity"] == pytest.approx(19.347, abs=0.005)
        assert quality(wb.convert(model, "int4/g64/asym"), ids, exact)["kl"] == pytest.approx(0.221, abs=0.005)
