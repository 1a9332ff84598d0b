"""The cache's two ops on the CPU. Threads share the tokens to fill it, and the heads of queries to decode."""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.core.kernel import CPU
from workbench.ops.cached_attention import SIGNATURES, CacheArgs, key_heads

from .isa import vector_function, widest
from .sources import TYPES, described

LARGEST_HEAD = 4096  # heads lie on the stack


def _declines(problem: Problem, machine: Machine) -> str:
    return f"a head's size may be at most {LARGEST_HEAD}" if problem.k > LARGEST_HEAD else lack()


@kernel(tuple(SIGNATURES), archs=(CPU,), needs="the CPU", declines=_declines)
def cpu_cached_attention(problem: Problem, args: CacheArgs, config: Config) -> list[Launch]:
    numbers, types = {"SIZE": problem.k, "SCALED": bool(problem.option("cache"))}, {"ELEMENT": TYPES[args.qkv.dtype]}
    function = vector_function("cached_attention", widest(args.machine), numbers, types, "norm.h", "cached_attention.h")
    tensors = (
        args.qkv,
        args.out,
        args.keys,
        args.key_scales,
        args.values,
        args.value_scales,
        args.rotary,
        args.positions,
    )
    window = 0 if args.positions is None else problem.option("window")
    sizes = *args.qkv.shape[:2], problem.m, key_heads(problem), args.keys.stride(1) // problem.k, window
    weights = *described(args.q_weight, args.k_weight), args.sinks
    return [Launch(function, (), (*tensors, *weights, args.eps, args.scale, *sizes))]
