import json
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support import cells
from tests.support.targets import on_a_card
from tests.support.trials import made_up
from workbench.analysis import origins, sass, timelines
from workbench.analysis.swimlanes import window_of
from workbench.backends import binary, compiler
from workbench.backends.marks import FOLLOWED, Mark
from workbench.core import CompileError
from workbench.core.machine import chip_machine
from workbench.measure.op_harness import floors_us
from workbench.measure.tracing import tracks_of
from workbench.selection.candidates import describe, launches_of
from workbench.selection.catalog import find
from workbench.selection.choice import current_choice

HOPPER = chip_machine("sm_90")
MARKS = Mark("waiting for loads", "consumer"), Mark("multiplying"), Mark("<loading>", "producer")
TRITON = cells.TRITON.replace("        terms =", '        wb.mark("50% $loading", "all")\n        terms =').replace(
    "        sums = tl.dot", '        wb.mark("multiplying")\n        sums = tl.dot'
)
CUDA = r"""
extern "C" __global__ void naive(const float* x, const float* w, float* out, int n, int k) {
  WB_MARK("summing");
  float sum = 0;
  if (threadIdx.x >= n) return;
  for (int i = 0; i < k; ++i) sum += x[blockIdx.x * k + i] * w[threadIdx.x * k + i];
  WB_MARK("storing", "lanes");
  out[blockIdx.x * n + threadIdx.x] = sum;
}"""


def cuda_kernel(text):
    @wb.kernel("linear")
    def naive(problem, args, config):
        return wb.Launch(text, problem.m, (args.x, args.weight, args.out, problem.n, problem.k), threads=256)

    return naive


def builds(problem, kernel=None):
    launch = launches_of(problem, current_choice(problem, HOPPER, kernel), HOPPER)[-1]
    return [compiler.compiled(replace(launch, marked=marked), HOPPER) for marked in (False, True)]


def main_loop(made):
    listing = binary.Listing({"sass": binary.disassembled(made.code, made.name)}, {})
    return sass.loops_of([each.text for each in origins.lines_of(listing, "sass")])[0]


@pytest.mark.parametrize(
    "problem",
    [wb.Problem(4096, 4096, 4096), wb.Problem(1024, 4096, 4096, "bf16", "int4/g128")],
    ids=lambda each: each.label,
)
def test_the_marked_build_keeps_the_main_loop_s_shape(problem):
    plain, marked = builds(problem)
    assert not plain.marks
    assert {"waiting for loads", "multiplying", "epilogue"} <= {each.phase for each in marked.marks}
    assert (marked.spill_bytes, marked.parameter_sizes) == (plain.spill_bytes, plain.parameter_sizes)
    before, after = main_loop(plain), main_loop(marked)
    added = {
        kind: after.count(kind) - before.count(kind) for kind in ("tensor cores", "global loads", "barriers", "stores")
    }
    assert list(added.values()) == [0, 0, 1, 1]  # a look at the barrier, and a record if it must be waited for


def test_a_cell_s_marks_change_neither_its_plain_build_nor_its_fingerprint(tmp_path, monkeypatch):
    problem, found = wb.Problem(64, 64, 256, "fp32"), []
    unmarked = "\n".join(line for line in CUDA.splitlines() if "WB_MARK" not in line)
    for triton, cuda in ((cells.TRITON, unmarked), (TRITON, CUDA)):
        kernels = cells.Notebook().run(triton)["mine"], cuda_kernel(cuda)
        fingerprints = [describe(problem, current_choice(problem, HOPPER, each), HOPPER)[0] for each in kernels]
        found.append((fingerprints, [[*wb.source(problem, each, stage="sass").frame().text] for each in kernels]))
    assert found[0] == found[1]
    (plain, marked), (_, in_cuda) = (builds(problem, each) for each in kernels)
    assert marked.marks == (Mark("50% $loading", "all"), Mark("multiplying"))
    assert main_loop(marked).counts()["global loads", "LDGSTS of 16 B"] > 0
    assert marked.dynamic_shared_bytes == plain.dynamic_shared_bytes
    assert in_cuda.marks == (Mark("summing"), Mark("storing", "lanes"))
    with pytest.raises(CompileError, match="as plain strings"):
        builds(problem, cuda_kernel(CUDA.replace('"summing"', "3")))


