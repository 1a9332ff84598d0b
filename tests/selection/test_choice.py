import gc
import weakref
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support.trials import H100, made_up
from workbench.benchmarks import kernels
from workbench.benchmarks.tuning import share_found
from workbench.core import CompileError
from workbench.core.machine import chip_machine
from workbench.selection import choice
from workbench.selection.candidates import describe, launches_of
from workbench.selection.choice import current_choice
from workbench.store.recordings import FOLDER, read
from workbench.store.trials import user_store
from workbench.tuning import search

TILE = {"block_m": 32, "block_n": 48, "block_k": 8}


def chosen(problem, machine=H100):
    return choice.choose(problem, machine, lambda candidate: launches_of(problem, candidate, machine))[0]


def remember(problem, **fields):
    user_store().add([made_up(**{"problem": problem, "method": "final", "config": TILE} | fields)])
    choice.forget()


def test_it_takes_the_stored_best_then_the_nearest_then_a_default():
    remember(wb.Problem(100, 100, 100))
    remember(wb.Problem(200, 100, 100), config=TILE | {"block_k": 16})
    assert chosen(wb.Problem(100, 100, 100)) == choice.Choice("cuda_tiled", TILE, "tuned here", True)
    assert chosen(wb.Problem(170, 100, 100, "fp16", layout="nn")).source == "tuned here, for 200×100×100 bf16"
    assert chosen(wb.Problem(100, 100, 100, "fp32")).source == "default"
    assert chosen(wb.Problem(100, 100, 900)).source == "default"
    assert chosen(wb.Problem(100, 100, 100), replace(H100, name="another card")).source == "default"


