"""Runs the CPU kernels on ragged shapes under AddressSanitizer, whose runtime must be preloaded."""

import sys

import torch

import workbench as wb
from workbench.backends.cpp import compiler

from .weight_only import VECTOR_BITS, ragged

if __name__ == "__main__":
    compiler.OPTIONS += ("-fsanitize=address", "-O1")
    if "overrun" in sys.argv:
        weight = wb.quantize(torch.randn(40, 256), "int4/g32")
        weight._stored.untyped_storage().resize_(weight._stored.nbytes - 64)
        wb.linear(torch.randn(1, 256), weight)
    lanes = VECTOR_BITS[0] // 32
    for x, name, predecode in (
        ("fp16", "int3/g64/asym", 1),
        ("int8/g32", "int4/g128/asym", 0),
        ("fp32", "int8/row", 0),
    ):
        config = {"vector_bits": VECTOR_BITS[0], "tile_m": 3, "tile_n": 2 * lanes, "predecode": predecode}
        for case in list(ragged(x, name, config))[1:]:
            case.check()
            # Guard bands would hide an overrun from the sanitizer, so these operands have none.
            weight = wb.quantize(torch.randn(case.n, case.k), name)
            values = torch.randn(case.m, case.k)
            values = wb.quantize(values, x) if "int" in x else values
            wb.linear(values, weight, torch.randn(case.n), kernel="cpu_generated", config=case.config)
            weight.dequantize()
    for m, name in ((1, "int4/g64/asym"), (2, "int2/g96")) if 512 in VECTOR_BITS else ():
        for n, k in ((1, 1), (91, 1003), (2, 1089), (136, 1280)):
            wb.linear(torch.randn(m, k), wb.quantize(torch.randn(n, k), name), torch.randn(n), kernel="cpu_streaming")
    print("clean")
