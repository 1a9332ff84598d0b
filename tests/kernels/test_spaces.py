import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.trials import H100
from workbench.core import Candidate
from workbench.core.machine import chip_machine
from workbench.core.problem import LAYOUTS
from workbench.kernels.dense import hopper_model
from workbench.kernels.weight_only import decode_model, mixed_model
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import applicable, catalog
from workbench.tuning import search

HOPPER = chip_machine("sm_90")
KINDS = [
    {},
    {"out": "fp32"},
    {"x": "int8/row"},
    {"x": "e4m3/g128", "weight": "e4m3/128x128"},
    {"x": "e5m2/g128"},
    {"op": "gated_linear"},
    {"op": "gated_linear", "x": "e4m3/g128", "weight": "e4m3/128x128", "out": "e4m3"},
    {"weight": "int4/g128"},
    {"weight": "int3/g32/asym", "out": "fp32"},
    {"weight": "int8/row", "op": "gated_linear", "out": "e4m3"},
    {"weight": "int2/7x5", "x": "fp32"},
]
sizes = st.one_of(st.integers(1, 4), st.integers(1, 300), st.integers(1, 5000).map(lambda size: 8 * size))


@settings(max_examples=150)
@given(sizes, sizes, sizes, st.sampled_from([1, 7]), st.sampled_from(LAYOUTS), st.sampled_from(KINDS))
def test_every_kernel_accepts_its_own_default(m, n, k, batch, layout, kind):
    problem = wb.Problem(m, n, k, batch=batch, layout=layout, **kind)
    for kernel in applicable(problem, HOPPER):
        assert launches_of(problem, Candidate(kernel, next(iter(kernel.space(problem, HOPPER)))), HOPPER)


@pytest.mark.parametrize(
    ("n", "weight", "offered"), [(28672, "int3", False), (14336, "int3", True), (28672, "int4", True)]
)
def test_decoding_leaves_out_tiles_of_two_speeds(n, weight, offered):
    problem = wb.Problem(1, n, 4096, "bf16", f"{weight}/g128", device="cuda")
    tried = [each.config for each in search.likeliest_first(problem, H100, search.by_estimate(problem, H100))]
    assert offered == ({"block_n": 16, "warps": 8, "stages": 2, "prefetch": 2} in tried)


@pytest.mark.parametrize("kernels", [{"cuda_hopper"}, {"cuda_decode", "cuda_mixed"}], ids=["dense", "weight-only"])
def test_the_cost_models_rank_recorded_winners_near_the_top(kernels):
    shares = []
    for compared in wb.recorded():
        if swept := [t for t in wb.recorded(compared.problem) if t.kernel in kernels and t.ok]:
            picked = min(swept, key=lambda t: catalog()[t.kernel].estimate(t.problem, t.machine, t.config))
            shares.append(picked.speedup / max(trial.speedup for trial in swept))
    assert sum(shares) / len(shares) > 0.93


@pytest.mark.parametrize(
    ("model", "m", "weight"),
    [(hopper_model, 16, "bf16"), (mixed_model, 16, "int4/g128"), (decode_model, 1, "int4/g128")],
)
def test_fitting_a_cost_model_follows_the_trials(model, m, weight):
    trials = wb.recorded(wb.Problem(m, 4096, 4096, "bf16", weight)).trials[:8]
    slower = [
        wb.Trial.from_record(t.to_record() | {"peer_us": 2 * t.peer_us, "times_us": [2 * t.time_us]}) for t in trials
    ]
    best = trials[0]
    knobs = model.Knobs.of(best.config) if hasattr(model, "Knobs") else best.config
    predicted = model.microseconds(best.problem, best.machine, knobs, model.fit(slower))
    assert 1.6 < predicted / best.time_us < 2.4
