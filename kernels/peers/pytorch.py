"""The plain PyTorch path: right for every problem, on any device. It runs where no kernel of ours applies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from workbench.core import Config, Launch, Problem, kernel
from workbench.core.kernel import ANY_FORMAT, ANY_SCALES, TABLES, W4A8
from workbench.formats import DTYPES
from workbench.formats.names import BYTES, INTEGERS, WIDE
from workbench.ops import OPS


@contextmanager
def fp32_precision(element: str) -> Iterator[None]:
    backend = torch.backends.cuda.matmul
    before = backend.fp32_precision
    backend.fp32_precision = "tf32" if element == "tf32" else "ieee"
    try:
        yield
    finally:
        backend.fp32_precision = before


def by_definition(problem: Problem, args: Any) -> None:
    with torch.autocast("cuda" if problem.on_gpu else "cpu", enabled=False), fp32_precision(problem.x):
        OPS[problem.op].by_definition(problem, args)


FORMATS = tuple(dict.fromkeys((*WIDE, *DTYPES, *BYTES, *INTEGERS, TABLES, ANY_SCALES, ANY_FORMAT, W4A8)))


@kernel(OPS.keys(), formats=FORMATS, any_integers=True, takes_options=True, priority=-20, peer=True)
def pytorch(problem: Problem, args: Any, config: Config) -> list[Launch]:
    return [Launch(by_definition, (), (problem, args))]
