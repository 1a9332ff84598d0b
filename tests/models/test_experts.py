"""Models whose experts transformers holds as stacks."""

import copy
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.support.checkpoints import gptq_tensors, integer_parts, small_model, streamed, values, write
from tests.support.decoders import ROUTED as ROUTED_FAMILIES
from tests.support.decoders import at_once, errors_by_step, forced, language_model, some_ids
from tests.support.models import error
from workbench.models import clock, expert_conversion
from workbench.models.methods.experts import fitted_experts, uncalibrated_experts
from workbench.models.quantized_experts import STACKS, as_held

IDS = torch.randint(64, (2, 24), generator=torch.Generator().manual_seed(0))
ROUTED = {"moe_intermediate_size": 96, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, **ROUTED},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 32},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, **ROUTED}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "num_attention_heads": 2, "num_key_value_heads": 2},
}


def moe_model(family, **settings):
    model = small_model(family, **FAMILIES[family] | {"initializer_range": 0.1} | settings)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(std=0.3)
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits


def with_values_of(converted, plain):
    """transformers' own code, on the converted experts' weights."""
    for name, module in expert_conversion.converted_experts(converted).items():
        for stack in STACKS:
            held = as_held(module, stack, getattr(module, stack).weight.dequantize())
            plain.get_parameter(f"{name}.{stack}").data = held.contiguous()
    return plain


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_converts_copies_and_restores(device, family):
    model = moe_model(family).to(device)
    plain, before, keys = copy.deepcopy(model), logits(model), list(model.state_dict())
    size = wb.layers(model).query("skipped.str.endswith('asked for them')").bytes.sum()
    table = wb.layers(wb.convert(model, {"experts": "int8/row"})).query("skipped == ''")
    assert table.bytes.sum() < 0.3 * size
    assert (logits(model) - before).norm(dim=-1).median() < 0.05 * before.norm(dim=-1).median()
    assert error(logits(model), logits(with_values_of(model, plain))) < 1e-5
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    assert torch.equal(logits(wb.restore(model)), before)
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("family", "recipe", "trouble"),
    [
        *((family, "int4/g32", "") for family in ("mixtral", "qwen3_moe", "deepseek_v3", "llama4_text")),
        ("olmoe", "int8/tensor", ""),
        ("qwen3_moe", "e4m3/row", ""),
        ("qwen3_moe", "int4/g32/asym", "symmetric"),
        ("qwen3_moe", ("int8/row", "int8/row"), "unquantized x"),
        ("qwen3_moe", ("e4m3/g32", "e4m3/32x32"), "by row"),
        ("qwen3_moe", "int4/g64", "divide their K"),
        ("gpt_oss", "int4/g32", "no quantized experts"),
    ],
    ids=str,
)
def test_a_saved_model_loads_as_its_verdicts_say(family, recipe, trouble, tmp_path):
    model = wb.convert(moe_model(family), {"experts": recipe, "o_proj": "int8/row"})
    with warnings.catch_warnings(action="ignore"):
        saved = wb.save(model, tmp_path)
    assert torch.equal(logits(wb.load(tmp_path)), logits(model))
    assert trouble in saved.loaders["transformers"] if trouble else not saved.loaders["transformers"]
    is_refused = family in ("mixtral", "gpt_oss") or trouble in ("symmetric", "by row", "divide their K")
    assert bool(saved.loaders["vLLM"]) == is_refused
    if not trouble:
        theirs = type(model).from_pretrained(tmp_path, dtype=torch.float32)
        by_token = (logits(theirs) - logits(model)).norm(dim=-1) / logits(model).norm(dim=-1)
        assert by_token.median() < (0.02 if "e4m3" in recipe else 1e-4)  # it rounds FP8 experts to bf16


