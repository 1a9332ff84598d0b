"""Decoding's attention on Hopper, in one launch: norms, rotation, the cache's new row, and the softmax.

A cluster takes one head of keys and values, with the query heads that share it. Its warps take tiles of 16 tokens in
turn, up to a position that they read on the device, so one captured launch serves every length. Each loads its first
tile while the projection still runs. The blocks add up through each other's shared memory.

splits   the blocks of a cluster
warps    of a block
ahead    tiles that each warp fetches into L2, beyond the one in its registers
"""

import math
from pathlib import Path

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Refusal, Space, Tiling, cdiv, kernel
from workbench.ops.cached_attention import CacheArgs, key_heads, traffic

from ..common.operands import HEADERS, grid, require

FUNCTION = CudaFunction(Path(__file__).with_suffix(".cu"), "decode_attention", HEADERS)
SPLITS = (1, 2, 4, 8)
MOST_HEADS = 8  # of a group: mma's narrow axis


def _declines(problem: Problem, machine: Machine) -> str:
    fits = problem.k in (64, 128) and problem.option("group") <= MOST_HEADS
    return "" if fits else f"cuda_decode_attention takes heads of 64 or 128, in groups of up to {MOST_HEADS}"


def space(problem: Problem, machine: Machine) -> Space:
    """By default, the most blocks that run at once. Where two share an SM, enough is in flight without prefetching."""
    units = problem.batch * key_heads(problem)
    splits = sorted(SPLITS, key=lambda each: (each * units > 2 * machine.sms, abs(each * units - 2 * machine.sms)))
    return Space(splits=splits[:3], warps=[8, 16, 4], ahead=[0, 1] if splits[0] * units > machine.sms else [1, 0])


@kernel(
    "decode_attention",
    space,
    formats=("bf16", "fp16"),
    archs=(90,),
    needs="an sm_90 GPU",
    priority=30,
    declines=_declines,
)
def cuda_decode_attention(problem: Problem, args: CacheArgs, config: Config) -> list[Launch]:
    require(config, splits=SPLITS, warps=(4, 8, 16), ahead=range(17))
    group, size, threads = problem.option("group"), problem.k, 32 * config.warps
    if group * size > 4 * threads:
        raise Refusal(f"{group} heads of {size} need {group * size // 128} warps or more")
    states = config.warps * group + cdiv(group, config.splits) * config.splits
    shared_bytes = 2 * (group + 2) * size + states * (16 + 4 * size) + 16
    params = {name: value for name, value in args._asdict().items() if name not in ("machine", "scale")}
    params |= {"length": problem.n, "key_heads": key_heads(problem), "window": problem.option("window")}
    params["factor"] = args.scale * math.log2(math.e)
    macros = {knob.upper(): value for knob, value in config.items()} | {
        "ELEMENT": problem.x,
        "CACHED": problem.option("cache") or problem.x,
        "SIZE": size,
        "GROUP": group,
        "NORMED": problem.option("normed"),
        "SINKS": problem.option("sinks"),
        "PER_SM": 16 // config.warps,  # in registers: the products before and after need the other half
        "SHARED_BYTES": shared_bytes,
    }
    blocks = problem.batch * key_heads(problem) * config.splits
    tiling = Tiling(blocks, 1 - group / MOST_HEADS, traffic(problem))
    return [
        Launch(
            FUNCTION,
            grid(blocks),
            (params,),
            macros,
            threads=threads,
            shared_bytes=shared_bytes,
            overlap=True,
            tiling=tiling,
        )
    ]
