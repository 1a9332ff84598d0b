"""Quantizes to integers on the CPU, per row or in groups of any length, and packs, in one pass over each row."""

from functools import cache

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, CppFunction, Launch, Machine, Problem, Refusal, kernel
from workbench.core.kernel import CPU
from workbench.formats import packing
from workbench.formats.names import INTEGERS
from workbench.formats.reference import CEILINGS
from workbench.ops.quantize import ScalingArgs, format_of

from ..quantize.shared import with_batch_axes
from .codes import unit_functions
from .isa import widest
from .sources import described, header


def _declines(problem: Problem, machine: Machine) -> str:
    return "cpu_quantizer takes scales per row, or in groups" if format_of(problem).block_rows != 1 else lack()


@cache
def _function(bits: int, asym: bool, span: tuple[float, float], flags: tuple[str, ...]) -> CppFunction:
    mode = f"constexpr bool ASYM = {int(asym)}; constexpr float ABOVE = {span[0]}, BELOW = {span[1]};"
    source = "\n".join([header("numbers.h"), mode, unit_functions(bits, packing.lanes), header("quantizer.h")])
    flags += ("-ffp-contract=off",)  # a fused step would round otherwise
    return CppFunction("quantize", source, flags, joins_team=True)


@kernel("quantize", formats=INTEGERS, any_integers=True, archs=(CPU,), needs="the CPU", declines=_declines)
def cpu_quantizer(problem: Problem, args: ScalingArgs, config: Config) -> list[Launch]:
    args, form = with_batch_axes(args), format_of(problem)
    if args.out.shape[-1] > 1 and args.out.stride(-1) != 1:
        raise Refusal("cpu_quantizer writes contiguous rows")
    tensors = described(args.x, args.out, args.scales, args.zeros, args.given)
    values = *tensors, args.options.floor, CEILINGS[args.x.dtype], *args.x.shape, form.block_cols or problem.k
    return [Launch(_function(form.bits, form.asym, form.element.span(), widest(args.machine).flags), (), values)]
