import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.trials import made_up
from workbench.core import Config, Key, Resources


def test_a_problem_is_the_same_however_it_is_spelled():
    problem = wb.Problem(np.int64(16), 32, 64, " BF16", torch.bfloat16, out="bf16", device="cpu")
    assert problem == wb.Problem(m=16, n=32, k=64, device="cpu")
    assert problem.key == wb.Problem(16, 32, 64, device="cuda:1").key


def test_an_op_names_its_own_sizes_and_a_key_gives_its_problem_back():
    sizes = {"queries": 3, "keys": 50, "head_size": 64, "all_heads": 4}
    problem = wb.Problem(op="attention", sizes=sizes, options={"causal": True})
    assert problem == wb.Problem(3, 50, 64, op="attention", batch=4, options={"causal": True})
    assert dict(problem.key.sizes) == sizes
    record = json.loads(json.dumps(problem.key.to_record()))
    assert (Key.from_record(record), wb.Problem(**record)) == (problem.key, problem)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": 0}, "m is 0; it must be 1 or more"),
        ({"k": 2.5}, "k is 2.5; it must be a whole number"),
        ({"x": "fp7"}, "x is 'fp7'; it must be one of the formats fp32, tf32, fp16, bf16"),
        ({"weight": "fp16"}, "weight is 'fp16' and x is 'bf16'"),
        ({"sizes": {"keys": 2}}, "sizes has 'keys'; those of linear are: m, n, k, batch"),
        ({"sizes": {"m": 2}}, "sizes has 'm', which is also given as m"),
        ({"layout": "row"}, "layout is 'row'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"bias": torch.ones(2)}, "bias is a Tensor; it must be True or False"),
    ],
)
def test_a_bad_problem_is_named(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.Problem(**{"m": 1, "n": 1, "k": 1} | fields)


def test_a_space_is_every_combination_once():
    space = wb.Space(a=[1, 2, 2], b=np.array([3, 4]), c=5)
    assert [tuple(config.values()) for config in space] == [(1, 3, 5), (1, 4, 5), (2, 3, 5), (2, 4, 5)]
    assert pickle.loads(pickle.dumps(Config(a=1, b=2))) in {Config(b=2, a=1)}
    with pytest.raises(ValueError, match="knob a has no values"):
        wb.Space(a=[])
    with pytest.raises(TypeError, match="knob a is '6'"):
        wb.Space(a=["6"])


USED = Resources(100, 1000, 0, 256, 1, 0.1, 132, 1.0, 0.0, 0, 1)


@pytest.mark.parametrize(
    ("compute_us", "memory_us", "used", "start"),
    [
        (10, 90, USED, "Memory bandwidth"),
        (75, 10, USED, "Arithmetic"),
        (10, 110, USED, "Faster than the roofline"),
        (30, 10, replace(USED, spill_bytes=64), "Registers"),
        (30, 10, replace(USED, tiles=32), "Idle SMs"),
        (30, 10, replace(USED, tiles=140), "A ragged last wave"),
        (30, 10, replace(USED, padding=0.5), "Padding"),
        (30, 10, replace(USED, loaded_bytes=10**9), "L2 traffic"),
        (30, 10, replace(USED, launches=8), "Fixed costs"),
        (30, 10, USED, "Latency"),
    ],
)
def test_a_trial_names_its_likely_limit(compute_us, memory_us, used, start):
    trial = made_up(times_us=(100.0,), compute_floor_us=compute_us, memory_floor_us=memory_us, resources=used)
    assert trial.limit.startswith(start)