def stored_as(method, layer, shape, seed):
    """A random weight, and its tensors in a checkpoint."""
    if method == "fp8":
        torch.manual_seed(seed)
        codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(shape[0] // 32, shape[1] // 32) / 8
        stored = {f"{layer}.weight": codes, f"{layer}.weight_scale_inv": scales}
        return codes.float() * scales.kron(torch.ones(32, 32)), stored
    codes, scales, zeros = integer_parts(4, *shape, seed=seed)
    stored = gptq_tensors(layer, 4, codes, scales, zeros - 1)
    if method == "awq":
        order = torch.arange(shape[0]).view(-1, 4, 2).mT.flatten()
        stored |= {f"{layer}.qweight": streamed(codes[order].T, 4), f"{layer}.qzeros": streamed(zeros[order].T, 4)}
    return values(codes, scales, zeros, torch.arange(shape[1]) // 32), stored


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False},
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
    ],
    ids=lambda settings: settings["quant_method"],
)
def test_experts_that_other_tools_store_one_by_one(family, settings, tmp_path):
    (model := moe_model(family)).save_pretrained(tmp_path / "original")
    plain, stored = load_file(tmp_path / "original" / "model.safetensors"), {}
    for seed, name in enumerate(names := [name for name in plain if ".experts." in name]):
        plain[name], own = stored_as(settings["quant_method"], name.removesuffix(".weight"), plain[name].shape, seed)
        stored |= own
    stored |= {name: each for name, each in plain.items() if name not in names}
    loaded = wb.load(write(tmp_path / "quantized", stored, settings, **model.config.to_dict()), dtype=torch.float32)
    right = logits(type(model).from_pretrained(write(tmp_path / "plain", plain, **model.config.to_dict())))
    assert len(expert_conversion.converted_experts(loaded)) == 1
    assert error(logits(loaded), right) < (0.05 if settings["quant_method"] == "fp8" else 1e-5)  # FP8 rounds x too


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_gptq_beats_rounding(family):
    model = moe_model(family)
    model.get_input_embeddings().weight.data *= torch.logspace(1, -1, 64)
    experts = model.get_submodule(next(iter(expert_conversion.expert_sites(model))))
    calls, errors = [], []
    with experts.register_forward_hook(lambda _, args, out: calls.append((args, out))):
        logits(model)
    for calibration in (None, torch.randint(64, (8, 48), generator=torch.Generator().manual_seed(1))):
        wb.convert(model, {"experts": "int3/g32"}, calibration=calibration)
        with torch.no_grad():
            errors.append(error(experts(*calls[0][0]), calls[0][1]))
        wb.restore(model)
    assert errors[1] < 0.7 * errors[0]


def test_gptq_fits_an_expert_that_no_token_reaches():
    experts = moe_model("mixtral").model.layers[0].mlp.experts
    x, other = (torch.randn(192, 64) * torch.logspace(1, -1, 64) for _ in range(2))
    fits = [fitted_experts("", experts, "int3/g32", wb.methods.Gptq(), [(x, torch.full((192, 1), e))]) for e in (0, 3)]
    fits.append(uncalibrated_experts("", experts, "int3/g32", wb.methods.Rtn()))
    routing = torch.full((192, 1), 3), torch.ones(192, 1)
    missed, reached, rounded = (error(wb.moe(other, *each, *routing), experts(other, *routing)) for each in fits)
    assert missed < 1.1 * reached < rounded


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_they_take_every_method(kind):
    model = moe_model(kind)
    right = logits(model)
    wb.convert(model, "int8/row", method=["rotate", "awq", "gptq"], calibration=torch.randint(64, (4, 48)))
    errors = sorted(map(error, logits(model).flatten(0, 1), right.flatten(0, 1)))
    assert 0 < errors[-3] < 0.03  # a router may break a tie the other way
    assert torch.equal(logits(wb.restore(model)), right)


def test_state_dicts_load_with_their_experts_quantized_or_not():
    earlier = wb.convert(moe_model("gpt_oss"), {"*": "int8/row", "experts": None})
    for source in (wb.convert(moe_model("gpt_oss", initializer_range=0.05), "int8/row"), earlier):
        model = wb.convert(moe_model("gpt_oss"), "int8/row")
        model.load_state_dict(source.state_dict())
        assert torch.equal(logits(model), logits(source))


def test_an_interrupted_conversion_and_a_report_change_nothing(monkeypatch):
    model = moe_model("mixtral", num_hidden_layers=2)
    before, results = logits(model), iter([uncalibrated_experts, None])
    with monkeypatch.context() as patch:
        patch.setattr("workbench.models.methods.blockwise.uncalibrated_experts", lambda *args: next(results)(*args))
        with pytest.raises(TypeError, match="not callable"):
            wb.convert(model, "int4/g32")
    assert torch.equal(logits(model), before)
    converted = logits(wb.convert(model, {"experts": "int4/g32"}))
    assert wb.report(model, IDS, new_tokens=2).frame().loc["kl"].iloc[-1] > 0
    assert torch.equal(logits(model), converted)


@pytest.mark.parametrize(
    ("settings", "recipe", "words"),
    [({"hidden_act": "tanh"}, "int8/row", "gate is none"), ({}, "e4m3/128x128", "span gate and up")],
)
def test_experts_that_are_left_alone_are_logged(caplog, settings, recipe, words):
    with caplog.at_level("INFO", "workbench"):
        wb.convert(moe_model("mixtral", **settings), recipe)
    assert words in caplog.text


