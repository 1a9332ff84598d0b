"""A copy of x with each 32 terms in the order in which `WordReader` decodes 4-bit codes."""

import triton
import triton.language as tl

from workbench.core import Launch, cdiv, scratch
from workbench.ops.linear import LinearArgs

from ..common.operands import grid

TERMS = tl.constexpr(1024)


@triton.jit
def interleave_terms(x: tl.tuple, out: tl.tensor, k: tl.tensor) -> None:
    row, piece = (tl.program_id(0) // tl.cdiv(k, TERMS)).to(tl.int64), tl.program_id(0) % tl.cdiv(k, TERMS)
    terms = piece * TERMS + tl.arange(0, TERMS)
    tl.extra.cuda.gdc_launch_dependents()
    values = tl.load(x[0] + row * x[1] + terms.to(tl.int64) * x[2], mask=terms < k)
    # From the lane's word, the nibble, the half of the word and its byte; to wgmma's octet, lane and half.
    moved = tl.permute(tl.reshape(values, (TERMS // 32, 4, 2, 2, 2)), (0, 2, 4, 1, 3))
    tl.store(out + row * k + terms, tl.reshape(moved, (TERMS,)), mask=terms < k)
    tl.extra.cuda.gdc_wait()  # so that its end means the sort's too


def interleaved(args: LinearArgs) -> tuple[LinearArgs, list[Launch]]:
    """K is a multiple of 32. It runs beside the sort, which has waited for x."""
    (m, k), out = args.x.shape, scratch(args.x.shape, args.x.dtype)
    values = (args.x, *args.x.stride()), out, k
    return args._replace(x=out), [
        Launch(interleave_terms, grid(m * cdiv(k, TERMS.value)), values, {"num_warps": 1}, overlap=True)
    ]
