"""Each mechanism of the Hopper kernel, with each of the others that it meets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support.cases import Case
from workbench.backends import compiler
from workbench.core import Candidate, Config
from workbench.core.machine import machine_of
from workbench.kernels.common.tiles.parts import divisor
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import find


def knobs(block_m, block_n, **more):
    plain = {"block_k": 64, "stages": 3, "swap": 0, "cluster_m": 1, "cluster_n": 1, "cluster_k": 1, "split_k": 1}
    return {"block_m": block_m, "block_n": block_n, **plain, **more}


CONFIGS = [
    knobs(64, 8),
    knobs(128, 128),
    knobs(128, 256, stages=4, cluster_m=2),
    knobs(192, 176, cluster_n=2),
    knobs(256, 192, cluster_m=2, cluster_n=2, stages=2),
    knobs(64, 96, block_k=128, cluster_m=4),
    knobs(8, 64, swap=1, cluster_k=8),
    knobs(40, 128, swap=1, cluster_k=3, cluster_m=2),
    knobs(144, 256, swap=1, cluster_n=2),
    knobs(256, 64, cluster_k=2, split_k=3),
    knobs(64, 192, swap=1, split_k=5),
]
CALLS = [
    # Enough tiles that persistent blocks loop, with a ragged edge on every axis.
    {"m": 2200, "n": 4136, "k": 328},
    {"m": 328, "n": 392, "k": 1096, "layouts": ("transposed",) * 4, "element": "fp16", "residual": True},
    {"m": 270, "n": 301, "k": 131, "bias": True, "residual": True, "activation": "gelu"},
    {"m": 136, "n": 264, "k": 200, "batch": 5, "out": "fp32", "residual": True},
]


@pytest.mark.hopper
@pytest.mark.parametrize("case", [Case(**call, config=config) for config in CONFIGS for call in CALLS], ids=str)
def test_every_mechanism_is_right(case):
    case.check("cuda_hopper", "cuda")


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_scheduler_s_factor_divides_exactly(value, dividend):
    made = divisor(value)
    assert -(2**31) <= made["factor"] < 0
    for each in (dividend, 2**31 - 1, max(0, 2**31 // value * value - 1)):
        assert 2 * each * (made["factor"] + 2**32) >> 32 >> made["shift"] == each // value


@pytest.mark.hopper
@pytest.mark.parametrize("cluster", [{"cluster_m": 2, "cluster_n": 2}, {"cluster_m": 4, "cluster_n": 2}], ids=str)
def test_a_persistent_grid_has_only_the_clusters_that_can_be_resident(cluster):
    machine, problem = machine_of("cuda"), wb.Problem(8192, 8192, 256)
    (launch,) = launches_of(
        problem, Candidate(find("cuda_hopper"), Config(knobs(128, 256, stages=4, **cluster))), machine
    )
    launcher = pytest.importorskip("workbench.backends.cuda.launcher")
    binary, size = compiler.compiled(launch, machine), launch.persistent_cluster
    grid = launcher.Launcher(launch, binary, launch.args, lambda _: (0, 0), 0)._config.gridDimX
    assert grid == size * launcher._resident_clusters(binary, size, 0)
    assert machine.sms // 2 < grid <= launch.grid[0]
