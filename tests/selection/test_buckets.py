import pytest

import workbench as wb
from tests.support.trials import H100
from workbench.benchmarks.host import binaries_needed
from workbench.selection import buckets, choice
from workbench.selection.candidates import launches_of

from .test_choice import TILE, remember


def called(problem):
    def make(candidate):
        return launches_of(problem, candidate, H100)

    return choice.choose(problem, H100, make, buckets=buckets.buckets_for_call(problem))[0]


def test_a_layers_first_sizes_are_specialized_for_good_and_later_ones_share():
    first = [wb.Problem(m, 4608, 3584) for m in range(600, 600 + 2 * buckets.SPECIALIZED, 2)]
    before = [*map(called, first)]
    assert [each.config for each in before] == [choice.current_choice(each, H100).config for each in first]
    assert called(wb.Problem(700, 4608, 3584)).source.startswith("shared with ")
    assert [*map(called, first)] == before
    assert not called(wb.Problem(1024, 4608, 3584)).source.startswith("shared")
    assert not called(wb.Problem(700, 4608, 4000)).source.startswith("shared")


def test_a_size_that_counts_up_ends_the_specializing():
    shared = [called(wb.Problem(m, 4608, 3584)).source.startswith("shared") for m in (600, 601, 700, 600)]
    assert shared == [False, True, True, False]


def test_what_the_user_tuned_goes_before_a_bucket(monkeypatch):
    monkeypatch.setattr(buckets, "SPECIALIZED", 0)
    remember(wb.Problem(700, 100, 100))
    assert called(wb.Problem(700, 100, 100)) == choice.Choice("cuda_tiled", TILE, "tuned here", True)
    assert called(wb.Problem(701, 100, 100)).source == "tuned here, for 700×100×100 bf16"


@pytest.mark.parametrize(
    ("m", "sizes"), [(3, [4, 2, 1]), (16, []), (100, [128, 64, 32, 16]), (9000, [16384, 8192, 4096, 2048])]
)
def test_the_buckets_beside_a_size(monkeypatch, m, sizes):
    monkeypatch.setattr(buckets, "SPECIALIZED", 0)
    found = buckets.buckets_for_call(wb.Problem(m, 8, 8, bias=True))
    assert list(found) == [wb.Problem(size, 8, 8, bias=True) for size in sizes]


@pytest.mark.parametrize("weight", ["bf16", "int4/g128"])
@pytest.mark.parametrize("layer", [(14336, 4096), (4096, 14336)])
def test_a_layer_needs_few_binaries_for_every_m(layer, weight):
    sizes = [*range(1, 40), *range(40, 4097, 13), *(2**power for power in range(13))]
    assert binaries_needed([wb.Problem(m, *layer, "bf16", weight, device="cuda") for m in sizes], H100) <= 12
