import itertools
from dataclasses import replace

import pytest

import workbench as wb
from tests.support.trials import H100
from workbench.workloads.workload import row_counts


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: wb.Space(a=range(1000), b=range(1000)), "250,000 at most"),
        (lambda: wb.Space(a=itertools.count()), "250,000 at most"),
        (lambda: wb.Space.of({"a": each} for each in itertools.count()), "250,000 at most"),
        (lambda: wb.Problem(2**41, 8, 8), "m is .* 2\\^40 at most"),
        (lambda: wb.Problem(2**30, 2**30, 8), "too large together"),
        (lambda: row_counts(range(1, 2**33)), "m reaches"),
        (lambda: row_counts(range(1, 10**9, 2)), "more than 10,000 values"),
    ],
)
def test_what_is_beyond_a_limit_is_refused_at_once(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize(
    ("name", "arch", "sms", "mhz", "rated"),
    [
        ("NVIDIA GeForce RTX 3090", 86, 82, 1695, {"bf16": 71, "int8": 284}),
        ("NVIDIA GeForce RTX 4090", 89, 128, 2520, {"bf16": 165, "e4m3": 330, "int8": 661}),
        ("NVIDIA L40S", 89, 142, 2520, {"bf16": 362}),
        ("NVIDIA H20", 90, 78, 1830, {"bf16": 148, "e4m3": 296}),
        ("NVIDIA H200", 90, 132, 1830, {"bf16": 989}),
    ],
)
def test_a_card_s_peaks_are_its_maker_s(name, arch, sms, mhz, rated):
    card = replace(H100, name=name, arch=arch, sms=sms, clock_mhz=mhz)
    assert {format: card.peak_tflops(format) for format in rated} == pytest.approx(rated, rel=0.02)
