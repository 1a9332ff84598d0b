import pytest

from workbench.analysis import accumulation


def errors_of(source, longest, device, chip="sm_90"):
    found = list(accumulation.points(source, longest, device, chip if device == "cpu" else None))
    assert {point.simulated for point in found} == {device == "cpu"}
    return {point[:3]: point.kernel_error for point in found}


@pytest.mark.parametrize(("source", "accurate", "fast"), [("positive", 6.2e-4, 7.0e-2), ("gaussian", 1.2e-4, 1.3e-3)])
def test_the_simulation_is_near_what_an_h100_gives(source, accurate, fast):
    found = errors_of(source, 4096, "cpu")
    assert found[4096, "accurate", 1] == pytest.approx(accurate, rel=0.15)
    assert found[4096, "fast", 1] == pytest.approx(fast, rel=0.15)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_fast_sums_drift_with_k_and_split_k_shortens_them(device):
    found = errors_of("positive", 65536, device)
    assert all(error < 1e-3 for (_, mode, _), error in found.items() if mode == "accurate")
    assert found[256, "fast", 1] < found[4096, "fast", 1] < found[65536, "fast", 1]
    assert found[65536, "fast", 1] > 0.2
    assert found[65536, "fast", 16] == pytest.approx(found[4096, "fast", 1], rel=0.2)


def test_a_k_that_is_no_multiple_of_anything():
    found = errors_of("positive", 1101, "cpu")
    assert found[1101, "accurate", 1] < 1e-3 < found[1101, "fast", 4] < found[1101, "fast", 1] < 0.03


def test_another_chip_gives_other_errors():
    ada, hopper, blackwell = (errors_of("positive", 4096, "cpu", chip) for chip in ("sm_89", "sm_90", "sm_100"))
    assert ada[4096, "fast", 1] != hopper[4096, "fast", 1]
    assert blackwell[4096, "fast", 1] < 1e-4 < 0.01 < ada[4096, "fast", 1]