@pytest.mark.parametrize("family", ROUTED_FAMILIES)
@pytest.mark.parametrize("recipe", [None, "int4/g32"])
def test_the_decoder_routes_as_the_model_does(device, family, recipe):
    model, ids = language_model(family, device), some_ids(2, 50, device=device)
    decoder = wb.decoder(wb.convert(model, recipe) if recipe else model, batch=2, length=50)
    assert errors_by_step(forced(decoder, ids, 27), at_once(model, ids, 27)).max() < 2e-5


@pytest.mark.parametrize(
    ("device", "family", "batch", "recipe"),
    [
        ("cpu", "qwen3_moe", 1, "int4/g128"),
        ("cpu", "gpt_oss", 2, "int8/row"),
        pytest.param("cuda", "qwen3_moe", 1, "int4/g128", marks=pytest.mark.gpu),
        pytest.param("cuda", "gpt_oss", 1, "int8/row", marks=pytest.mark.gpu),
        pytest.param("cuda", "gpt_oss", 3, None, marks=pytest.mark.gpu),
        pytest.param("cuda", "olmoe", 9, None, marks=pytest.mark.gpu),
        pytest.param("cuda", "mixtral", 2, {"experts": ("e4m3/g128", "e4m3/128x128")}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.one_in(2)
def test_a_16_bit_token_with_experts_is_all_ours(device, family, batch, recipe):
    """A near tie can send a token to another expert, in either code, so it is the usual step that is compared."""
    model, ids = language_model(family, device, torch.bfloat16), some_ids(batch, 80, device=device)
    decoder = wb.decoder(wb.convert(model, recipe) if recipe else model, batch=batch, length=81)
    truth = at_once(copy.deepcopy(model).float(), ids, 27)
    ours, theirs = (errors_by_step(each, truth) for each in (forced(decoder, ids, 27), at_once(model, ids, 27)))
    assert ours.median() <= 2 * theirs.median()
    assert set(decoder.profile().query("kernel == 'pytorch'").part) == {"embedding", "sampling"}


def test_the_decoder_shares_interleaved_experts_and_runs_emulated_ones():
    model, ids = language_model("gpt_oss"), some_ids(1, 30)
    decoder = wb.decoder(model, length=30)
    for name in ("gate_up_proj", "gate_up_proj_bias"):
        model.model.layers[0].mlp.experts.get_parameter(name).data.mul_(2)
    assert errors_by_step(forced(decoder, ids, 27), at_once(model, ids, 27)).max() < 2e-5
    wb.convert(model, {"experts": "nvfp4"})
    assert errors_by_step(forced(decoder, ids, 27), at_once(model, ids, 27)).max() < 2e-5


def test_the_decoder_names_what_it_lacks():
    with pytest.raises(ValueError, match="clip_qkv"):
        wb.decoder(language_model("olmoe", clip_qkv=3.0))
    with pytest.raises(ValueError, match="jitter_noise"):
        wb.decoder(language_model("mixtral", router_jitter_noise=0.1).train())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", pytest.param("llama4_text", marks=pytest.mark.slow)])
def test_a_plan_weighs_experts_like_other_layers(device, family, monkeypatch):
    def with_slow_originals(*args):
        """Layers this small gain so little that noise would decide which formats may be chosen."""
        return {key: time_us * (1 if key[1] else 1000) for key, time_us in clock.times_us(*args).items()}

    monkeypatch.setattr("workbench.models.study.times_us", with_slow_originals)
    monkeypatch.setattr(clock, "CPU_SECONDS", 0)
    model = moe_model(family).to(device)
    before = logits(model)
    ids = torch.randint(64, (8, 64), generator=torch.Generator().manual_seed(0))  # 16 tokens give one sample of a loss
    plan = wb.plan(model, ids, formats=["int8/row", "int4/g32"], bits=6)
    assert torch.equal(logits(model), before)
    rows = plan.frame().query("layers.str.endswith('.experts')")
    losses = rows.groupby("format").kl.sum()
    assert 0 == losses["original"] < 30 * losses["int8/row"] < losses["int4/g32"]
    assert (rows.time_us > 0).all()
    assert (plan.token_us is None) == (family == "llama4_text")
    roughest = replace(plan, _chosen=[unit.options[-1] for unit in plan._units])  # whatever was faster here
    assert {
        each.down_proj.format for each in expert_conversion.converted_experts(wb.convert(model, roughest)).values()
    } == {"int4/g32"}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_checkpoint_s_tuned_table_is_for_the_calls_that_its_experts_make(family):
    model = wb.convert(moe_model(family), {"experts": ("int8/g32", "int4/g32")})
    made = [each for each in wb.decoder(model, batch=3, length=4).problems() if each.op == "moe"]
    assert made
    assert {each.key for each in made} < {each.key for each in expert_conversion.expert_problems(model, 3)}
