"""How long tuning takes, and how close its search comes, from an empty store and empty caches."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
import triton.language as tl

from ..backends.triton.private import load_driver
from ..core import Config, Launch, Machine, Problem, Space, Trial, cdiv
from ..core.machine import machine_of
from ..measure import idle_workers
from ..measure.runner import LocalRunner
from ..ops.linear import LinearArgs
from ..selection import choice
from ..selection.catalog import user_kernels
from ..selection.definition import kernel
from ..store import recordings
from ..tuning import sweep, tune
from ..tuning.search import by_estimate
from .kernels import LLAMA_3_8B, TABLES, on_gpu

USERS_SPACE = Space(BM=[64, 128], BN=[64, 128, 256], BK=[32, 64], num_warps=[4, 8], num_stages=[2, 3, 4, 5])
USERS_SHAPES = ((4096, 4096, 4096), (512, 6144, 4096))
HELD_OUT = ("untuned", "int4-untuned")
FORMATS = (("bf16",), ("e4m3/row",), ("bf16", "int4/g128"))


class Race(NamedTuple):
    problem: Problem
    seconds: float
    autotune_seconds: float
    winner_over_autotunes: float  # of their times, from one final


@contextmanager
def from_nothing() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            with patch.dict(os.environ, WORKBENCH_HOME=folder, TRITON_CACHE_DIR=f"{folder}/triton"):
                choice.forget()
                yield
        finally:
            idle_workers.dismiss()
            choice.forget()


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    if getattr(found := work(), "interrupted", False):
        raise KeyboardInterrupt
    return found, time.perf_counter() - start


@triton.jit
def _product(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, COPY: tl.constexpr,
) -> None:  # fmt: skip
    """COPY keeps the contenders from sharing a compiled kernel."""
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    sums = tl.zeros((BM, BN), tl.float32)
    for first in range(0, k, BK):
        terms = first + tl.arange(0, BK)
        a = tl.load(x + rows[:, None] * k + terms, (rows[:, None] < m) & (terms < k), 0.0)
        b = tl.load(weight + cols[:, None] * k + terms, (cols[:, None] < n) & (terms < k), 0.0)
        sums = tl.dot(a, b.T, sums)
    tl.store(out + rows[:, None] * n + cols, sums, (rows[:, None] < m) & (cols < n))


def _grid(problem: Problem, config: Any) -> tuple[int, int]:
    return cdiv(problem.m, config["BM"]), cdiv(problem.n, config["BN"])


def users_product(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    values = args.x, args.weight, args.out, *problem.mnk
    return [Launch(_product, _grid(problem, config), values, {"COPY": 0, **config})]


def _autotune(tuner: Any, problem: Problem) -> Config:
    x, weight, out = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((problem.m, problem.k), (problem.n, problem.k), (problem.m, problem.n))
    )
    tuner[partial(_grid, problem)](x, weight, out, *problem.mnk, COPY=1)
    torch.cuda.synchronize()
    return Config({knob: tuner.best_config.all_kwargs()[knob] for knob in USERS_SPACE.knobs})


def against_autotune() -> Iterator[Race]:
    """One kernel of 96 configurations on two shapes in turn, with our workers started and Triton's driver loaded."""
    configs = [
        triton.Config({knob: each[knob] for knob in ("BM", "BN", "BK")}, each.num_warps, each.num_stages)
        for each in USERS_SPACE
    ]
    tuner = triton.autotune(configs, key=["m", "n", "k"])(_product)
    with from_nothing(), patch.dict(user_kernels):
        mine = kernel("linear", USERS_SPACE)(users_product)
        warm_up = Space(BM=[16, 32], BN=[16, 32], BK=[16, 32], num_warps=[1, 2], num_stages=1)
        _timed(partial(sweep, on_gpu(256, 256, 256), mine, warm_up))
        load_driver()
        for problem in (on_gpu(*shape) for shape in USERS_SHAPES):
            results, seconds = _timed(partial(sweep, problem, mine))
            theirs, autotune_seconds = _timed(partial(_autotune, tuner, problem))
            final = sweep(problem, mine, Space.of([results.best.config, theirs]), fresh=True)
            times = {trial.config: trial.time_us or torch.nan for trial in final}
            yield Race(problem, seconds, autotune_seconds, times[results.best.config] / times[theirs])


def llama_workload() -> list[Problem]:
    return [on_gpu(2**power, n, k, *formats) for formats in FORMATS for n, k in LLAMA_3_8B for power in range(13)]


def tuning_seconds(problems: Sequence[Problem]) -> tuple[int, float]:
    """The problems that got a winner, and how long that took."""
    with from_nothing():
        results, seconds = _timed(partial(tune, problems))
    return len(results.winners), seconds


def record_held_out(folder: Path) -> None:
    """Sweeps the benchmark's untuned problems whole. No final is held or stored, so they stay untuned."""
    machine, stop = machine_of("cuda"), threading.Event()
    spaces = {problem: by_estimate(problem, machine) for name in HELD_OUT for problem in TABLES[name].problems}
    with closing(LocalRunner(machine, stop)) as runner:
        for problem, space in spaces.items():
            runner.expect(problem, space)
        trials = [trial for problem, space in spaces.items() for trial in runner.screen(problem, space)]
    recordings.write(recordings.path_in(folder, machine, "heldout"), trials)


def held_out_sweeps(folder: Path) -> list[list[Trial]]:
    sweeps: dict[tuple[Machine, Problem], list[Trial]] = {}
    for trial in recordings.read_all(folder, "heldout"):
        sweeps.setdefault((trial.machine, trial.problem), []).append(trial)
    return list(sweeps.values())


def share_found(swept: Sequence[Trial], tried: float) -> float:
    """The best of this share of an exhaustive sweep, in a tune's order and with no neighbour's help, over the best."""
    speedups = {(trial.kernel, trial.config): trial.speedup or 0.0 for trial in swept}
    ordered = [speedups[each.kernel.name, each.config] for each in by_estimate(swept[0].problem, swept[0].machine)]
    return max(ordered[: max(1, int(tried * len(ordered)))]) / max(ordered)
