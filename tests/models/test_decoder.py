"""wb.decoder computes what the model's own code does, on the model's own weights."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

import workbench as wb
from tests.support.decoders import (
    FAMILIES,
    VOCABULARY,
    at_once,
    errors_by_step,
    forced,
    forced_by_transformers,
    language_model,
    some_ids,
)
from workbench.backends.cpp import team
from workbench.models.decoding.program import Recorder
from workbench.models.quantized_linear import QuantizedLinear

PROMPT = 27
W4A8 = {"lm_head": ("int8/g32", "int8/g32"), "*": ("int8/g32", "int4/g32")}


def assert_same_logits(model, decoder, ids, bound=2e-5, truth=at_once):
    assert errors_by_step(forced(decoder, ids, PROMPT), truth(model, ids, PROMPT)).max() < bound


def assert_within_twice_transformers(model, batch=2, steps=100):
    ids, decoder = (
        some_ids(batch, PROMPT + steps, device=model.device),
        wb.decoder(model, batch=batch, length=PROMPT + steps),
    )
    truth = at_once(copy.deepcopy(model).float(), ids, PROMPT)
    ours, theirs = (errors_by_step(each, truth) for each in (forced(decoder, ids, PROMPT), at_once(model, ids, PROMPT)))
    assert (ours <= 2 * theirs).all()
    return decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(device, family):
    model = language_model(family, device)
    assert_same_logits(model, wb.decoder(model, batch=2, length=90), some_ids(2, 90, device=device))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_errs_at_most_twice_as_much_as_transformers(device, family):
    assert_within_twice_transformers(wb.convert(language_model(family, device, torch.bfloat16), "int4/g128"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "batch", "recipe"),
    [
        (torch.bfloat16, 1, {"*": None}),
        (torch.float16, 4, "int8/row"),
        (torch.bfloat16, 16, "int4/g64/asym"),
        (torch.float16, 7, {"*": None}),
        (torch.bfloat16, 8, ("e4m3/g128", "e4m3/128x128")),
        (torch.bfloat16, 8, ("int8/row", "int8/row")),
    ],
)
def test_a_token_on_the_card_is_all_ours(dtype, batch, recipe):
    model = language_model("qwen3", "cuda", dtype)
    decoder = assert_within_twice_transformers(
        model if recipe == {"*": None} else wb.convert(model, recipe), batch, 300
    )
    decoder.prefill(some_ids(batch, 9))
    assert set(decoder.profile().query("kernel == 'pytorch'").part) == {"embedding", "sampling"}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [3.0] * 32, "factor": 2.0}
        | {"original_max_position_embeddings": 32},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_scalings_also_past_the_trained_length(device, scaling):
    model = language_model("llama", device, rope_parameters=scaling | {"rope_theta": 1e4}, max_position_embeddings=32)
    decoder = wb.decoder(model, length=64)
    for length in (50, 40):
        assert_same_logits(model, decoder, some_ids(1, length, device=device), truth=forced_by_transformers)


@pytest.mark.parametrize(
    ("recipe", "bound"),
    [
        ({"*q_proj": "int8/row", "*k_proj": None, "*gate_proj": "int3/g64/asym", "*": "int4/g32"}, 2e-5),
        ({"*up_proj": "mxfp4", "*o_proj": "nvfp4", "*": "e4m3/tensor"}, 2e-5),
        # A last bit can move a code of x.
        (W4A8, 0.03),
        ({"*down_proj": ("int8/tensor", "int8/row"), "*": ("e4m3/row", "e4m3/row")}, 0.12),
    ],
    ids=["integers", "emulated", "w4a8", "w8a8"],
)
@pytest.mark.one_in(2)
def test_any_mix_of_formats(device, recipe, bound):
    model = wb.convert(language_model("llama", device), recipe)
    assert_same_logits(model, wb.decoder(model, batch=2, length=40), some_ids(2, 40, device=device), bound)


def test_act_order_and_static_scales(device):
    model, order = language_model("llama", device), torch.randperm(128, device=device) // 32
    for name, layer in [
        *model.model.layers[0].self_attn.named_children(),
        ("up_proj", model.model.layers[1].mlp.up_proj),
    ]:
        plain = wb.quantize(layer.weight.detach(), "int4/g32")
        if name == "o_proj":
            made = QuantizedLinear(
                wb.quantize(layer.weight.detach(), "int8/row"),
                layer.bias,
                "int8/tensor",
                torch.full((1, 1), 0.02, device=device),
            )
        else:
            made = QuantizedLinear(
                wb.QTensor.from_codes(plain.codes, plain.scales, "int4/g32", group_index=order), layer.bias
            )
        setattr(model.model.layers[1].mlp if name == "up_proj" else model.model.layers[0].self_attn, name, made)
    assert_same_logits(model, wb.decoder(model, length=40), some_ids(1, 40, device=device), 0.01)


def test_an_fp8_cache_is_close_and_really_rounds(device):
    model, ids = language_model("qwen3", device), some_ids(2, 60, device=device)
    errors = errors_by_step(
        forced(wb.decoder(model, batch=2, length=60, cache="e4m3"), ids, PROMPT), at_once(model, ids, PROMPT)
    )
    assert errors[0] < 2e-5
    assert 1e-3 < errors[1:].min() <= errors.max() < 0.1


@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_unequal_prompts_in_a_larger_batch_equal_each_alone(device, family):
    model, ids, then = language_model(family, device), some_ids(4, 30, device=device), some_ids(4, device=device)
    mask = torch.ones_like(ids)
    mask[1, :29] = mask[2, :5] = mask[3, 25:] = 0
    decoder = wb.decoder(model, batch=6, length=31)
    found = torch.stack([decoder.prefill(ids.masked_fill(mask == 0, -100), mask), decoder.step(then)], 1)
    for row in range(4):
        alone = torch.cat([ids[row, mask[row] == 1], then[row, None]])[None]
        assert errors_by_step(found[row, None], at_once(model, alone, alone.shape[1] - 1)).max() < 2e-5


@pytest.mark.parametrize("recipe", [None, "int4/g32/asym"])
def test_it_shares_the_weights_and_leaves_a_model_that_saves(device, recipe, tmp_path):
    model, ids = language_model("llama", device), some_ids(1, 30, device=device)
    model = wb.convert(model, recipe) if recipe else model
    before = copy.deepcopy(model.state_dict())
    decoder = wb.decoder(model, length=30)
    places = [each.data_ptr() for each in (*model.parameters(), *model.buffers())]
    wb.decoder(model, length=30)
    assert places == [each.data_ptr() for each in (*model.parameters(), *model.buffers())]
    save_model(model, tmp_path / "state.safetensors")
    model.save_pretrained(tmp_path / "saved")
    for state in (load_file(tmp_path / "state.safetensors"), wb.load(tmp_path / "saved").state_dict()):
        assert all(torch.equal(state[name].cpu(), each.cpu()) for name, each in before.items())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.mul_(0.75 if "k_proj" in name else 1.1)
    assert_same_logits(model, decoder, ids)


def test_it_follows_a_model_that_is_converted_later_and_leaks_nothing(device):
    with torch.inference_mode():
        model, ids = language_model("qwen2", device), some_ids(1, 30, device=device)
        decoder = wb.decoder(model, length=30)
    assert_same_logits(model, decoder, ids)
    merged = weakref.ref(model.model.layers[0].self_attn.q_proj.weight.untyped_storage())
    assert_same_logits(wb.convert(model, "int4/g32", keep_originals=False), decoder, ids)
    gc.collect()
    assert merged() is None


def tie_keys(model):
    first, second = (layer.self_attn for layer in model.model.layers)
    second.k_proj.weight = first.k_proj.weight


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.config, "sliding_window", 3),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.3),
        tie_keys,
    ],
)
def test_it_follows_settings_and_ties(device, change):
    model, ids = language_model("mistral", device), some_ids(1, 30, device=device)
    decoder = wb.decoder(model, length=30)
    change(model)
    assert_same_logits(model, decoder, ids)
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(-2)
    assert_same_logits(model, decoder, ids)


def test_shared_memory_stays_shared_and_a_decoder_can_be_copied():
    model, ids = language_model(), some_ids(1, 30)
    decoder = wb.decoder(model, length=30)
    assert_same_logits(model.share_memory(), decoder, ids)
    assert all(each.is_shared() for each in model.parameters())
    assert_same_logits(model, copy.deepcopy(decoder), ids)


def test_on_the_cpu_all_layers_are_one_native_call(monkeypatch):
    decoder = wb.decoder(wb.convert(language_model(), W4A8), length=8)
    decoder.prefill(some_ids(1, 5))
    calls, plain = [], team.Series.__call__
    monkeypatch.setattr(team.Series, "__call__", lambda series: calls.append(plain(series)))
    decoder.step(some_ids(1))
    assert len(calls) == 1
    assert set(decoder.profile().query("kernel == 'pytorch'").part) == {"embedding", "sampling"}


def test_a_profile_has_every_part_and_leaves_the_text_as_it_was(device):
    model, ids = language_model(device=device), some_ids(1, 30, device=device)
    decoder = wb.decoder(model, length=30)
    decoder.prefill(ids[:, :29])
    model.train()
    table = decoder.profile().groupby("part").sum(numeric_only=True)
    assert table.calls[["qkv", "attention", "out", "gate_up", "down", "head"]].tolist() == [2, 2, 2, 2, 2, 1]
    assert table.share.sum() == pytest.approx(1)
    assert table.floor_us.gate_up > table.floor_us.down > 0
    assert errors_by_step(decoder.step(ids[:, 29])[:, None], at_once(model, ids, 30)) < 2e-5
    assert decoder.profile().calls.sum() == table.calls.sum()


def hooked(model):
    model.model.layers[1].register_forward_hook(lambda *_: None)


def wrapped(model):
    model.model.layers[0].mlp.up_proj = nn.Sequential(model.model.layers[0].mlp.up_proj)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (hooked, "model.layers.1 has a hook"),
        (wrapped, "mlp.up_proj is a Sequential"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()), "act_fn is a Tanh"),
        (lambda model: model.lm_head.half(), "lm_head is in torch.float16"),
        (lambda model: setattr(model.model.embed_tokens, "max_norm", 0.1), "embed_tokens has a max_norm"),
        (lambda model: model.double(), "it is in torch.float64"),
        (lambda model: model.lm_head.to("meta"), "lies on cpu and meta"),
        (lambda model: setattr(model.train().model.layers[0].self_attn, "attention_dropout", 0.1), "attention_dropout"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused_by_name(change, words):
    change(model := language_model("llama"))
    with pytest.raises(ValueError, match=words):
        wb.decoder(model)


def test_a_hook_on_all_modules_is_refused():
    with nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.raises(ValueError, match="has a hook"):
        wb.decoder(language_model())


def test_another_family_is_refused_by_name():
    with pytest.raises(ValueError, match=r"it is a LlamaModel, and not one of .*Qwen3ForCausalLM"):
        wb.decoder(language_model().model)


def test_bad_calls_get_a_clear_error_and_lose_nothing(device):
    model, ids = language_model(device=device), some_ids(1, 9, device=device)
    decoder = wb.decoder(model, length=8)
    with pytest.raises(ValueError, match="call prefill first"):
        decoder.step(ids[:, 0])
    decoder.prefill(ids[:, :7])
    for call, words in [
        (lambda: decoder.prefill(ids), "a cache of 9 tokens, and the decoder's length is 8"),
        (lambda: decoder.generate(ids[:, :4], 6), "a cache of 9 tokens"),
        (lambda: decoder.prefill(ids[0]), r"ids has shape \(9,\)"),
        (lambda: decoder.prefill(ids.float()), "ids has dtype torch.float32"),
        (lambda: decoder.prefill(ids.view(3, 3)), "3 sequences, and the decoder's batch is 1"),
        (lambda: decoder.prefill(ids, 0 * ids), "keeps no token of sequence 0"),
        (lambda: decoder.prefill(ids, ids), "attention_mask must be a tensor of 0 and 1"),
        (lambda: decoder.step(ids[:, 0] + VOCABULARY), f"the model has 0 to {VOCABULARY - 1}"),
        (lambda: decoder.step(ids[0, :2]), r"must have shape \(1,\)"),
        (lambda: decoder.generate(ids[:, :2], 0), "max_new_tokens is 0"),
        (lambda: decoder.generate(ids[:, :2], 1, temperature=-1), "temperature is -1"),
        (lambda: decoder.generate(ids[:, :2], 1, top_p=1.5), "top_p is 1.5"),
        (lambda: decoder.generate(ids[:, :2], 1, top_k=0.5), "top_k is 0.5"),
        (lambda: decoder.generate(ids[:, :2], 1, seed="1"), "seed is '1'"),
        (lambda: decoder.generate(ids[:, :2], 1, eos_token_id="</s>"), "eos_token_id is '</s>'"),
        (lambda: decoder.generate(ids[:, :2], 1, streamer=print), "must have put and end"),
        (lambda: wb.decoder(model, cache="int8"), "cache is 'int8'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()
    assert errors_by_step(decoder.step(ids[:, 7])[:, None], at_once(model, ids[:, :8], 8)) < 2e-5
    with pytest.raises(ValueError, match="a cache of 9 tokens"):
        decoder.step(ids[:, 8])


@pytest.mark.slow
def test_a_tokens_problems_can_be_tuned_and_the_next_prompt_takes_the_winners(device, monkeypatch):
    model = language_model(device=device, dtype=torch.bfloat16)
    decoder = wb.decoder(model, length=40)
    problems = [each for each in decoder.problems() if each.op in ("gated_linear", "decode_attention", "sample")]
    assert len(wb.tune(problems).winners) == 3
    ran, plain = {}, Recorder.__call__

    def noted(recorder, part, *args, **options):
        result = plain(recorder, part, *args, **options)
        ran[part.name] = wb.last_choice()
        return result

    monkeypatch.setattr(Recorder, "__call__", noted)
    decoder.prefill(some_ids(1, 3))
    assert {ran[part].source for part in ("gate_up", "attention", "sampling")} == {"tuned here"}
