import pytest

import workbench as wb
from tests.support.trials import made_up
from workbench.benchmarks.kernels import WIDTHS

pytest.importorskip("anywidget", reason="needs the lab extra")

from tests.support.explorers import error, figure, title
from workbench.explore.payoff_explorer import verdict


@pytest.mark.parametrize(
    ("ratios", "words"),
    [
        ((3.0, 1.05, 1.2, 1.0), "up to M = 4, and not from 8"),
        ((3.0, 2.0), "up to M = 2, the largest that was timed"),
        ((1.05, 0.5), "at no M that was timed"),
        ((), "not known: it has no kernel of ours here"),
    ],
)
def test_a_verdict_names_the_last_m_that_gains(ratios, words):
    curve = [made_up(problem=wb.Problem(2**i, 8, 8), times_us=(1.0,), peer_us=each) for i, each in enumerate(ratios)]
    assert verdict(curve) == words


def test_without_a_gpu_it_shows_each_recorded_format_and_says_whose_they_are():
    explorer = wb.explore.throughput(wb.Problem(1024, 14336, 4096, device="cpu"), weights=WIDTHS)
    assert "against cublas_unquantized; recorded on NVIDIA H100" in title(explorer)
    for weight, trace in zip(WIDTHS, figure(explorer.chart).data, strict=True):
        assert (trace.name, trace.x[0], trace.x[-1]) == (weight, 1, 1024)
        assert weight in explorer.verdicts.value
    assert explorer.frame().recorded.all()


@pytest.mark.slow
def test_it_measures_each_format_live_against_the_unquantized_weight(device):
    explorer = wb.explore.throughput(wb.Problem(2, 1024, 1024, device=device), weights=["INT4/g128", "int8/row"])
    explorer.run_now()
    assert not error(explorer)
    assert [(trace.name, trace.x) for trace in figure(explorer.chart).data] == [
        ("int4/g128", (1, 2)),
        ("int8/row", (1, 2)),
    ]
    assert {trial.peer for trial in explorer.results} == {"torch_fp32" if device == "cpu" else "cublas_unquantized"}


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        ("bf16", "int4", "weights is 'int4'; it must be a list"),
        ("bf16", [], "it must be a list"),
        ("bf16", ["int9"], "weights is 'int9'"),
        ("bf16", ["fp16"], "the weights must be quantized"),
        ("e4m3", ["int4"], "and x not"),
    ],
)
def test_bad_weights_are_named(x, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.explore.throughput(wb.Problem(2, 8, 8, x), weights)
