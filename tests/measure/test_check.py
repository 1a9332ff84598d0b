"""The check must be able to fail, and the timer must treat contenders alike."""

import pytest
import torch

import workbench as wb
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
