"""Sampling on the CPU. As on the GPU, the cuts of top-k and top-p are found by bisection, with no sort."""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, Launch, Problem, kernel
from workbench.core.kernel import CPU
from workbench.ops.sample import SampleArgs

from .isa import vector_function, widest


@kernel("sample", archs=(CPU,), needs="the CPU", declines=lambda problem, machine: lack())
def cpu_sampler(problem: Problem, args: SampleArgs, config: Config) -> list[Launch]:
    function = vector_function("sample", widest(args.machine), {}, {}, "sampler.h")
    return [
        Launch(function, (), (args.logits, args.settings, args.seed, args.positions, args.out, problem.m, problem.n))
    ]