def test_attentions_winner_carries_over_to_other_lengths_but_not_to_other_heads():
    def backward(length, size):
        return wb.Problem(length, length, size, op="attention_backward")

    for size in (64, 80):
        config = {"step_n": 32, "stages_n": size // 16, "step_m": 32, "stages_m": 2}
        remember(backward(100, size), kernel="gluon_attention_backward", config=config)
    assert [chosen(backward(130, size)).config.stages_n for size in (64, 80)] == [4, 5]
    assert chosen(backward(100, 96)).source == "default"


def test_the_latest_final_wins_and_the_users_beats_the_recorded():
    problem = wb.Problem(16, 4096, 4096)
    assert chosen(problem).source == f"recorded on {H100.name}"
    remember(problem, measured_at=1.0, times_us=(1.0,))
    remember(problem, measured_at=2.0, times_us=(9.0,), config=TILE | {"block_k": 16})
    assert chosen(problem).config.block_k == 16


def test_a_look_up_reads_only_the_final_that_it_uses(monkeypatch):
    problems = [wb.Problem(m, 100, k, batch=2, bias=True) for m in range(1, 200) for k in (100, 200)]
    user_store().add([made_up(problem=each, method="final", config=TILE) for each in problems])
    choice.forget()
    chosen(wb.Problem(1, 1, 1))  # loads the recorded ones
    read, plain = [], wb.Trial.from_record
    monkeypatch.setattr(wb.Trial, "from_record", lambda record: read.append(record) or plain(record))
    assert chosen(wb.Problem(50, 100, 110, batch=2)).source == "tuned here, for 2 of 50×100×100 bf16 bias"
    assert len(read) == 1


def test_a_stored_choice_that_is_no_longer_valid_is_passed_over():
    problem = wb.Problem(100, 100, 100)
    remember(problem, config=TILE | {"block_m": 7})
    remember(problem, kernel="removed_since")
    assert chosen(problem).source == "default"


def test_a_refusal_on_the_way_does_not_keep_the_callers_tensors_alive():
    remember(wb.Problem(100, 100, 100), config=TILE | {"block_m": 7})

    def caller():
        tensor = torch.ones(1)
        chosen(wb.Problem(100, 100, 100))
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def test_a_changed_kernels_winner_is_still_a_starting_choice():
    remember(wb.Problem(100, 100, 100), fingerprint="old", config={"block_m": 32, "removed_since": 1})
    assert chosen(wb.Problem(100, 100, 100)).config == {"block_m": 32, "block_n": 64, "block_k": 16}


def test_a_neighbours_tile_is_not_used_where_it_would_idle_half_the_card():
    tuned = chosen(wb.Problem(1024, 4096, 4096))
    assert chosen(wb.Problem(1000, 4096, 4096)).config == tuned.config
    assert chosen(wb.Problem(1100, 4096, 4096)).config != tuned.config


@pytest.mark.parametrize(
    ("chip", "element", "kernel"),
    [
        ("sm_90", "bf16", "cuda_hopper"),
        ("sm_90", "tf32", "triton_persistent"),
        ("sm_90", "fp32", "triton_portable"),
        ("sm_80", "bf16", "triton_portable"),
        ("sm_120", "fp16", "triton_portable"),
        ("sm_75", "bf16", "cuda_tiled"),
    ],
)
def test_each_chip_gets_one_of_our_kernels(chip, element, kernel):
    assert chosen(wb.Problem(300, 300, 300, element), chip_machine(chip)).kernel == kernel


@pytest.mark.parametrize(
    ("chip", "m", "formats", "kernel"),
    [
        ("sm_90", 1, ("fp16", "int3/g64/asym"), "cuda_decode"),
        ("sm_90", 5, ("bf16", "e4m3/row"), "cuda_mixed"),
        ("sm_90", 5000, ("bf16", "int2/g32"), "cuda_mixed"),
        ("sm_90", 1, ("bf16", "int4/g16"), "triton_mixed"),
        ("sm_80", 1, ("bf16", "e4m3/row"), "cuda_decode"),
        ("sm_80", 5000, ("bf16", "int4/g128"), "cuda_ampere_mixed"),
        ("sm_80", 1, ("bf16", "int4/g16"), "triton_mixed"),
        ("sm_80", 5000, ("bf16", "int4/g16"), "dequantize_first"),
        ("sm_80", 1, ("bf16", "e4m3/g16"), "pytorch"),
        ("sm_75", 1, ("fp16", "int4/g128"), "pytorch"),
    ],
)
def test_the_weight_only_kernel_follows_m_and_the_chip(chip, m, formats, kernel):
    assert chosen(wb.Problem(m, 8192, 8192, *formats), chip_machine(chip)).kernel == kernel


def test_no_int32_kernel_gets_a_sum_that_could_overflow():
    assert chosen(wb.Problem(32, 32, 131056, "int8")).ours
    assert chosen(wb.Problem(32, 32, 131072, "int8")).kernel == "pytorch"


def test_a_call_takes_what_was_tuned_with_the_skew_that_it_cannot_see():
    even = wb.Problem(1024, 768, 2048, op="moe", batch=128, activation="silu", options={"chosen": 8})
    remember(replace(even, options={"chosen": 8, "hot": 4}), kernel="triton_moe", config={"block_m": 32})
    assert (chosen(even).kernel, chosen(even).config.block_m, chosen(even).source) == ("triton_moe", 32, "tuned here")
    assert chosen(replace(even, options={"chosen": 4})).source == "default"
    remember(even, kernel="triton_moe", config={"block_m": 16})
    assert chosen(even).config.block_m == 16


def test_the_recorded_winners_were_measured_on_todays_kernels():
    assert wb.recorded()
    for trial in wb.recorded():
        fingerprint, _ = describe(trial.problem, current_choice(trial.problem, trial.machine), trial.machine)
        assert fingerprint == trial.fingerprint, "a kernel has changed: run `workbench record` on an H100"


def test_the_recordings_are_small_labelled_and_leave_the_untuned_shapes_out():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 5e6
    assert "recorded on NVIDIA H100" in repr(wb.recorded())
    assert wb.recorded().frame().recorded.all()
    recorded = {trial.problem for trial in wb.recorded()}
    for table in kernels.TABLES.values():
        assert all((problem in recorded) == table.tuned for problem in table.problems)


def test_recording_one_table_keeps_the_others_and_each_problem_s_first_comparison(tmp_path):
    old, new = wb.Problem(1, 8, 8), wb.Problem(2, 8, 8)
    kernels.merge(tmp_path, H100, [old, new], [made_up(problem=each, method="compare") for each in (old, new)])
    again = [made_up(problem=new, method="compare", peer=peer) for peer in ("usual", "other")]
    kernels.merge(tmp_path, H100, [new], again)
    assert read(*tmp_path.glob("*-compare.jsonl.gz")) == [made_up(problem=old, method="compare"), again[0]]


def test_a_tune_starts_from_the_winners_of_neighbours_that_a_call_would_pass_over():
    problem = wb.Problem(100, 100, 100)
    for m, block_k in ((110, 8), (130, 16), (9000, 24)):
        remember(wb.Problem(m, 100, 100), config=TILE | {"block_k": block_k})
    ordered = search.likeliest_first(problem, H100, search.by_estimate(problem, H100))
    assert [each.config.get("block_k") for each in ordered if each.config["block_n"] == 48] == [8, 16]
    assert [each.kernel.name for each in ordered[:3]] == ["cuda_tiled", "cuda_tiled", "cuda_hopper"]


def test_the_searchs_benchmark_sees_a_winner_only_within_the_share_that_is_tried():
    problem = wb.Problem(100, 100, 100)
    ordered = search.by_estimate(problem, H100)
    winner = ordered[len(ordered) // 7]
    swept = [
        made_up(problem=problem, kernel=each.kernel.name, config=each.config, peer_us=2.0 + 2 * (each == winner))
        for each in ordered
    ]
    assert [share_found(swept, tried) for tried in (0.1, 0.2)] == [0.5, 1.0]


def test_a_kernel_that_does_not_compile_is_passed_over_unless_it_is_forced():
    def make(candidate):
        if candidate.kernel.name == "gluon_attention":
            raise CompileError("AttributeError: no such function\nand more")

    problem = wb.Problem(4096, 4096, 128, op="attention", batch=128)
    made = choice.choose(problem, H100, make)[0]
    assert made.kernel == "triton_attention"
    assert made.source.endswith("gluon_attention did not compile: AttributeError: no such function")
    with pytest.raises(CompileError):
        choice.choose(problem, H100, make, "gluon_attention")
