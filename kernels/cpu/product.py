"""Float or int8 activations by quantized weights on the CPU, in C++ that is generated for each configuration.

Threads take tasks of `block_n` columns. For each block of K, a tile's rows of the weight are transposed into L1,
so that a vector's lanes are outputs, and nothing is summed across lanes. Float x meets the exact code - zero,
or a table's value, in fp32. int8 x meets the codes in integer dot products. No more of the weight is ever
decoded than one such block.

tile_m, tile_n   the sums held in registers
predecode        decodes each block once, into L1, for all rows of x; otherwise each tile decodes in its registers
unroll           of the loop over K
block_m, block_n, block_k   the cache blocks; the first two are rounded up to whole tiles
prefetch         the cache level that the next task's weights are fetched into; 0 for none
threads          the most that work; 0 for all of torch's
vector_bits      the instruction set: 512 is AVX-512, 256 is AVX2, and 128 runs anywhere
"""

from workbench.backends.cpp.compiler import lack
from workbench.core import Config, CppFunction, Launch, Machine, Problem, cdiv, kernel
from workbench.core.kernel import CPU, TABLES
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.names import INTEGERS
from workbench.formats.packing import UNIT
from workbench.ops.linear import LinearArgs

from ..common.operands import four_axes
from .cache_model import estimate, space
from .generator import generate
from .knobs import checked, design, segment
from .sources import ACTIVATION_CODES, described, weights_of

ALL_THREADS = 2**20
# Left alone, GCC regroups the integer sums and gathers each tile's products first, which spills them.
KEEP_ORDER = ("-fno-tree-reassoc", "-fno-tree-ter")
# The tiles come unrolled, so -O3 would only spend half as long again on the code around them.
QUICK_TO_COMPILE = ("-O2", "-ftree-vectorize")


def _declines(problem: Problem, machine: Machine) -> str:
    x, weight = parse(problem.x), parse(problem.weight)
    if not (weight.is_integer or weight.by_table) or (x.quantized and not (x.is_plain_byte and x.block_rows <= 1)):
        return (
            f"cpu_generated multiplies floats, or int8 per row or in groups, by integers; not {x.name} by {weight.name}"
        )
    if segment(problem) < (least := UNIT // 2 if weight.by_table else UNIT):
        return f"the scales of {x.label} by {weight.label} change within {least} terms"
    return f"cpu_generated has no {problem.out} output" if parse(problem.out).quantized else lack()


@kernel(
    PRODUCTS,
    space,
    formats=("fp32", "fp16", "bf16", *INTEGERS, TABLES),
    any_integers=True,
    archs=(CPU,),
    needs="the CPU",
    priority=10,
    declines=_declines,
    estimate=estimate,
)
def cpu_generated(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    isa, knobs = checked(config, args.machine)
    function = CppFunction(
        "product",
        generate(isa, design(problem, isa, knobs)),
        isa.flags + KEEP_ORDER + QUICK_TO_COMPILE,
        joins_team=True,
    )
    a = four_axes(args)
    tensors = described(a.x, a.x_scales, *weights_of(a), a.out, a.residual)
    outer, inner, m, k = a.x.shape
    n = a.out.shape[-1]
    block_m = min(m, cdiv(knobs.block_m, knobs.tile_m) * knobs.tile_m)
    block_n = cdiv(min(n, knobs.block_n), knobs.tile_n) * knobs.tile_n
    sizes = outer, inner, m, n, k, a.weight.shape[-1], block_m, block_n, knobs.block_k, knobs.threads or ALL_THREADS
    return [
        Launch(
            function, (), (*tensors, a.order, a.counts, a.alpha, a.beta, ACTIVATION_CODES.index(a.activation), *sizes)
        )
    ]
