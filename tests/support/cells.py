"""Runs text as a notebook's cell does: in a namespace that no other process can import."""

import itertools
import linecache

_count = itertools.count()

IMPORTS = """
import ctypes, time
import torch, triton, triton.language as tl
import workbench as wb
"""
TRITON = """
SCALE = tl.constexpr(1.0)

@triton.jit
def finish(sums):
    return sums * SCALE

@triton.jit
def product(x, w, out, m, n, k, BM: tl.constexpr, BK: tl.constexpr, FAULT: tl.constexpr):
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * 32 + tl.arange(0, 32)
    sums = tl.zeros((BM, 32), tl.float32)
    for first in range(0, k - (FAULT == 1) * BK, BK):
        terms = first + tl.arange(0, BK)
        a = tl.load(x + rows[:, None] * k + terms, (rows[:, None] < m) & (terms < k), 0.0)
        b = tl.load(w + cols[:, None] * k + terms, (cols[:, None] < n) & (terms < k), 0.0)
        sums = tl.dot(a, b.T, sums)
    if FAULT == 2:
        out += 2**45
    if FAULT == 3:
        while tl.load(x, volatile=True) < 1e30:
            sums += 1
    if FAULT == 4:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, True, 1)
    tl.store(out + rows[:, None] * n + cols, finish(sums), (rows[:, None] < m) & (cols < n))

@wb.kernel("linear", wb.Space(BM=[16, 32], BK=32, FAULT=0))
def mine(problem, args, config):
    assert config.BM <= 64, "too tall"
    grid = triton.cdiv(problem.m, config.BM), triton.cdiv(problem.n, 32)
    return [wb.Launch(product, grid, (args.x, args.weight, args.out, *problem.mnk), config)]
"""
OP = """
@wb.op({"x": "rows cols", "gain": "cols"}, flops=lambda rows, cols: 5 * rows * cols, formats=("fp32", "bf16"))
def gained_softmax(x, gain=None, *, log=False, heat=1.0):
    scores = x.double() / heat * (1 if gain is None else gain)
    return (scores.log_softmax(1) if log else scores.softmax(1)).to(x.dtype)

split = "a global with the name of an attribute"

def in_slabs(x, gain, out, log, heat, slab, fault):
    for rows, part in zip(x.split(slab), out.split(slab)):
        scores = rows.float() / heat * (1 if gain is None else gain)
        part.copy_(scores.log_softmax(1) if log else scores.softmax(1) + fault)

@wb.kernel(gained_softmax, wb.Space(slab=[256, 64], fault=0))
def by_slabs(problem, args, config):
    return wb.Launch(in_slabs, (), (args.x, args.gain, args.out, problem.option("log"), args.heat, *config.values()))
"""


class Notebook(dict):
    def __init__(self, first=IMPORTS):
        super().__init__(__name__="__main__")
        self.run(first)

    def run(self, text):
        file = f"<cell {next(_count)}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        exec(compile(text, file, "exec"), self)
        return self
