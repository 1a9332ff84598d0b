"""The check must be able to fail, and the timer must treat contenders alike."""

import itertools

import pytest
import torch

import workbench as wb
from workbench.measure import timer
from workbench.measure.op_harness import OpHarness
from workbench.measure.timer import Method, take_turns
from workbench.ops import linear


def without_last_term(args):
    return args.x[:, :-1].double() @ args.weight[:, :-1].double().T


def summed_in_bf16(args):
    return sum(
        (x.float() @ w.float().T).bfloat16() for x, w in zip(args.x.chunk(8, 1), args.weight.chunk(8, 1), strict=True)
    )


def with_operands_cut_to_tf32(args):
    return args.x.half().double() @ args.weight.half().double().T


@pytest.mark.parametrize(
    ("element", "fault"), [("bf16", without_last_term), ("bf16", summed_in_bf16), ("fp32", with_operands_cut_to_tf32)]
)
def test_small_faults_are_caught(element, fault):
    problem = wb.Problem(32, 32, 8192, element)
    args = linear.inputs(problem, None, "cpu")
    expected = linear.expected(problem, args)
    assert not expected.judge(args._replace(out=linear.compute(problem, args, torch.float32).to(args.out.dtype)))[1]
    assert expected.judge(args._replace(out=fault(args).to(args.out.dtype)))[1]


def test_contenders_take_turns_in_a_rotating_order():
    log = []
    times = take_turns([lambda name=name: log.append(name) for name in "abc"], Method("test", 3, 0, 0), on_gpu=False)
    assert "".join(log[-9:]) == "abcbcacab"
    assert [len(each) for each in times] == [3, 3, 3]


@pytest.mark.parametrize(("turns_us", "rounds"), [([300] * 4, 3), ([300, 300, 99, 300], 10), ([99], 10)])
def test_only_a_contender_that_stays_hopeless_is_dropped_early(monkeypatch, turns_us, rounds):
    times = itertools.chain(turns_us, itertools.repeat(300))
    monkeypatch.setattr(timer, "time_on_gpu", lambda turns: [turn() for turn in turns])
    ours, peers = take_turns([lambda: next(times), lambda: 50], Method("test", 10, 0, 0), True, hopeless_us=100)
    assert (ours, peers) == ([300] * rounds, [50] * rounds)


def test_noisy_rounds_are_taken_again_and_the_steadiest_try_counts(monkeypatch):
    monkeypatch.setattr(timer, "time_on_gpu", lambda turns: [turn() for turn in turns])

    def taken(*tries):
        times = (time for each in tries for time in (1, *each))  # after a first round that does not count
        return take_turns([lambda: next(times)], Method("test", 3, 0, 0, tries=3), True)[0]

    assert taken([10, 50, 90], [10, 11, 10]) == [10, 11, 10]
    assert taken([10, 50, 90], [20, 30, 40], [10, 50, 70]) == [20, 30, 40]


def test_all_contenders_get_the_same_seeded_data_in_copies_that_fill_the_cache_three_times():
    problem = wb.Problem(1, 2048, 4096, "fp32", device="cpu")
    first, second = OpHarness(problem), OpHarness(problem)
    assert torch.equal(first.args.weight, second.args.weight)
    assert first.args.weight.unique().numel() > first.args.weight.numel() / 2
    held = {tensor.data_ptr(): tensor.nbytes for tensors, _ in first.copies for tensor in tensors}
    assert first.cold
    assert sum(held.values()) >= 3 * first.machine.cache_bytes
    assert not OpHarness(wb.Problem(1, 1, 1, device="cpu")).cold
