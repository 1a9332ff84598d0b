"""What else multiplies by quantized weights on a GPU. Each converts the weight to its own form beforehand, untimed.

Humming is optional. Where neither int4 kernel applies, the peer is cuBLAS on the weight in x's dtype.
"""

import json
from importlib.util import find_spec
from typing import Any

import torch

from workbench.backends.torch_private import int4pack_mm, to_int4pack
from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.core.problem import PRODUCTS
from workbench.formats import DTYPES, parse
from workbench.ops.linear import LinearArgs, x_values

from ..weight_only.operands import WEIGHTS
from .integer_weights import Call, dense_product, int4_affine, not_in_groups, unsigned, with_epilogue
from .pytorch import by_definition

TORCH_MOST_ROWS = 64  # its time grows in step with M, and by here is several times cuBLAS's
TRAITS: dict[str, Any] = {
    "formats": (*DTYPES, *WEIGHTS),
    "any_integers": True,
    "archs": range(80, 1000),
    "needs": "a GPU of sm_80 or later",
    "peer": True,
}


def _dense(problem: Problem, args: LinearArgs) -> Call:
    return dense_product(problem, args, args.x.dtype)


def _not_weight_only(problem: Problem, machine: Machine) -> str:
    return "" if problem.weight_only else "it is timed for unquantized x and a quantized weight"


@kernel(PRODUCTS, declines=_not_weight_only, bare=_dense, priority=-15, **TRAITS)
def cublas_unquantized(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(by_definition, (), (problem, args))]


def _not_plain_int4(problem: Problem, machine: Machine) -> str:
    fits = problem.x == problem.out and problem.x in ("bf16", "fp16") and problem.n % 128 == problem.k % 128 == 0
    return not_in_groups(problem, (4,)) or ("" if fits else "it is timed in 16 bits, for N and K in multiples of 128")


def _int4(problem: Problem, args: LinearArgs) -> Call:
    codes, scales, zeros = unsigned(problem, args)
    packed = to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    x, group = x_values(problem, args, torch.bfloat16).contiguous(), parse(problem.weight).block_cols
    affine = int4_affine(scales, zeros)
    return lambda: int4pack_mm(x, packed, group, affine)


def _whole_int4(problem: Problem, args: LinearArgs) -> None:
    with_epilogue(_int4, problem, args)


def _int4_declines(problem: Problem, machine: Machine) -> str:
    fits = problem.x == "bf16" and problem.m <= TORCH_MOST_ROWS
    return _not_plain_int4(problem, machine) or ("" if fits else f"it is timed in bf16, up to M = {TORCH_MOST_ROWS}")


@kernel("linear", declines=_int4_declines, bare=_int4, priority=-10, **TRAITS)
def torch_int4_cuda(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_int4, (), (problem, args))]


def humming_layer(problem: Problem, args: LinearArgs) -> Any:
    """Of one weight, or of a stack of experts."""
    from humming.layer import HummingLayer

    (codes, scales, _), dtype = unsigned(problem, args), args.x.dtype
    sizes = {"shape_n": problem.n, "shape_k": problem.k, "num_experts": len(codes) if codes.dim() == 3 else None}
    weight_config = {"dtype": "int4", "group_size": parse(problem.weight).block_cols}
    with args.x.device:
        layer = HummingLayer(**sizes, weight_config=weight_config, torch_dtype=dtype)
    words = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
    layer.load_from_tensors({"weight": words, "weight_scale": scales.to(dtype)})
    # Codes that happen to leave -8 out would be converted to sign and magnitude, for which its kernels are slower.
    layer.weight_schema.convert_symmetric_integer_weight = lambda tensors, **_: (layer.weight_schema, tensors)
    layer.transform()
    return layer


def _humming(problem: Problem, args: LinearArgs) -> Call:
    from humming.tune import get_heuristics_config

    layer = humming_layer(problem, args)
    # Its own choice for this M. Left to itself, it first compiles its choices for every M.
    chosen = json.dumps(get_heuristics_config(layer.humming_config, problem.m))
    x, out = x_values(problem, args, args.x.dtype).contiguous(), args.out.new_empty(args.out.shape)
    return lambda: layer(x, out, tuning_config=chosen)


def _whole_humming(problem: Problem, args: LinearArgs) -> None:
    with_epilogue(_humming, problem, args)


def humming_declines(problem: Problem, machine: Machine) -> str:
    if not find_spec("humming"):
        return "humming-kernels is not installed"
    return _not_plain_int4(problem, machine) or (
        "it is timed without zero points" if parse(problem.weight).asym else ""
    )


@kernel("linear", declines=humming_declines, bare=_humming, priority=-10, **TRAITS)
def humming(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_humming, (), (problem, args))]
