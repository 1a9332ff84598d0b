"""Decoding on the CPU: a few rows of int8 x by integer weights, or of float x by a model's unquantized weight.

Nothing is transposed. Each thread lays x out as the weight's words lie, and streams its own share of the rows.

cols          the rows of the weight that a thread reads at once, each in a stream of its own
prefetch      the bytes ahead that each stream is fetched; 0 for none
threads       the most that work; 0 for all of torch's
vector_bits   the instruction set, as for `cpu_generated`
"""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, kernel
from workbench.core.kernel import CPU
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.packing import UNIT
from workbench.ops.linear import LinearArgs

from ..common.operands import four_axes, require
from .isa import supported, vector_function
from .product import ALL_THREADS
from .sources import ACTIVATION_CODES, TYPES, described, weights_of

MOST_ROWS = {True: 4, False: 16}  # by whether x is quantized: then `cpu_generated` takes over


def _widths(problem: Problem, machine: Machine) -> list[int]:
    """Of the vectors that a row of codes fills, and that lie within a group or hold whole ones."""
    forms = parse(problem.weight), parse(problem.x)

    def fits(terms: int) -> bool:
        groups = [each.block_cols for each in forms if each.block_cols]
        return problem.k % max(terms, UNIT) == 0 and all(g % UNIT == 0 and 0 in (g % terms, terms % g) for g in groups)

    return [bits for bits in supported(machine) if not forms[0].quantized or fits(bits // forms[0].bits)]


def _declines(problem: Problem, machine: Machine) -> str:
    x, weight = parse(problem.x), parse(problem.weight)
    is_dense = not weight.quantized and bool(problem.options)
    if not (is_dense or (x.quantized and x.block_rows <= 1)) or parse(problem.out).quantized:
        return "cpu_gemv multiplies int8 x, per row or in groups, by integers; and floats by floats for the decoder"
    if problem.m > MOST_ROWS[x.quantized] or problem.batch > 1 or problem.layout != "nt":
        return f"cpu_gemv takes up to {MOST_ROWS[x.quantized]} rows, in no batch, and operands that run along K"
    return lack() if _widths(problem, machine) else f"K is {problem.k}, and no vector's codes divide it and its groups"


def _space(problem: Problem, machine: Machine) -> Space:
    threads, cols = [0, *[machine.sms // 2] * (machine.sms > 1)], [4, 2] if problem.m == 1 else [2, 1]
    return Space(vector_bits=_widths(problem, machine)[:2], threads=threads, cols=cols, prefetch=[512, 1024, 2048])


@kernel(
    PRODUCTS,
    _space,
    formats=("fp32", "fp16", "bf16", "int8", "int4", "int2"),
    any_integers=True,
    takes_options=True,
    archs=(CPU,),
    needs="the CPU",
    priority=20,
    declines=_declines,
)
def cpu_gemv(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    require(config, vector_bits=_widths(problem, args.machine), cols=(1, 2, 4, 8))
    require(config, prefetch=range(2**16), threads=range(1025))
    a, weight, isa = four_axes(args), parse(problem.weight), supported(args.machine)[config.vector_bits]
    parts = a.x, a.weight, a.weight_scales, a.weight_zeros, a.up, a.up_scales, a.up_zeros
    along_k = [each for each in parts if each is not None and each.shape[-1] > 1]
    if a.order is not None or any(each.stride(-1) != 1 for each in along_k):
        raise Refusal("cpu_gemv needs each row's terms and scales side by side, in x's order")
    scales = a.weight if a.weight_scales is None else a.weight_scales
    if a.up_scales is not None and a.up_scales.dtype != scales.dtype:
        raise Refusal("cpu_gemv needs the scales of gate and up in one dtype")
    numbers = {
        "BITS": weight.bits,
        "ASYM": weight.asym,
        "GROUP": weight.block_cols,
        "X_GROUP": parse(problem.x).block_cols,
        "WEIGHT_BLOCK_ROWS": weight.block_rows or 1,  # one scale in all has a stride of 0
        "ROWS": min(problem.m, 4),
        "COLS": config.cols,
        "PREFETCH": config.prefetch,
    }
    types = {"WEIGHT_TYPE": TYPES.get(a.weight.dtype, 0), "SCALE_TYPE": TYPES[scales.dtype]}
    function = vector_function("gemv", isa, numbers, types, "norm.h", "epilogue.h", "gemv.h")
    tensors = described(a.x, a.x_scales, a.norm_weight, *weights_of(a), a.out, a.residual)
    epilogue = a.alpha, a.beta, a.norm_eps, ACTIVATION_CODES.index(a.activation)
    return [
        Launch(function, (), (*tensors, a.counts, *epilogue, *a.out.shape, problem.k, config.threads or ALL_THREADS))
    ]
