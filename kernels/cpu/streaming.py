"""Decoding on the CPU: one or two rows of float x by 4 or 2-bit weights, with AVX-512. Nothing is transposed or staged.

cols       the outputs that a thread sums at once
task_cols  the outputs that go through the epilogue together; threads get whole tasks
prefetch   the bytes ahead that the weight is fetched; 0 for none
threads    the most that work; 0 for all of torch's
"""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, CppFunction, Launch, Machine, Problem, Refusal, Space, kernel
from workbench.core.kernel import CPU, TABLES
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.packing import UNIT
from workbench.ops.linear import LinearArgs

from ..common.operands import four_axes, require
from .isa import AVX512, supported
from .product import ALL_THREADS
from .sources import ACTIVATION_CODES, TYPES, constants, described, header, levels, weights_of

MOST_ROWS = 2


def _declines(problem: Problem, machine: Machine) -> str:
    if AVX512.vector_bits not in supported(machine):
        return f"cpu_streaming needs {AVX512.name}"
    if not problem.weight_only or parse(problem.weight).block_cols % UNIT or parse(problem.out).quantized:
        return f"cpu_streaming takes float x and out, and weights whose groups are a multiple of {UNIT}"
    if parse(problem.weight).bits not in (2, 4):
        return "cpu_streaming takes codes of 4 or 2 bits"
    return (
        f"cpu_streaming takes up to {MOST_ROWS} rows, in no batch"
        if problem.m > MOST_ROWS or problem.batch > 1
        else lack()
    )


def _space(problem: Problem, machine: Machine) -> Space:
    threads = [0, *[machine.sms // 2] * (machine.sms > 1)]
    return Space(threads=threads, task_cols=32, cols=[4, 2], prefetch=[4096, 2048, 16384])


@kernel(
    PRODUCTS,
    _space,
    formats=("fp32", "fp16", "bf16", "int4", "int2", TABLES),
    any_integers=True,
    archs=(CPU,),
    needs="the CPU",
    priority=20,
    declines=_declines,
)
def cpu_streaming(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    require(config, cols=(1, 2, 4), task_cols=range(4, 257, 4), prefetch=range(2**16), threads=range(1025))
    a, weight = four_axes(args), parse(problem.weight)
    assert a.weight_scales is not None
    if any(each is not None and each.stride(-1) != 1 for each in (a.weight, a.up)):
        raise Refusal("cpu_streaming needs each row's codes side by side")
    if a.up_scales is not None and a.up_scales.dtype != a.weight_scales.dtype:
        raise Refusal("cpu_streaming needs the scales of gate and up in one dtype")
    numbers = {
        "BITS": weight.bits,
        "BY_TABLE": weight.by_table,
        "ASYM": weight.asym,
        "GROUP_UNITS": weight.block_cols // UNIT,
        "WEIGHT_BLOCK_ROWS": weight.block_rows or 1,  # one scale in all has a stride of 0
        "ROWS": problem.m,
        "COLS": config.cols,
        "PREFETCH": config.prefetch,
    }
    tensors = described(a.x, *weights_of(a), a.out, a.residual)
    chosen = constants(numbers, {"SCALE_TYPE": TYPES[a.weight_scales.dtype]}) + levels(weight)
    parts = header("numbers.h"), header("intrinsics.h"), chosen, header("epilogue.h"), header("streaming.h")
    sizes = problem.n, problem.k, config.task_cols, config.threads or ALL_THREADS
    values = *tensors, a.order, a.alpha, a.beta, ACTIVATION_CODES.index(a.activation), *sizes
    return [Launch(CppFunction("streaming", "\n".join(parts), AVX512.flags, joins_team=True), (), values)]
