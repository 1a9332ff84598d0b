import itertools
import json
import random

import pytest
import torch

import workbench as wb
from tests.support.checkpoints import logits, small_model
from tests.support.models import by_bits, formats, stack
from workbench.core.problem import PRODUCTS
from workbench.models import clock, recorded_times, study
from workbench.models.decoding import Decoder
from workbench.models.plans import Option, Plan, Unit, fastest_within, most_faithful_within
from workbench.models.recipes import Formats

FORMATS = ["int8/row", "int4/g32/asym", "int3/g32/asym"]
IDS = torch.randint(64, (16, 64), generator=torch.Generator().manual_seed(0))
TIMES_US = {None: 10.0, "int8/row": 6.0, "int4/g32/asym": 4.0, "int3/g32/asym": 3.0}


def language_model():
    return small_model(num_hidden_layers=2, initializer_range=0.08)


def made_up(seed):
    dice, sizes = random.Random(seed), [1, 1, 1, 3, 3, 7]
    times = {size: [size * (10 if bits > 8 else bits + dice.random()) for bits in (32, 8, 4, 3)] for size in sizes}
    choices = [None, *(Formats(None, each) for each in FORMATS)]
    losses = [[0, *(dice.random() * 4.0**-each.bits for each in choices[1:])] for _ in sizes]
    return [
        Unit((str(place),), size, tuple(map(Option, choices, losses[place], times[size])))
        for place, size in enumerate(sizes)
    ]


def plan_of(units, chosen):
    return Plan(units, list(chosen), "made up", 1, "")


def test_an_emulated_format_is_not_chosen_even_if_it_was_timed_faster(monkeypatch):
    monkeypatch.setattr(study, "times_us", by_bits)
    table = wb.plan(language_model(), IDS[:2], formats=["int8/row", "int5/g32"], max_kl=10).frame()
    assert set(table.format) == {"original", "int8/row", "int5/g32 (emulated)"}
    assert set(table.query("chosen").format) == {"original", "int8/row"}


@pytest.fixture
def fixed_times(monkeypatch):
    """By format, unless a test sets a layer's own by its N and K."""
    times = dict(TIMES_US)

    def times_us(model, keys, batch):
        found = dict.fromkeys(keys.values(), 0.0)
        for layer, key in keys.items():
            format = getattr(layer, "format", None)
            found[key] += times.get((format, *layer.weight.shape), times[format])
        return found

    monkeypatch.setattr(study, "times_us", times_us)
    return times


@pytest.mark.parametrize("seed", range(6))
def test_the_solutions_equal_an_exhaustive_search(seed):
    units = made_up(seed)
    everything = [plan_of(units, each) for each in itertools.product(*(unit.options for unit in units))]
    for max_kl in (0, 1e-5, 3e-3, 0.02, 1):
        best = min((round(each.time_us, 9), each.predicted_kl) for each in everything if each.predicted_kl <= max_kl)
        found = plan_of(units, fastest_within(units, max_kl))
        assert (found.time_us, found.predicted_kl) == pytest.approx(best)
    whole = [each for each in everything if None not in each.recipe.values()]
    for bits in (3, 3.5, 5, 8):
        found = plan_of(units, most_faithful_within(units, bits))
        assert found.predicted_kl == pytest.approx(min(each.predicted_kl for each in whole if each.bits <= bits))
        assert found.bits <= bits


def test_the_predicted_loss_is_near_the_measured_one_and_the_model_is_untouched(fixed_times, device):
    model = language_model().to(device).train()
    modules, before = [(each, type(each)) for each in model.modules()], logits(model)
    with torch.inference_mode():
        plan = wb.plan(model, IDS.clone(), formats=FORMATS[:2], bits=5)
    assert 4.5 < plan.bits <= 5
    assert plan.predicted_kl == pytest.approx(plan.measured_kl, rel=0.25)
    assert [(each, type(each)) for each in model.modules()] == modules
    assert model.training
    assert all(each.grad is None for each in model.parameters())
    assert torch.equal(logits(model), before)

    with torch.no_grad():
        exact = model(IDS.to(device)).logits.log_softmax(-1)
        rough = wb.convert(model, plan)(IDS.to(device)).logits.log_softmax(-1)
    assert float((exact.exp() * (exact - rough)).sum(-1).mean()) == pytest.approx(plan.measured_kl, rel=1e-2)
    assert formats(wb.convert(language_model(), json.loads(json.dumps(plan.recipe)))) == formats(model)


