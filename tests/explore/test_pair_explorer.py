import random

import pytest

import workbench as wb
from tests.support import cells
from tests.support.trials import made_up
from workbench.analysis import pairs

pytest.importorskip("anywidget", reason="needs the lab extra")

from tests.support.explorers import error, figure, press, title

SQUARE = wb.Problem(4096, 4096, 4096, device="cpu")


def rows(explorer):
    return {name: values for name, *values in explorer.frame().itertuples(index=False)}


def test_a_cell_s_last_two_versions_are_timed_in_the_same_rounds():
    notebook = cells.Notebook().run(cells.OP)
    problem = notebook["gained_softmax"].problem(rows=512, cols=1024, device="cpu")
    for _ in range(2):  # running it again unchanged loses no version
        notebook.run(cells.OP.replace("    for rows, part", "    time.sleep(0.02)\n    for rows, part"))
    explorer = wb.explore.kernels(problem, notebook["by_slabs"])
    assert "A: by_slabs, as it was is" in explorer.verdict.value
    assert "as fast as B: by_slabs" in explorer.verdict.value
    assert [len(trace.y) for trace in figure(explorer.chart).data] == [20, 20]
    assert "measured here" in title(explorer)
    assert rows(explorer)["time, µs"][1] > 20_000

    explorer.configs[0].value = "{'slab': 64, 'fault': 1}"
    assert not explorer.verdict.value
    assert "A: by_slabs, as it was is wrong" in press(explorer).verdict.value
    explorer.configs[0].value = "slab is 64"
    assert "A&#x27;s knobs is &#x27;slab is 64&#x27;; it must be knobs" in error(press(explorer))


def test_two_configurations_for_an_absent_chip_differ_in_resources_instructions_and_code(tmp_path, monkeypatch):
    tile = {"block_m": 128, "block_k": 64, "swap": 0, "stages": 4}
    explorer = wb.explore.kernels(SQUARE, ("cuda_hopper", tile | {"block_n": 256}), tile | {"block_n": 128})
    assert "compiled for sm_90, not run" in title(explorer)
    assert rows(explorer)["main loop, HGMMA.64x256x16"] == [4, None]
    assert rows(explorer)["status"] == ["compiled"] * 2
    assert "+#define TILE_COLS 128" in explorer.diff.value
    explorer.stage.value = "main loop"
    assert "-    HGMMA.64x256x16.F32.BF16 R, gdesc[UR], R" in explorer.diff.value
    monkeypatch.chdir(tmp_path)
    assert explorer.export().read_text(encoding="utf-8").startswith("figure,A: cuda_hopper,B: cuda_hopper\nblock_m,128")

    explorer.configs[1].value = explorer.configs[0].value
    assert "A and B are the same" in error(press(explorer))


def test_what_is_no_kernel_of_this_op_is_refused():
    with pytest.raises(ValueError, match="triton_gram computes gram, not linear"):
        wb.explore.kernels(SQUARE, "cuda_hopper", "triton_gram")
    with pytest.raises(TypeError, match="second is 3"):
        wb.explore.kernels(SQUARE, "cuda_hopper", 3)


def test_the_interval_seldom_tells_equal_kernels_apart_and_sees_through_a_drifting_clock():
    noise = random.Random(0)

    def verdict(gain):
        clock = [100 * noise.uniform(1, 1.5) for _ in range(20)]
        times = [tuple(each * noise.gauss(factor, 0.01) for each in clock) for factor in (1, 1 / gain)]
        return pairs.verdict(
            *(pairs.Side(name, made_up(times_us=each), None) for name, each in zip("AB", times, strict=True))
        )

    assert 0.92 < sum("cannot tell" in verdict(1) for _ in range(400)) / 400 < 0.99
    assert verdict(1.03).startswith("B is 1.0")


@pytest.mark.gpu
def test_on_the_card_ours_meets_the_vendor_s():
    explorer = wb.explore.kernels(wb.Problem(256, 1024, 1024), "triton_portable", "cublas")
    assert all(rows(explorer)["time, µs"])
    assert rows(explorer)["registers"][1] is None
