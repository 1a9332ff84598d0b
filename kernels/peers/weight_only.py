"""What else multiplies by quantized weights on a GPU. Each converts the weight to its own form beforehand, untimed.

Humming is optional. Where neither 4-bit kernel applies, the peer is cuBLAS on the weight in x's dtype, or in bf16.
"""

import json
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from workbench.backends.torch_private import int4pack_mm, to_int4pack
from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.core.kernel import W4A8
from workbench.core.problem import PRODUCTS
from workbench.formats import DTYPES, parse
from workbench.ops.linear import LinearArgs, x_values

from ..weight_only.operands import WEIGHTS
from .integer_weights import Call, dense_product, int4_affine, not_in_groups, unsigned, with_epilogue
from .pytorch import by_definition

TORCH_MOST_ROWS = 64  # its time grows in step with M, and by here is several times cuBLAS's
HUMMING_FP4 = {
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
HUMMING_X = {"e4m3/row": "float8e4m3", "int8/row": "int8"}
TRAITS: dict[str, Any] = {
    "formats": (*DTYPES, *WEIGHTS, W4A8),
    "any_integers": True,
    "archs": range(80, 1000),
    "needs": "a GPU of sm_80 or later",
    "peer": True,
}


def _dense(problem: Problem, args: LinearArgs) -> Call:
    return dense_product(problem, args, torch.bfloat16 if problem.w4a8 else args.x.dtype)


def _not_weight_only(problem: Problem, machine: Machine) -> str:
    return "" if problem.weight_only or problem.w4a8 else "it is timed for a quantized weight by a wider x"


@kernel(PRODUCTS, declines=_not_weight_only, bare=_dense, priority=-15, **TRAITS)
def cublas_unquantized(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(by_definition, (), (problem, args))]


def _not_plain(problem: Problem) -> str:
    fits = problem.out in ("bf16", "fp16") and problem.n % 128 == problem.k % 128 == 0 and problem.batch == 1
    return "" if fits else "it is timed for one layer in 16 bits, with N and K in multiples of 128"


def _not_int4(problem: Problem) -> str:
    return not_in_groups(problem, (4,)) or ("" if parse(problem.weight).has_float_scales else "it takes float scales")


def _int4(problem: Problem, args: LinearArgs) -> Call:
    codes, scales, zeros = unsigned(problem, args)
    packed = to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    x, group = x_values(problem, args, torch.bfloat16).contiguous(), parse(problem.weight).block_cols
    affine = int4_affine(scales, zeros)
    return lambda: int4pack_mm(x, packed, group, affine)


def _whole_int4(problem: Problem, args: LinearArgs) -> None:
    with_epilogue(_int4, problem, args)


def _int4_declines(problem: Problem, machine: Machine) -> str:
    fits = problem.x == problem.out == "bf16" and problem.m <= TORCH_MOST_ROWS
    reason = "" if fits else f"it is timed in bf16, up to M = {TORCH_MOST_ROWS}"
    return _not_int4(problem) or _not_plain(problem) or reason


@kernel("linear", declines=_int4_declines, bare=_int4, priority=-10, **TRAITS)
def torch_int4_cuda(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_int4, (), (problem, args))]


def humming_layer(problem: Problem, args: LinearArgs) -> Any:
    """Of one weight, or of a stack of experts."""
    from humming.layer import HummingLayer

    codes, dtype, scales = unsigned(problem, args)[0], args.out.dtype, args.weight_scales
    assert scales is not None
    sizes = {"shape_n": problem.n, "shape_k": problem.k, "num_experts": len(codes) if codes.dim() == 3 else None}
    weight_config = HUMMING_FP4.get(problem.weight, {"dtype": "int4"}) | {
        "group_size": parse(problem.weight).block_cols
    }
    input_config = {"dtype": HUMMING_X[problem.x]} if problem.w4a8 else None
    with args.x.device:
        layer = HummingLayer(**sizes, weight_config=weight_config, input_config=input_config, torch_dtype=dtype)
    words = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
    tensors = {"weight": words, "weight_scale": scales if problem.weight in HUMMING_FP4 else scales.to(dtype)}
    layer.load_from_tensors(
        tensors | ({} if (factors := args.weight_factors) is None else {"weight_scale_2": factors[..., 0, :]})
    )
    # Codes that happen to leave -8 out would be converted to sign and magnitude, for which its kernels are slower.
    layer.weight_schema.convert_symmetric_integer_weight = lambda tensors, **_: (layer.weight_schema, tensors)
    layer.transform()
    return layer


def humming_choice(layer: Any, rows: int, machine: Machine, kind: str = "dense") -> Any:
    """Its own for so many rows, on the machine's chip. Left to itself, it first compiles its choices for every M."""
    from humming.config import GemmType
    from humming.tune import get_heuristics_config, heuristics_map

    if not machine.card_arch:
        return get_heuristics_config(layer.humming_config, rows, gemm_type=kind)
    chosen = heuristics_map[machine.arch].get_config(layer.humming_config, rows, gemm_type=GemmType(kind))
    return chosen | {"mma_type": "mma"}


def _humming(problem: Problem, args: LinearArgs) -> Call:
    layer = humming_layer(problem, args)
    chosen = json.dumps(humming_choice(layer, problem.m, args.machine))
    x, out = args.x if args.order is None else args.x[..., args.order], args.out.new_empty(args.out.shape)
    return partial(layer, x.contiguous(), out, input_scale=args.x_scales, tuning_config=chosen)


def _whole_humming(problem: Problem, args: LinearArgs) -> None:
    with_epilogue(_humming, problem, args)


def humming_declines(problem: Problem, machine: Machine) -> str:
    if not find_spec("humming"):
        return "humming-kernels is not installed"
    if problem.w4a8 and machine.card_arch:
        return "for 8-bit x, it packs weights in a layout that only the card's own chip reads"
    if parse(problem.weight).asym or (problem.x != problem.out and not (problem.w4a8 and problem.x in HUMMING_X)):
        return f"it is timed without zero points, for x in the output's dtype, or in {' or '.join(HUMMING_X)}"
    return _not_plain(problem) or ("" if problem.weight in HUMMING_FP4 else _not_int4(problem))


@kernel("linear", declines=humming_declines, bare=_humming, priority=-10, **TRAITS)
def humming(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_humming, (), (problem, args))]