def noted(sm, start_ns, marks, end_ns, words=16):
    """A warp's region, with counters that are about to wrap, on an SM whose clock has its own start and rate."""

    def clock(ns):
        return (2**32 - 900 * sm + round(ns * (1.7 + sm / 50))) % 2**32

    def timer(ns):
        return (2**32 - 64 + ns // 32 * 32) % 2**32

    region = np.zeros(words, np.uint32)
    pairs = [word for ns, number in marks for word in (clock(ns), number)] + [5, 1] * (len(marks) % 2)  # a stale half
    records = np.array(pairs, np.uint32).reshape(-1, 4)[: (words - 8) // 4]
    records[: len(marks) // 2, 1] += FOLLOWED
    place = 4 * words - 16 - records.nbytes
    region[:8] = sm, timer(start_ns), clock(start_ns), 0, place, timer(end_ns), clock(end_ns), 1
    region[words - records.size :] = records[::-1].ravel()
    return region


@pytest.fixture
def made():
    def block(sm, start, end, steps):
        consumer = noted(sm, start, [(start + 1000 * (step + 1), step % 2) for step in range(steps)], end)
        return [*[consumer] * 8, noted(sm, start, [(start + 500, 2)], end - 3000), noted(sm, start, [], start + 100)]

    regions = np.array([block(0, 0, 10_000, 2), block(1, 200, 20_000, 9), block(0, 10_100, 15_000, 2)])
    regions = np.concatenate([regions, 0 * regions[:1]])  # a block that was never launched
    tracks = tracks_of("product", regions, MARKS, 2**32 - 64, 1980)
    return timelines.Timeline(made_up(times_us=(20.0,) * 3), made_up(times_us=(21.0,) * 3), tuple(tracks))


def test_the_clocks_of_all_sms_are_laid_on_one_axis(made):
    spans = made.frame()
    assert list(spans.columns[:6]) == ["sm", "block", "role", "phase", "start_us", "end_us"]
    assert set(spans.role) == {"consumer 0", "consumer 1", "producer"}
    own = spans[(spans.sm == 0) & (spans.role == "consumer 1")]
    assert list(own.phase) == [*["setting up", "waiting for loads", "multiplying"] * 2, "idle"]
    assert list(own.end_us) == pytest.approx([1, 2, 10, 11.1, 12.1, 15, 20], abs=0.04)
    assert spans[spans.sm == 1].start_us.min() == pytest.approx(0.2, abs=0.04)
    assert list(made.shares().sum(axis=1)) == pytest.approx([1] * 3)
    assert "+5.0%" in made.heading
    assert [track.block for track in made.tracks if track.is_cut] == [1, 1]
    assert "&lt;loading&gt;" in made._repr_html_()


def test_it_is_saved_for_perfetto_and_recorded_whole(made, tmp_path):
    events = json.loads(made.save(tmp_path / "trace.json").read_text())["traceEvents"]
    phases = [each for each in events if each["ph"] == "X"]
    assert len(phases) == len(made.frame())
    assert max(each["ts"] + each["dur"] for each in phases) == pytest.approx(made.frame().end_us.max())
    assert {"SM 1", "product, lane 0, producer"} <= {each["args"]["name"] for each in events if each["ph"] == "M"}
    timelines.write(tmp_path / "kept.json.gz", [made])
    assert timelines.read(tmp_path / "kept.json.gz") == [replace(made, recorded=True)]


def test_without_a_gpu_it_is_a_recorded_one_and_says_so():
    found = wb.timeline(wb.Problem(256, 4096, 4096, device="cpu"))
    assert "recorded on NVIDIA H100" in found._repr_html_()
    assert found.frame().sm.nunique() > 100
    first_us, last_us = window_of(found.frame())
    assert last_us - first_us == pytest.approx(found.marked.time_us, rel=0.15)  # without the wait of the first blocks
    with pytest.raises(ValueError, match=r"needs a GPU, or one of the recorded problems.*m=256, n=4096"):
        wb.timeline(wb.Problem(8, 8, 8, device="cpu"))


MARKED = {
    "cuda_hopper": wb.Problem(1024, 4096, 4096),
    "cuda_ampere": wb.Problem(1024, 4096, 4096, "int8/row"),
    "cuda_ampere_mixed": wb.Problem(256, 4096, 4096, "bf16", "int4/g128"),
    "cuda_decode": wb.Problem(1, 8192, 8192, "bf16", "int4/g128"),
    "gluon_attention": wb.Problem(1024, 1024, 128, op="attention", batch=128),
    "gluon_attention_fused_backward": wb.Problem(1024, 1024, 128, op="attention_backward", batch=32),
}


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(name, marks=on_a_card(find(name), problem) + [pytest.mark.slow] * ("backward" in name))
        for name, problem in MARKED.items()
    ],
)
def test_on_the_card_the_phases_follow_each_other_and_last_as_the_work_must(kernel):
    made = wb.timeline(replace(MARKED[kernel], device="cuda"), kernel)
    spans = made.frame()
    work = spans[spans.phase == "multiplying"]
    assert spans.sm.nunique() > made.trial.machine.sms / 2
    assert work.end_us.max() - work.start_us.min() > max(floors_us(made.trial.problem, made.trial.machine)) / 2
    assert all(list(track.edges_ns) == sorted(track.edges_ns) for track in made.tracks)
    assert not any(track.is_cut for track in made.tracks)


@pytest.mark.gpu
def test_on_the_card_every_block_of_a_cell_s_kernel_is_seen():
    problem = wb.Problem(320, 100, 256, "fp32")
    spans = wb.timeline(problem, cuda_kernel(CUDA)).frame()
    assert spans[spans.phase == "storing"].block.nunique() == 320
    spans = wb.timeline(replace(problem, x="bf16", weight="", out=""), cells.Notebook().run(TRITON)["mine"]).frame()
    assert (spans.phase == "multiplying").sum() == 20 * 4 * 8
    with pytest.raises(ValueError, match="cuda_tiled has no marks"):
        wb.timeline(problem, "cuda_tiled")
