"""Checks and times configurations. This runs in a worker, where a fault costs only that process."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch

from ..backends import compiler
from ..backends.plan import Plan, stand_in
from ..core import Candidate, CompileError, Kernel, Launch, Machine, Problem, Refusal, Resources
from ..core.machine import machine_of
from ..formats import parse
from ..ops import OPS
from .ceilings import ceilings
from .timer import SWEEP, Method, Rotation, Turn, await_idle_cores, captured, take_turns

GUARD = 1024  # bytes on each side of an output
POISON = 0xFF  # NaN in every floating format
MAX_COPIES = 512
SHORTEST_CALL_US = 4.0


@dataclass(frozen=True)
class Outcome:
    status: str
    reason: str = ""
    times_us: tuple[float, ...] = ()
    error: float | None = None
    resources: Resources | None = None
    cold: bool = True


def floors_us(problem: Problem, machine: Machine) -> tuple[float, float]:
    """The least time that the arithmetic, and the memory traffic, can take. Zeros if the machine is unknown."""
    if machine.clock_mhz:
        gflops, bandwidth_gbs = 1e3 * machine.peak_tflops(problem.x), machine.bandwidth_gbs
    elif not problem.on_gpu and (measured := ceilings(machine)):
        gflops, bandwidth_gbs = measured.gflops(parse(problem.x).is_integer), measured.bandwidth_gbs
    else:
        return 0.0, 0.0
    op = OPS[problem.op]
    return op.flops(problem) / gflops / 1e3, op.traffic(problem) / bandwidth_gbs / 1e3


def copies_wanted(nbytes: int, machine: Machine) -> int:
    """To cycle through three times the cache."""
    return max(2, math.ceil(3 * machine.cache_bytes / nbytes))


def _tensors(args: Any) -> dict[str, torch.Tensor]:
    return {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A broadcast tensor is small, and a clone would change its strides."""
    return tensor if 0 in tensor.stride() else tensor.clone()


@cache
def _side_stream() -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream()


