"""RMSNorm on the CPU. Its output is not quantized: `cpu_quantizer` follows it."""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, Launch, Problem, kernel
from workbench.core.kernel import CPU
from workbench.ops.rms_norm import NormArgs

from .isa import vector_function, widest
from .sources import described


@kernel("rms_norm", archs=(CPU,), needs="the CPU", declines=lambda problem, machine: lack())
def cpu_rms_norm(problem: Problem, args: NormArgs, config: Config) -> list[Launch]:
    function = vector_function("rms_norm", widest(args.machine), {}, {}, "norm.h", "rms_norm.h")
    tensors = described(args.x, args.residual, args.weight, args.out, args.total)
    return [Launch(function, (), (*tensors, args.eps, problem.m, problem.k))]
