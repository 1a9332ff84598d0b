"""Sampling in one launch, with no sort. A row's threads find the cuts of top-k and top-p by bisection.

Each step is a pass over logits that stay in L1, and a reduction. A greedy token takes one such step.

blocks    of the cluster that shares a row (sm_90 onward)
threads   of a block
"""

from pathlib import Path

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Space, kernel
from workbench.ops.sample import SampleArgs

from ..common.operands import HEADERS, grid, require

FUNCTION = CudaFunction(Path(__file__).with_suffix(".cu"), "sample", HEADERS)
LARGEST_VOCABULARY = 2**24  # fp32 holds top_k


def _clusters(machine: Machine) -> tuple[int, ...]:
    return (8, 4, 2, 1) if machine.arch >= 90 else (1,)


def _space(problem: Problem, machine: Machine) -> Space:
    blocks = sorted(_clusters(machine), key=lambda each: each > 1 and each * problem.m > machine.sms)
    return Space(blocks=blocks, threads=[1024, 512])


def _declines(problem: Problem, machine: Machine) -> str:
    return f"a vocabulary may have at most {LARGEST_VOCABULARY:,} tokens" if problem.n > LARGEST_VOCABULARY else ""


@kernel("sample", _space, archs=range(75, 1000), needs="a GPU of sm_75 or later", priority=10, declines=_declines)
def cuda_sampler(problem: Problem, args: SampleArgs, config: Config) -> list[Launch]:
    require(config, blocks=_clusters(args.machine), threads=(128, 256, 512, 1024))
    params = {name: value for name, value in args._asdict().items() if name != "machine"} | {"n": problem.n}
    macros, overlap = {"BLOCKS": config.blocks, "THREADS": config.threads}, args.machine.arch >= 90
    return [
        Launch(FUNCTION, grid(problem.m * config.blocks), (params,), macros, threads=config.threads, overlap=overlap)
    ]
