"""Models whose layers are more than a row of nn.Linear, and code that reaches into a converted one."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.checkpoints import DOWN, TOKENS, logits, small_model
from tests.support.models import dequantized, error, formats, stack

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def left_alone(model):
    return set(wb.layers(model).query("skipped != ''").layer)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("ViTForImageClassification", "classifier"),
        ("BertForQuestionAnswering", "qa_outputs"),
        ("RobertaForSequenceClassification", "classifier.out_proj"),
        ("LlamaForSequenceClassification", "score"),
    ],
)
def test_an_output_layer_is_converted_only_by_name(name, head):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES, vocab_size=64))
    assert left_alone(wb.convert(copy.deepcopy(model), "int8/row")) == {head}
    assert not left_alone(wb.convert(model, {"*": "int8/row", head: "int8/row"}))


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.low, self.high = nn.Linear(layer.in_features, 2), nn.Linear(2, layer.out_features)

    def forward(self, x):
        return self.base_layer(x) + self.high(self.low(x))


def test_an_adapter_stays_trainable_beside_a_converted_layer():
    model = wb.convert(nn.Sequential(Adapted(nn.Linear(32, 16))), "int4/g32")
    model(torch.randn(3, 32)).sum().backward()
    assert left_alone(model) == {"0.low", "0.high"}
    assert model[0].low.weight.grad.any()


def test_a_subclass_is_converted_only_if_it_just_multiplies():
    class Spelled(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert left_alone(wb.convert(nn.Sequential(Spelled(32, 32), Doubled(32, 32)), "int8/row")) == {"1"}


def test_a_layer_kept_in_fp32_widens_its_input():
    model = stack(32, 8)
    model[0].weight.data *= 1e6
    x = torch.ones(2, 32, dtype=torch.float16)
    assert error(wb.convert(copy.deepcopy(model), "int8/row")(x), model(x.float())) < 0.02


def test_torch_s_encoder_takes_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        right = model(x, src_key_padding_mask=padding)
        found = wb.convert(model, "int8/row")(x, src_key_padding_mask=padding)
    assert error(found[~padding], right[~padding]) < 0.02


def test_tying_again_keeps_a_converted_head():
    model = wb.convert(small_model(tie_word_embeddings=True), {"lm_head": "int8/row"})
    before = logits(model)
    model.tie_weights()
    assert formats(model)["lm_head"] == ("", "int8/row")
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: layer.weight[:2].zero_(),
        lambda layer: layer.weight.detach().mul_(2),
        lambda layer: setattr(layer.weight, "data", torch.zeros(8, 32)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(8, 32))),
    ],
)
def test_an_edit_that_would_be_lost_raises(edit):
    with pytest.raises((TypeError, AttributeError), match=r"wb\.restore"):
        edit(wb.convert(stack(32, 8), "int4/g32")[0])


def test_a_state_dict_loads_whole_or_not_at_all():
    model, other = stack(32, 8), stack(32, 8)
    other[0].weight.data *= 3
    x, right = torch.randn(2, 32), dequantized(other, "int4/g32")
    before, state = wb.convert(model, "int4/g32")(x), wb.convert(other, "int4/g32").state_dict()
    with pytest.raises(RuntimeError, match="codes"):
        model.load_state_dict(state | {"0.codes": state["0.codes"][:1]})
    assert torch.equal(model(x), before)
    model.load_state_dict(state)
    assert error(model(x), right(x)) < 1e-5
    with pytest.raises(ValueError, match="load_state_dict"):
        wb.restore(model)


def test_a_calibration_is_used_or_refused():
    def codes(**options):
        return wb.convert(small_model(), "int3/g32", **options).get_submodule(DOWN).weight.codes

    assert torch.equal(codes(calibration=TOKENS), codes(calibration=TOKENS, method="gptq"))
    assert not torch.equal(codes(calibration=TOKENS), codes())
    with pytest.raises(ValueError, match="no use for it"):
        codes(calibration=TOKENS, method="rtn")


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_neither_gptq_nor_a_plan(side):
    def padded(tensor, value):
        return nn.functional.pad(tensor, (9, 0) if side == "left" else (0, 9), value=value)

    def outcome(ids, mask):
        batch = [{"input_ids": ids, "attention_mask": mask}]
        losses = wb.plan(small_model(), batch, formats=["int4/g32"], max_kl=0, card="H100").frame().kl.tolist()
        return losses, logits(wb.convert(small_model(), "int3/g32", calibration=batch)).tolist()

    mask = torch.ones_like(TOKENS)
    assert outcome(padded(TOKENS, 7), padded(mask, 0)) == outcome(TOKENS, mask)


def test_a_bias_that_is_replaced_at_the_same_address_is_read_anew(device):
    layer = wb.convert(nn.Sequential(nn.Linear(128, 256, device=device)), "int4/g32")[0]
    x, values = torch.randn(1, 128, device=device), torch.randn(512, device=device)
    for bias in (values[:256], values[::2]):
        layer.bias = nn.Parameter(bias)
        with torch.no_grad():
            torch.testing.assert_close(layer(x), x @ layer.weight.dequantize().T + bias, rtol=1e-4, atol=1e-4)
