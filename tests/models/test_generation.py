"""Decoder.generate and wb.generate give what transformers' own loop does."""

import pytest
import torch
from scipy.stats import chisquare

import workbench as wb
from tests.support.decoders import at_once, errors_by_step, language_model, some_ids
from tests.support.models import real_model
from workbench.models.decoding import hook

transformers = pytest.importorskip("transformers")


class Streamer:
    def __init__(self, interrupt_at=None):
        self.got, self.interrupt_at = [], interrupt_at

    def put(self, ids):
        if len(self.got) == self.interrupt_at:
            raise KeyboardInterrupt
        self.got.append(ids.tolist())

    def end(self):
        self.got.append("end")


@pytest.fixture
def model(device):
    return language_model("llama", device)


def test_greedy_text_from_real_weights_equals_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model(), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model(), padding_side="left")
    inputs = tokenizer(["The fastest way to multiply two matrices is", "Paris is"], padding=True, return_tensors="pt")
    ours = model.generate(**inputs, max_new_tokens=24, custom_generate=wb.generate)
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=24))


def test_a_padded_batch_ends_pads_and_streams_as_in_transformers(model):
    ids = some_ids(3, 12, device=model.device)
    mask = (torch.arange(12) >= torch.tensor([[0], [7], [7]])).to(ids)
    endless = model.generate(ids, attention_mask=mask, max_new_tokens=20)
    ends = endless[[0, 1, 2], [15, 18, 21]].tolist()
    options = {"attention_mask": mask, "max_new_tokens": 20, "eos_token_id": ends, "pad_token_id": 1}
    streamers = Streamer(), Streamer(), Streamer()
    expected = model.generate(ids, streamer=streamers[0], **options)
    assert expected.shape[1] <= 22
    assert torch.equal(model.generate(ids, streamer=streamers[1], custom_generate=wb.generate, **options), expected)
    assert torch.equal(wb.decoder(model, batch=3, length=31).generate(ids, streamer=streamers[2], **options), expected)
    assert streamers[0].got == streamers[1].got == streamers[2].got
    assert torch.equal(wb.generate(model, ids, attention_mask=mask, max_new_tokens=20), endless)


def test_the_models_own_end_token_counts_and_a_step_goes_on_from_it(model):
    ids, decoder = some_ids(1, 5, device=model.device), wb.decoder(model, length=20)
    endless = decoder.generate(ids, 9)
    model.generation_config.eos_token_id = int(endless[0, 8])
    assert torch.equal(text := decoder.generate(ids, 9), endless[:, :9])
    assert errors_by_step(decoder.step(text[:, -1])[:, None], at_once(model, text, 9)) < 2e-5
    assert torch.equal(decoder.generate(ids, 9, eos_token_id=None), endless)


def test_an_interrupt_ends_the_stream_and_leaves_the_decoder_usable(model):
    ids, decoder, streamer = some_ids(1, 5, device=model.device), wb.decoder(model, length=20), Streamer(4)
    with pytest.raises(KeyboardInterrupt):
        decoder.generate(ids, 9, streamer=streamer)
    assert torch.is_grad_enabled()
    text = decoder.generate(ids, 9)
    assert streamer.got == [ids.tolist(), *text[:, 5:8].T.tolist(), "end"]


def test_a_bad_request_ends_the_stream(model):
    ids, streamers = some_ids(1, 5, device=model.device), (Streamer(), Streamer())
    with pytest.raises(ValueError, match="needs a cache"):
        wb.decoder(model, length=8).generate(ids, 20, streamer=streamers[0])
    with pytest.raises(TypeError, match="seed"):
        model.generate(ids, max_new_tokens=3, streamer=streamers[1], custom_generate=wb.generate, seed="x")
    assert [each.got for each in streamers] == [["end"], [ids.tolist(), "end"]]


def test_it_can_be_wrapped_and_takes_options_that_are_off(model):
    def mine(model, input_ids, **options):
        return wb.generate(model, input_ids, seed=1, **options)

    ids = some_ids(1, 5, device=model.device)
    off = {"max_new_tokens": 4, "min_new_tokens": 0, "eos_token_id": 1, "suppress_tokens": [], "min_p": 0.1}
    assert torch.equal(model.generate(ids, custom_generate=mine, **off), model.generate(ids, **off))


@pytest.mark.parametrize("layer", ["model.layers.0.mlp.down_proj", "lm_head"])
def test_no_token_is_drawn_from_nan(model, layer):
    model.get_submodule(layer).weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        wb.decoder(model, length=9).generate(some_ids(1, 5, device=model.device), 4, temperature=0.8)


def test_the_same_seed_gives_the_same_tokens(model):
    ids, decoder = some_ids(1, 5, device=model.device).expand(2, -1), wb.decoder(model, batch=2, length=40)
    first, other, again = (decoder.generate(ids, 30, temperature=1.0, seed=seed) for seed in (2**63, 8, 2**63))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 30, "custom_generate": wb.generate}
    assert torch.equal(model.generate(ids, seed=8, **options), other)
    drawn = [(torch.manual_seed(seed), model.generate(ids, **options))[1] for seed in (1, 2, 1)]
    assert torch.equal(drawn[0], drawn[2])
    assert not torch.equal(drawn[0], drawn[1])


@pytest.mark.parametrize("settings", [{"temperature": 1.5}, {"temperature": 0.7, "top_k": 12, "top_p": 0.8}])
def test_tokens_follow_transformers_distribution(model, settings):
    ids = some_ids(1, 3, device=model.device)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 1, **settings}
    chances = model.generate(ids, output_scores=True, return_dict_in_generate=True, **settings).scores[0][0]
    chances = chances.double().softmax(0).cpu()
    drawn = [
        model.generate(ids, num_return_sequences=256, seed=seed, custom_generate=wb.generate, **settings)
        for seed in range(16)
    ]
    counts = torch.cat(drawn)[:, -1].cpu().bincount(minlength=len(chances))
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], chances[chances > 0] * counts.sum()).pvalue > 0.001


def test_the_cache_s_format_reaches_the_decoder(monkeypatch):
    model, ids, made = language_model(), some_ids(1, 5), []
    monkeypatch.setattr(hook, "decoder", lambda *args, **named: made.append(wb.decoder(*args, **named)) or made[-1])
    model.generate(ids, max_new_tokens=2, custom_generate=wb.generate, cache_format="e4m3")
    assert [each.cache for each in made] == ["e4m3"]
    with pytest.raises(ValueError, match="cache_format is 'int4'"):
        model.generate(ids, max_new_tokens=2, custom_generate=wb.generate, cache_format="int4")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"num_beams": 2}, "num_beams=2"),
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1"),
        ({"min_new_tokens": 3, "eos_token_id": 5}, "min_new_tokens"),
        ({"do_sample": True, "min_p": 0.1}, "min_p=0.1"),
        ({"return_dict_in_generate": True}, "return_dict_in_generate"),
        ({"renormalize_logits": True}, "renormalize_logits"),
        ({"stopping_criteria": [transformers.MaxTimeCriteria(9)]}, "MaxTimeCriteria"),
        ({"position_ids": torch.arange(2, 7)[None]}, "position_ids"),
        ({"inputs_embeds": torch.zeros(1, 5, 128)}, "inputs_embeds"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
    ],
)
def test_an_option_that_it_lacks_is_refused_by_name(option, words):
    with pytest.raises(ValueError, match=f"wb.generate does not implement .*{words}"):
        language_model().generate(some_ids(1, 5), max_new_tokens=4, custom_generate=wb.generate, **option)
