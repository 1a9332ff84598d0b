"""torch's fused attention, by its flash and cuDNN back ends. The backward pass is timed without its forward one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.ops.attention import GRADIENTS, AttentionArgs, window_of

Call = Callable[[], Any]


def _prepared(backend: SDPBackend, problem: Problem, args: AttentionArgs) -> Call:
    q, k, v = [each.detach().requires_grad_(problem.op != "attention") for each in (args.q, args.k, args.v)]
    options = {"is_causal": problem.option("causal") and problem.m > 1, "enable_gqa": problem.option("group") > 1}
    if window := window_of(problem):
        shift, every = problem.n - problem.m, q.new_ones(problem.m, problem.n, dtype=torch.bool)
        options |= {"is_causal": False, "attn_mask": every.tril(shift).triu(shift - window + 1)}

    def forward() -> Any:
        with sdpa_kernel(backend), torch.enable_grad():
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=args.scale, **options)

    if problem.op == "attention":
        return forward
    # Called directly, the node runs in this thread, and keeps what it saved.
    out = forward()
    return torch.no_grad()(lambda: out.grad_fn(args.out_gradient))


def _whole(backend: SDPBackend, problem: Problem, args: AttentionArgs) -> None:
    found = _prepared(backend, problem, args)()
    for name, result in [("out", found)] if problem.op == "attention" else zip(GRADIENTS, found, strict=False):
        getattr(args, name).copy_(result)


def _declines(problem: Problem, machine: Machine) -> str:
    if problem.option("causal") and problem.m not in (1, problem.n):
        return "torch aligns a causal mask with the first key, not the last"
    return "it is timed for head sizes that are a multiple of 8" if problem.k % 8 else ""


def _flash_declines(problem: Problem, machine: Machine) -> str:
    return "torch gives it no window" if window_of(problem) else _declines(problem, machine)


def _cudnn_declines(problem: Problem, machine: Machine) -> str:
    return "cuDNN takes no single key" if problem.n == 1 else _declines(problem, machine)


OPS = "attention", "attention_backward"
TRAITS: dict[str, Any] = {
    "formats": ("bf16", "fp16"),
    "archs": range(80, 1000),
    "needs": "a GPU of sm_80 or later",
    "priority": -10,
    "peer": True,
}


@kernel(OPS, bare=partial(_prepared, SDPBackend.FLASH_ATTENTION), declines=_flash_declines, **TRAITS)
def torch_flash(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    return [Launch(_whole, (), (SDPBackend.FLASH_ATTENTION, problem, args))]


@kernel(OPS, bare=partial(_prepared, SDPBackend.CUDNN_ATTENTION), declines=_cudnn_declines, **TRAITS)
def cudnn(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    return [Launch(_whole, (), (SDPBackend.CUDNN_ATTENTION, problem, args))]
