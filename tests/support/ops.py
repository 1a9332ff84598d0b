"""Runs one kernel on any op's own inputs, in awkward layouts and between guard bands."""

import math

import torch

from workbench.backends.plan import Plan, stand_in
from workbench.core.machine import machine_of
from workbench.ops import OPS

from .cases import laid_out

GUARD = 0x5A


def space_of(problem, kernel):
    return list(kernel.space(problem, machine_of(problem.device)))


def _laid_out(tensor, layout):
    return laid_out(tensor, layout, math.nan if tensor.is_floating_point() else 77)[0]


def _poisoned(like):
    """Every byte is 0xFF, which is NaN in any floating format."""
    view, buffer = laid_out(like.new_full((like.nbytes,), 0xFF, dtype=torch.uint8), "plain", GUARD)
    return view.view(like.dtype).view(like.shape), buffer


def check_op(problem, kernel, config=None, layouts=None, repeats=1, prepare=None):
    """The tolerance is the op's own. `prepare` may change the inputs. Returns the arguments, with outputs filled."""
    op, machine = OPS[problem.op], machine_of(problem.device)
    args = op.inputs(problem, machine, problem.device, seed=problem.m + problem.n)
    if prepare:
        prepare(args)
    given = {name: tensor for name, tensor in args._asdict().items() if isinstance(tensor, torch.Tensor)}
    given |= {name: _laid_out(given[name], layout) for name, layout in (layouts or {}).items() if name in given}
    guarded = {name: _poisoned(given[name]) for name in op.outputs(problem)}
    given |= {name: view for name, (view, _) in guarded.items()}
    args, stand_ins = args._replace(**given), {name: stand_in(tensor) for name, tensor in given.items()}
    expected, tensors = op.expected(problem, args), list(given.values())
    launches = kernel.launches(problem, args._replace(**stand_ins), config or space_of(problem, kernel)[0])
    plan, results = Plan(launches, list(stand_ins.values()), machine, tensors[0].device), []
    for _ in range(1 if kernel.name.startswith("interpreted") else repeats):  # which has no races to show
        plan.run(tensors, [tensor.data_ptr() for tensor in tensors])
        results.append({name: given[name].clone() for name in guarded})
    assert not (fault := expected.judge(args)[1]), fault
    assert all(
        torch.equal(each.view(torch.uint8), given[name].view(torch.uint8))
        for one in results
        for name, each in one.items()
    )
    for view, buffer in guarded.values():
        view.view(torch.uint8).fill_(GUARD)
        assert (buffer == GUARD).all(), "it wrote outside its output"
    return args._replace(**results[0])


def plain_attention(q, k, v, causal, scale, window=None):
    """In float64, written apart from the op's reference."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    m, n = q.shape[2], k.shape[2]
    seen = torch.ones(m, n, dtype=torch.bool, device=q.device).tril(n - m if causal else n)
    seen = seen.triu(n - m - window + 1) if window else seen
    return ((q.double() @ k.mT * scale).masked_fill(~seen, -1e300).softmax(-1) * seen) @ v
