"""Attention's forward pass in fp32 on the CPU, with a running softmax. Threads take tiles of queries in turn."""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, Launch, Problem, kernel
from workbench.core.kernel import CPU
from workbench.ops.attention import AttentionArgs, window_of

from .isa import vector_function, widest
from .sources import described


@kernel("attention", formats=("fp32",), archs=(CPU,), needs="the CPU", declines=lambda problem, machine: lack())
def cpu_attention(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    function, (m, n, size) = vector_function("attention", widest(args.machine), {}, {}, "attention.h"), problem.mnk
    seen = n - m if problem.option("causal") else n, window_of(problem) or 2 * (m + n)
    sizes = *args.q.shape[:2], problem.option("group"), m, n, size, *seen
    return [Launch(function, (), (*described(args.q, args.k, args.v, args.out), args.log_sums, args.scale, *sizes))]