class Bench:
    """One problem's operands, in enough copies to cycle through three times the cache, and its reference."""

    def __init__(self, problem: Problem) -> None:
        op = OPS[problem.op]
        self.problem, self.machine = problem, machine_of(problem.device)
        self.peers: dict[tuple[Candidate, int], tuple[Outcome, Turn]] = {}  # checked and captured once
        self.timed_once: dict[Candidate, Outcome] = {}  # a CPU's peers, which would take most of a sweep's time
        if problem.on_gpu:
            torch.cuda.set_device(torch.device(problem.device).index or 0)
            torch.cuda.set_stream(_side_stream())
            torch.cuda.empty_cache()
        args = op.inputs(problem, self.machine, problem.device)
        self.expected = op.expected(problem, args)
        outputs = {name: getattr(args, name) for name in op.outputs(problem)}
        self.guarded = [tensor.new_empty(tensor.nbytes + 2 * GUARD, dtype=torch.uint8) for tensor in outputs.values()]
        for (name, tensor), buffer in zip(outputs.items(), self.guarded, strict=True):
            args = args._replace(**{name: buffer[GUARD:-GUARD].view(tensor.dtype).view(tensor.shape)})
        self.args = args

        wanted = copies_wanted(op.traffic(problem), self.machine)
        self.cold = wanted <= MAX_COPIES
        first = list(_tensors(self.args).values())
        copies = [first, *([_copy(tensor) for tensor in first] for _ in range(min(wanted, MAX_COPIES) - 1))]
        self.copies = [(tensors, [tensor.data_ptr() for tensor in tensors]) for tensors in copies]
        self.cursor = itertools.count()

    def _plan(self, candidate: Candidate) -> tuple[Plan, Resources | None]:
        stand_ins = {name: stand_in(tensor) for name, tensor in _tensors(self.args).items()}
        launches = candidate.kernel.launches(self.problem, self.args._replace(**stand_ins), candidate.config)
        resources = compiler.resources(launches, self.machine)
        return Plan(launches, list(stand_ins.values()), self.machine, self.args.out.device), resources

    def _check(self, turn: Callable[[], object], peer: bool) -> Outcome:
        for buffer in self.guarded:
            buffer.fill_(POISON)
        turn()
        error, fault = self.expected.judge(self.args, peer=peer)
        bands = torch.cat([band for buffer in self.guarded for band in (buffer[:GUARD], buffer[-GUARD:])])
        if not fault and (bands != POISON).any():
            fault = "it wrote outside its output"
        return Outcome("wrong" if fault else "ok", fault, error=error if math.isfinite(error) else None)

    def _turn(self, kernel: Kernel, plan: Plan, laps: int) -> Turn:
        calls: list[Callable[[], object]] = [partial(plan.run, *copy) for copy in self.copies]
        if kernel.bare:
            copies = [dict(zip(_tensors(self.args), tensors, strict=True)) for tensors, _ in self.copies]
            if kernel.bare_bits:
                del copies[max(2, math.ceil(len(copies) * parse(self.problem.weight).bits / kernel.bare_bits)) :]
            calls = [kernel.bare(self.problem, self.args._replace(**copy)) for copy in copies]
            calls[0]()  # whatever it compiles must be done before the capture
        if not self.problem.on_gpu:
            return Rotation(calls, itertools.count() if kernel.bare else self.cursor, kernel.own_threads)

        def turn() -> None:
            for call in calls * laps:
                call()

        return captured(turn)

    def _admit(self, candidate: Candidate) -> tuple[Outcome, Plan | None]:
        try:
            plan, resources = self._plan(candidate)
        except (Refusal, CompileError) as error:
            return Outcome(error.status, str(error)), None
        outcome = self._check(lambda: plan.run(*self.copies[0]), candidate.kernel.peer)
        return replace(outcome, resources=resources, cold=self.cold), plan if outcome.status == "ok" else None

    def _recheck(self, turn: Turn) -> Outcome:
        """Of what was timed. The first copy's output is the one that is judged."""
        return self._check(turn.calls[0] if isinstance(turn, Rotation) else turn, peer=False)

    def race(self, candidates: Sequence[Candidate], method: Method) -> list[Outcome]:
        """Checks each, times the right ones in turns, then checks what was timed."""
        on_gpu, laps = self.problem.on_gpu, 1
        if on_gpu:
            call_us = max(SHORTEST_CALL_US, *floors_us(self.problem, self.machine))
            laps = max(1, math.ceil(method.turn_us / call_us / len(self.copies)))
        outcomes, turns = [], {}
        for index, candidate in enumerate(candidates):
            if method == SWEEP and candidate in self.timed_once:
                outcome = self.timed_once[candidate]
            elif (candidate, laps) in self.peers:
                outcome, turns[index] = self.peers[candidate, laps]
            else:
                outcome, plan = self._admit(candidate)
                if plan:
                    turns[index] = self._turn(candidate.kernel, plan, laps)
                    if candidate.kernel.peer:
                        self.peers[candidate, laps] = outcome, turns[index]
            outcomes.append(outcome)
        if not turns:
            return outcomes
        if not on_gpu:
            await_idle_cores(self.machine.sms)
        calls = laps * len(self.copies) if on_gpu else 1
        for index, times in zip(turns, take_turns(list(turns.values()), method, on_gpu), strict=True):
            kernel = candidates[index].kernel
            again = outcomes[index] if kernel.peer else self._recheck(turns[index])
            if again.status == "ok":
                outcomes[index] = replace(outcomes[index], times_us=tuple(round(each / calls, 2) for each in times))
            else:
                outcomes[index] = replace(outcomes[index], status="wrong", reason=f"on a repeat, {again.reason}")
            if kernel.peer and not on_gpu:
                self.timed_once[candidates[index]] = outcomes[index]
        return outcomes


_bench = lru_cache(maxsize=1)(Bench)


def prepare(problem: Problem) -> tuple[float, float]:
    """Returns the problem's floors."""
    _bench.cache_clear()  # before the next one is built, so that two never hold memory at once
    return floors_us(problem, _bench(problem).machine)


def race(problem: Problem, candidates: Sequence[Candidate], method: Method) -> list[Outcome]:
    return _bench(problem).race(candidates, method)


def launches_of(problem: Problem, candidate: Candidate, machine: Machine) -> list[Launch]:
    """Needs no device."""
    return candidate.kernel.launches(problem, OPS[problem.op].inputs(problem, machine, "meta"), candidate.config)


def build(problem: Problem, candidate: Candidate, machine: Machine) -> Outcome:
    """Compiles into the shared cache."""
    try:
        return Outcome("ok", resources=compiler.resources(launches_of(problem, candidate, machine), machine))
    except (Refusal, CompileError) as error:
        return Outcome(error.status, str(error))
