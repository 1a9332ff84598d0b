"""A router's choice on the CPU. Threads share the tokens."""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, Launch, Problem, kernel
from workbench.core.kernel import CPU
from workbench.ops.route import RouteArgs

from .isa import vector_function, widest


@kernel("route", archs=(CPU,), needs="the CPU", declines=lambda problem, machine: lack())
def cpu_router(problem: Problem, args: RouteArgs, config: Config) -> list[Launch]:
    function = vector_function("choose_experts", widest(args.machine), {}, {}, "router.h")
    sizes = problem.m, problem.n, problem.option("chosen"), int(problem.option("normalized"))
    return [Launch(function, (), (args.logits, args.out, args.ids, *sizes))]
