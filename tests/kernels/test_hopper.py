"""Each mechanism of the Hopper kernel, with each of the others that it meets."""

import pytest

from tests.support.cases import Case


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
