"""What a PyTorch user would run for 8-bit products and for quantizing, each at its best. DeepGEMM is optional.

Each peer prepares its operands (padding, the scales' layout, joining gate and up) outside the timed call.
`torch._int_mm` is timed bare, with its int32 output unscaled.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from workbench.backends.torch_private import int_mm, scaled_mm
from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.elements.minifloats import E5M2
from workbench.formats.names import BYTES
from workbench.ops.linear import LinearArgs, activate
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import check_whole_sums

SCALED_MM_BLOCKS = {((0, 0), (0, 0)), ((1, 0), (1, 0)), ((1, 128), (128, 128))}


def _blocks(problem: Problem) -> tuple[tuple[int, int], ...]:
    return tuple((form.block_rows, form.block_cols) for form in (parse(problem.x), parse(problem.weight)))


def _declines(problem: Problem, machine: Machine) -> str:
    x, weight = parse(problem.x), parse(problem.weight)
    plain = problem.batch == 1 and problem.layout == "nt" and not (problem.bias or problem.residual)
    if not plain or problem.n % 16 or problem.k % 16 or problem.out not in ("bf16", "fp16"):
        return "torch's 8-bit products are timed for one plain layer, with N and K multiples of 16"
    if x.is_integer:
        lacking = problem.scaled_along_k or problem.gated
        return "torch._int_mm has no scales along K, and no gate" if lacking else check_whole_sums(problem)
    if machine.arch < 89 or _blocks(problem) not in SCALED_MM_BLOCKS or x.element is weight.element is E5M2:
        return f"torch._scaled_mm does not multiply {x.name} by {weight.name} here"
    if problem.scaled_along_k and (
        machine.arch != 90 or problem.k % 512 or problem.n % 128 or problem.accumulate == "fast"
    ):
        return "torch._scaled_mm takes block scales on sm_90, for whole blocks"
    return (
        "torch._scaled_mm takes row scales with an e4m3 weight" if not x.per_tensor and weight.element is E5M2 else ""
    )


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialized for each shape."""
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit
    return torch.compile(function, dynamic=False, fullgraph=True)


def _gate(both: torch.Tensor, gate_factor: Any, up_factor: Any, activation: str | None) -> torch.Tensor:
    gate, up = both.float().chunk(2, -1)
    return (activate(gate * gate_factor, activation) * up * up_factor).to(both.dtype)


def _pad_rows(matrix: torch.Tensor, rows: int) -> torch.Tensor:
    return F.pad(matrix.contiguous().view(torch.uint8), (0, 0, 0, rows - len(matrix))).view(matrix.dtype)


def _product(problem: Problem, args: LinearArgs) -> Callable[[], torch.Tensor]:
    x, weight, x_scales, scales, m = args.x, args.weight, args.x_scales, args.weight_scales, problem.m
    assert x_scales is not None
    assert scales is not None
    if parse(problem.x).is_integer:
        x = _pad_rows(x, max(m, 32))
        sums = x.new_empty((len(x), problem.n), dtype=torch.int32)
        return lambda: int_mm.out(x, weight.T, out=sums)

    factors: tuple[Any, Any] = 1.0, 1.0
    if args.up is not None and args.up_scales is not None:
        weight = torch.cat([weight.view(torch.uint8), args.up.view(torch.uint8)]).view(weight.dtype)
        if parse(problem.weight).per_tensor:
            factors = 1.0, args.up_scales / scales
        else:
            scales = torch.cat([scales, args.up_scales])
    if problem.scaled_along_k:
        x = _pad_rows(x, m + -m % 4)
        x_scales = _pad_rows(x_scales, len(x)).T.contiguous().T
    elif parse(problem.x).per_tensor:
        x_scales, scales = x_scales[:1], scales[:1]
    out = args.out.new_empty((len(x), len(weight)))
    options = {"out_dtype": out.dtype, "use_fast_accum": problem.accumulate == "fast", "out": out}

    def call() -> torch.Tensor:
        scaled_mm.out(x, weight.T, x_scales, scales.T, **options)
        return _compiled(_gate)(out, *factors, args.activation) if problem.gated else out

    return call


def _whole_product(problem: Problem, args: LinearArgs) -> None:
    result = _product(problem, args)()[: problem.m]
    if result.dtype == torch.int32 and args.x_scales is not None and args.weight_scales is not None:
        result = result * args.x_scales * args.weight_scales.T
    args.out.copy_(result if problem.gated else activate(result, args.activation))


@kernel(
    PRODUCTS,
    formats=BYTES,
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
    priority=-10,
    peer=True,
    declines=_declines,
    bare=_product,
)
def torch_8bit(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_product, (), (problem, args))]


def _deep_gemm_declines(problem: Problem, machine: Machine) -> str:
    if not find_spec("deep_gemm"):
        return "DeepGEMM is not installed"
    fits = (problem.x, problem.weight, problem.out) == ("e4m3/g128", "e4m3/128x128", "bf16") and not problem.activation
    return _declines(problem, machine) or ("" if fits else "it is timed for e4m3/g128 by e4m3/128x128, to bf16")


def _by_deep_gemm(problem: Problem, args: LinearArgs) -> Callable[[], object]:
    import deep_gemm
    from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor

    x, weight = (args.x, get_mn_major_tma_aligned_tensor(args.x_scales)), (args.weight, args.weight_scales)
    return partial(deep_gemm.fp8_gemm_nt, x, weight, args.out, compiled_dims="nk")


def _whole_deep_gemm(problem: Problem, args: LinearArgs) -> None:
    _by_deep_gemm(problem, args)()


@kernel(
    "linear",
    formats=BYTES,
    archs=(90,),
    needs="an sm_90 GPU",
    priority=-10,
    peer=True,
    declines=_deep_gemm_declines,
    bare=_by_deep_gemm,
)
def deep_gemm_linear(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_deep_gemm, (), (problem, args))]


def _quantize(x: torch.Tensor, width: int, dtype: torch.dtype, largest: float) -> tuple[torch.Tensor, torch.Tensor]:
    """A `width` of 0 is one scale in all."""
    groups = x.float().unflatten(-1, (-1, width)) if width else x.float()
    scales = (groups.abs().amax(-1, keepdim=True) if width else groups.abs().amax()).clamp_min(1e-30) / largest
    scaled = (groups / scales).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype).reshape(x.shape), scales


def _quantizer(problem: Problem, args: ScalingArgs) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    form = format_of(problem)
    width = 0 if form.per_tensor else form.block_cols or problem.k
    kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        # Held on to, so that each copy of the input writes to an output of its own, as ours do.
        kept[:] = [_compiled(_quantize)(args.x, width, form.dtype, form.largest)]
        return kept[0]

    return call


def _whole_quantizer(problem: Problem, args: ScalingArgs) -> None:
    codes, scales = _quantizer(problem, args)()
    args.out.copy_(codes)
    args.scales.copy_(scales.reshape(args.scales.shape))


def _quantizer_declines(problem: Problem, machine: Machine) -> str:
    form = format_of(problem)
    whole_groups = form.block_rows == 1 and problem.k % (form.block_cols or 1) == 0
    return "" if whole_groups or form.per_tensor else "it is written for tensors, rows and whole groups"


@kernel(
    "quantize",
    formats=BYTES,
    archs=range(89, 1000),
    needs="a GPU of sm_89 or later",
    priority=-10,
    peer=True,
    declines=_quantizer_declines,
    bare=_quantizer,
)
def torch_compile(problem: Problem, args: ScalingArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_quantizer, (), (problem, args))]