def test_the_layer_that_matters_gets_the_bits_and_siblings_share_a_format(fixed_times):
    model = language_model()
    for place, block in enumerate(model.model.layers):
        block.self_attn.o_proj.weight.data *= 0.05
        block.mlp.down_proj.weight.data *= 1 if place == 0 else 0.05
    plan = wb.plan(model, IDS[:8], formats=FORMATS[:2], bits=5.1)
    wide = {name.removeprefix("model.layers.") for name, spec in plan.recipe.items() if spec == "int8/row"}
    assert wide == {f"0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    sets = plan.frame().query("chosen").layers.str.removeprefix("model.layers.0.")
    assert list(sets[:4]) == [
        "self_attn.q_proj+k_proj+v_proj",
        "self_attn.o_proj",
        "mlp.gate_proj+up_proj",
        "mlp.down_proj",
    ]
    assert f"{plan.bits:.2f} bits" in plan._repr_html_()


def test_a_loss_budget_is_kept_as_measured_and_more_of_it_buys_time(fixed_times):
    plans = [wb.plan(language_model(), IDS[:4], formats=FORMATS, max_kl=each) for each in (0, 2e-3, 0.02, 10)]
    assert [each.measured_kl <= most for each, most in zip(plans, (0, 2e-3, 0.02, 10), strict=True)] == [True] * 4
    assert [each.time_us for each in plans] == sorted({each.time_us for each in plans}, reverse=True)
    assert (plans[0].time_us, plans[-1].time_us) == (15 * 10, 14 * 3 + 10)


@pytest.mark.parametrize("budget", [{"bits": 4}, {"max_kl": 10}])
def test_a_layer_that_would_be_slower_is_left_alone(fixed_times, budget):
    fixed_times |= {(format, 64, 96): 11.0 for format in FORMATS}
    recipe = wb.plan(language_model(), IDS[:2], formats=FORMATS, **budget).recipe
    assert {name.rpartition(".")[2] for name, spec in recipe.items() if spec is None} == {"down_proj", "lm_head"}


def test_times_are_taken_here_at_the_given_rows(monkeypatch, device):
    monkeypatch.setattr(clock, "CPU_SECONDS", 0)
    model, rows = language_model().to(device), set()
    model.lm_head.register_forward_pre_hook(lambda _, args: rows.add(args[0].shape[:-1].numel()))
    plan = wb.plan(model, IDS[:1], formats=["int4/g32"], m=5, bits=4)
    assert rows == {5, 64}
    assert plan.timing.startswith("timed on")
    assert plan.frame().time_us.between(0, 1e6, "neither").all()
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_recorded_card_s_times_are_its_trials_and_say_so():
    problem = wb.Problem(1, 4096, 4096, "bf16", "int4/g128")
    plan = wb.plan(stack(4096, 4096), torch.randn(2, 4096), formats=["int4/g128"], bits=4, card="h100")
    recorded = {trial.problem.key: trial for trial in wb.recorded()}
    assert plan.time_us == pytest.approx(recorded[problem.key].time_us)
    assert plan.original_time_us == pytest.approx(recorded[wb.Problem(1, 4096, 4096).key].peer_us)
    assert "recorded on NVIDIA H100" in repr(plan)


def test_predictions_keep_the_margin_that_the_plan_shows(monkeypatch):
    card = recorded_times.recorded_card("H100")
    samples, margin, errors = recorded_times.samples_on(card), recorded_times.margin_on(card), []
    assert {each.problem.op for each in samples} == {*PRODUCTS, "moe"}
    for left_out in (each for each in samples if each.problem.x == "bf16"):
        others = [each for each in samples if each is not left_out]
        monkeypatch.setattr(recorded_times, "samples_on", lambda _, others=others: others)
        errors.append(abs(recorded_times.predicted_us.__wrapped__(left_out.problem, card) / left_out.time_us - 1))
    assert sum(each <= 0.2 for each in errors) >= 0.9 * len(errors)
    assert margin < 0.2
    monkeypatch.undo()
    plan = wb.plan(stack(768, 768), torch.randn(2, 768), formats=["int4/g128"], bits=4, m=197, card="H100")
    assert f"9 in 10 within ±{margin:.0%}" in repr(plan)
    assert plan.original_time_us / plan.time_us < 1.5


def test_other_shapes_and_formats_are_scaled_from_the_recorded_ones():
    options = ["int4/g64/asym", ("e4m3/row", "e4m3/row"), ("int8/row", "int8/row")]
    few, many = (wb.plan(language_model(), IDS[:1], formats=options, m=m, max_kl=0, card="H100") for m in (1, 2**15))
    assert (few.frame().time_us.between(1, 30) & (many.frame().time_us > few.frame().time_us)).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give just one"),
        ({"bits": 5, "max_kl": 0.1}, "give just one"),
        ({"bits": 3.9}, "bits is 3.9; .* 4 or more"),
        ({"max_kl": float("nan")}, "max_kl is nan"),
        ({"bits": 5, "m": 0}, "m is 0"),
        ({"bits": 5, "formats": []}, "must have a quantized format"),
        ({"bits": 5, "formats": ["int9"]}, "formats is 'int9'"),
        ({"bits": 5, "card": "A100"}, "recorded cards: NVIDIA H100"),
        ({"bits": 5, "card": "H100", "formats": ["e2m0/g64"]}, "nothing like it was recorded"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        wb.plan(language_model(), IDS[:1], **options)


def test_a_converted_model_is_not_planned():
    with pytest.raises(ValueError, match=r"wb\.restore"):
        wb.plan(wb.convert(language_model(), "int8/row"), IDS, bits=5)


def test_a_plan_predicts_the_whole_token_from_the_decoders_steps(fixed_times, monkeypatch):
    def timed_steps(decoder):
        """A product costs a microsecond for each layer's bit, and attention 100."""
        steps = [each for each in decoder._network.steps if each.part.name != "norm"]
        bits = [sum(int(getattr(layer, "format", "int32")[3:].split("/")[0]) for layer in s.part.layers) for s in steps]
        return [(step, each + 100.0 * (step.part.name == "attention")) for step, each in zip(steps, bits, strict=True)]

    monkeypatch.setattr(Decoder, "timed_steps", timed_steps)
    model = language_model()
    plan = wb.plan(model, IDS[:2], formats=FORMATS[:2], bits=6)
    assert plan.original_token_us == pytest.approx(200 + 15 * 32)
    assert plan.token_us == pytest.approx(sum(us for _, us in timed_steps(wb.decoder(wb.convert(model, plan)))))
    assert f"a whole token {plan.token_us:,.0f} µs" in repr(plan)
    assert wb.plan(stack(64, 64), [torch.randn(4, 64)], formats=FORMATS[:2], bits=6).token_us is None


def test_one_bad_moment_on_a_cpu_does_not_rule_a_format_out(monkeypatch):
    passes = []

    def timed(model, keys, batch):
        passes.append(keys)
        return {key: 2.0 if key[1] is None else 9.0 if len(passes) <= 2 else 1.0 for key in keys.values()}

    monkeypatch.setattr("workbench.models.study.times_us", timed)
    model = torch.nn.Sequential(torch.nn.Linear(128, 64))
    wb.convert(model, wb.plan(model, torch.randn(4, 128), formats=["int4/g64"], bits=5))
    assert (model[0].weight.format, len(passes)) == ("int4/g64", 4)
