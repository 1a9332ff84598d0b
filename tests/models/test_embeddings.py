import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.checkpoints import TOKENS, logits, small_model
from tests.support.models import error


@pytest.mark.parametrize("format", ["int4/g32/asym", "int3/g32", "int8/row", "e4m3/tensor", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_it_gives_the_dequantized_rows(kind, format, device):
    model = small_model(kind, head_dim=32).to(device)
    twin, ids = copy.deepcopy(model.model.embed_tokens), TOKENS.view(2, 3).to(device)
    twin.weight.data = wb.quantize(twin.weight.detach(), format).dequantize()
    table = wb.convert(model, {"embed_tokens": format}).model.embed_tokens
    assert torch.equal(table(ids), twin(ids))
    assert table(ids[:0]).shape == (0, 3, 64)


def test_only_a_pattern_that_names_it_takes_it_and_a_tied_head_stays_exact():
    model = small_model(tie_word_embeddings=True)
    right, weight = logits(model), model.lm_head.weight.detach().clone()
    assert type(wb.convert(model, {"model": "int8/row"}).model.embed_tokens) is nn.Embedding
    row = wb.layers(wb.convert(model, {"embed_tokens": "int8/row"})).set_index("layer").loc["model.embed_tokens"]
    assert (row.weight, row.bytes) == ("int8/row", 64 * 64 + 64 * 4)
    assert torch.equal(model.lm_head.weight, weight)
    assert torch.equal(logits(wb.restore(model)), right)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(("spec", "words"), [("int4/8x32", "within rows"), (("int8/row", "int8/row"), "token ids")])
def test_a_format_that_it_cannot_take_is_an_error(spec, words):
    with pytest.raises(ValueError, match=words):
        wb.convert(small_model(), {"embed_tokens": spec})


@pytest.mark.parametrize(("tied", "format"), [(False, "int4/g32"), (True, "e4m3/row")])
def test_it_is_saved_loaded_and_decoded(tied, format, tmp_path, device):
    transformers = pytest.importorskip("transformers")
    recipe = {"*": "int8/row", "embed_tokens": format}
    model = wb.convert(small_model(tie_word_embeddings=tied, initializer_range=0.2).to(device), recipe)
    with pytest.warns(UserWarning, match="cannot load"):
        saved = wb.save(model, tmp_path)
    assert torch.equal(logits(wb.load(tmp_path, device=device)), logits(model))
    with pytest.raises(AttributeError, match="weight") if saved.loaders["transformers"] else nullcontext():
        assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model).cpu()) < 1e-4
    (other := wb.convert(small_model(), recipe).to(device)).load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))
    prompt = TOKENS.to(device)
    wanted = model.generate(prompt, max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert torch.equal(wb.decoder(model).generate(prompt, 5, eos_token_id=None), wanted)
