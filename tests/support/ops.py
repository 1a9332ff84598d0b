"""Runs one kernel on any op's own inputs, in awkward layouts and between guard bands."""

import math

import torch

from workbench.backends.plan import Plan, stand_in
from workbench.core.machine import machine_of
from workbench.ops import OPS

from .cases import SENTINEL, laid_out


def space_of(problem, kernel):
    return list(kernel.space(problem, machine_of(problem.device)))


def check_op(problem, kernel, config=None, layouts=None, repeats=1):
    """The tolerance is the op's own. Returns the arguments, with their outputs filled."""
    op, machine = OPS[problem.op], machine_of(problem.device)
    args = op.inputs(problem, machine, problem.device, seed=problem.m + problem.n)
    given = {name: tensor for name, tensor in args._asdict().items() if isinstance(tensor, torch.Tensor)}
    given |= {name: laid_out(given[name], layout)[0] for name, layout in (layouts or {}).items() if name in given}
    guarded = {
        name: laid_out(torch.full_like(given[name], math.nan), "plain", SENTINEL) for name in op.outputs(problem)
    }
    given |= {name: view for name, (view, _) in guarded.items()}
    args, stand_ins = args._replace(**given), {name: stand_in(tensor) for name, tensor in given.items()}
    expected, tensors = op.expected(problem, args), list(given.values())
    launches = kernel.launches(problem, args._replace(**stand_ins), config or space_of(problem, kernel)[0])
    plan, results = Plan(launches, list(stand_ins.values()), machine, tensors[0].device), []
    for _ in range(repeats):
        plan.run(tensors, [tensor.data_ptr() for tensor in tensors])
        results.append({name: given[name].clone() for name in guarded})
    assert not expected.judge(args)[1], expected.judge(args)[1]
    assert all(torch.equal(result[name], given[name]) for result in results for name in guarded)
    for view, buffer in guarded.values():
        view.fill_(SENTINEL)
        assert (buffer == SENTINEL).all(), "it wrote outside its output"
    return args._replace(**results[0])


def plain_attention(q, k, v, causal, scale):
    """In float64, written apart from the op's reference."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    m, n = q.shape[2], k.shape[2]
    seen = torch.ones(m, n, dtype=torch.bool, device=q.device).tril(n - m if causal else n)
    return ((q.double() @ k.mT * scale).masked_fill(~seen, -1e300).softmax(-1) * seen) @ v
