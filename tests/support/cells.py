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


class Notebook(dict):
    def __init__(self, first=IMPORTS):
        super().__init__(__name__="__main__")
        self.run(first)

    def run(self, text):
        file = f"<cell {next(_count)}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        exec(compile(text, file, "exec"), self)
        return self
