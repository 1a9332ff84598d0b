from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.core import Candidate
from workbench.core.machine import chip_machine
from workbench.core.problem import LAYOUTS
from workbench.kernels.dense import hopper_model
from workbench.measure.bench import launches_of
from workbench.measure.catalog import applicable, catalog

HOPPER = chip_machine("sm_90")
KINDS = [
    {},
    {"out": "fp32"},
    {"x": "int8/row"},
    {"x": "e4m3/g128", "weight": "e4m3/128x128"},
    {"x": "e5m2/g128"},
    {"op": "gated_linear"},
    {"op": "gated_linear", "x": "e4m3/g128", "weight": "e4m3/128x128", "out": "e4m3"},
]
sizes = st.one_of(st.integers(1, 300), st.integers(1, 5000).map(lambda size: 8 * size))


@given(sizes, sizes, sizes, st.sampled_from([1, 7]), st.sampled_from(LAYOUTS), st.sampled_from(KINDS))
def test_every_kernel_accepts_its_own_default(m, n, k, batch, layout, kind):
    problem = wb.Problem(m, n, k, batch=batch, layout=layout, **kind)
    for kernel in applicable(problem, HOPPER):
        assert launches_of(problem, Candidate(kernel, next(iter(kernel.space(problem, HOPPER)))), HOPPER)


def test_the_cost_model_ranks_recorded_winners_near_the_top():
    shares = []
    for compared in wb.recorded():
        swept = [t for t in wb.recorded(compared.problem) if t.kernel == "cuda_hopper" and t.ok]
        picked = min(swept, key=lambda t: catalog()["cuda_hopper"].estimate(t.problem, t.machine, t.config))
        shares.append(picked.speedup / max(trial.speedup for trial in swept))
    assert sum(shares) / len(shares) > 0.93


def test_fitting_the_cost_model_follows_the_trials():
    trials = wb.recorded(wb.Problem(16, 4096, 4096)).trials[:8]
    slower = [
        wb.Trial.from_record(t.to_record() | {"peer_us": 2 * t.peer_us, "times_us": [2 * t.time_us]}) for t in trials
    ]
    best = trials[0]
    knobs = hopper_model.Knobs(**best.config)
    predicted = hopper_model.microseconds(best.problem, best.machine, knobs, hopper_model.fit(slower))
    assert 1.6 < predicted / best.time_us < 2.4
