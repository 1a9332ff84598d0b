"""Whole layers of experts, around others' grouped products. Humming and DeepGEMM are optional.

Where neither applies, the peer is `torch._grouped_mm` on the weights in bf16.
"""

import json
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from workbench.backends.torch_private import grouped_mm
from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.formats import parse
from workbench.ops import grouped_linear, linear, moe
from workbench.ops.moe import MoeArgs

from .routing import Padded, adder, input_rows
from .weight_only import TRAITS, humming_choice, humming_declines, humming_layer

ON_HOPPER: dict[str, Any] = TRAITS | {"archs": (90,), "needs": "an sm_90 GPU"}
STACKS = ("gate_up", "down")
Layer = Callable[[], None]


def _not_plain(problem: Problem, machine: Machine) -> str:
    fits = (
        problem.out == "bf16"
        and problem.activation == "silu"
        and not problem.bias
        and problem.n % 8 == problem.k % 8 == 0
    )
    return "" if fits else "it is timed in bf16, with SwiGLU, no bias, and sizes in multiples of 8"


def _once(name: str, problem: Problem, args: MoeArgs) -> None:
    {"torch": _by_torch, "humming": _by_humming, "deep_gemm": _by_deep_gemm}[name](problem, args)()


def _in_bf16(problem: Problem, args: MoeArgs, name: str) -> torch.Tensor:
    given = moe.grouped_args(args, name, args.x, args.out)
    if not parse(problem.weight).quantized:
        return given.weight
    single = grouped_linear.plain_product(moe.grouped(problem, name, x="bf16"), 1)
    each = (grouped_linear.group_of(given, group, slice(0, 1)) for group in range(problem.batch))
    return torch.stack([linear.operands(single, own, torch.bfloat16)[1] for own in each])


def _by_torch(problem: Problem, args: MoeArgs) -> Layer:
    gate_up, down = (_in_bf16(problem, args, name).mT for name in STACKS)
    add_up = adder(problem, args, rows := Padded(problem, args, 1))

    def layer() -> None:
        rows()
        both = grouped_mm(input_rows(problem, args.x, rows, gated=False)[0], gate_up, rows.ends)
        add_up(grouped_mm(input_rows(problem, both, None, gated=True)[0], down, rows.ends))

    return layer


@kernel(
    "moe",
    declines=_not_plain,
    bare=_by_torch,
    bare_bits=16,
    priority=-15,
    **ON_HOPPER,
)
def torch_grouped_mm(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    return [Launch(_once, (), ("torch", problem, args))]


def _by_humming(problem: Problem, args: MoeArgs) -> Layer:
    slots, compute = moe.slots(problem), json.dumps({"gemm_type": "indexed"})
    layers = [
        humming_layer(moe.grouped(problem, name), moe.grouped_args(args, name, args.x, args.out)) for name in STACKS
    ]
    configs = [humming_choice(each, slots, args.machine, "indexed") for each in layers]
    tiles = [each["block_shape"][0] for each in configs]
    by_tile, add_up = {tile: Padded(problem, args, tile) for tile in set(tiles)}, adder(problem, args, None)

    def product(place: int, x: torch.Tensor, rows: Padded) -> Any:
        routing = {"sorted_ids": rows.slots, "expert_ids": rows.owners, "num_tokens_padded": rows.ends[-1:]}
        settings = {"compute_config": compute, "tuning_config": json.dumps(configs[place]), "valid_shape_m": slots}
        return layers[place](x, x.new_empty(slots, layers[place].shape_n), top_k=slots // len(x), **routing, **settings)

    def layer() -> None:
        for each in by_tile.values():
            each()
        inner = input_rows(problem, product(0, args.x, by_tile[tiles[0]]), None, gated=True)[0]
        add_up(product(1, inner, by_tile[tiles[1]]))

    return layer


def _humming_declines(problem: Problem, machine: Machine) -> str:
    if problem.w4a8:
        return "it is timed for unquantized x"
    return _not_plain(problem, machine) or humming_declines(grouped_linear.plain_product(problem, 1), machine)


@kernel("moe", declines=_humming_declines, bare=_by_humming, priority=-10, **TRAITS)
def humming_moe(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    return [Launch(_once, (), ("humming", problem, args))]


def _by_deep_gemm(problem: Problem, args: MoeArgs) -> Layer:
    import deep_gemm

    rows = Padded(problem, args, deep_gemm.get_mk_alignment_for_contiguous_layout(), by_row=True)
    add_up = adder(problem, args, rows)

    def product(name: str, x: Any) -> torch.Tensor:
        weight = getattr(args, name), getattr(args, f"{name}_scales")
        out = args.x.new_empty(len(x[0]), weight[0].shape[1])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, weight, out, rows.owners)
        return out

    def layer() -> None:
        rows()
        both = product("gate_up", input_rows(problem, args.x, rows, gated=False, fp8=True))
        add_up(product("down", input_rows(problem, both, rows, gated=True, fp8=True)))

    return layer


def _deep_gemm_declines(problem: Problem, machine: Machine) -> str:
    if not find_spec("deep_gemm"):
        return "DeepGEMM is not installed"
    fits = (problem.x, problem.weight) == ("e4m3/g128", "e4m3/128x128") and problem.k % 128 == 0
    return _not_plain(problem, machine) or ("" if fits else "it takes e4m3/g128 by e4m3/128x128, in whole blocks")


@kernel(
    "moe",
    declines=_deep_gemm_declines,
    bare=_by_deep_gemm,
    priority=-10,
    **ON_HOPPER,
)
def deep_gemm(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    return [Launch(_once, (), ("deep_gemm", problem, args))]
