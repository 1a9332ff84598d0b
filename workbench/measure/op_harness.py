"""The harness of an op's kernels: its inputs, its float64 reference, and guarded outputs."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..backends import compiler
from ..backends.plan import Plan, stand_in
from ..core import Candidate, CompileError, Kernel, Launch, Machine, Problem, Refusal
from ..core.machine import memory_bytes
from ..formats import parse
from ..ops import OPS
from ..selection.candidates import launches_of
from .ceilings import ceilings
from .harness import MAX_COPIES, Harness, Outcome, copies_wanted, graph_of, in_turn, verdict
from .timer import Rotation, Turn
from .worker import first_line

GUARD = 1024  # bytes on each side of an output
POISON = 0xFF  # NaN in every floating format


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


def _tensors(args: Any) -> dict[str, torch.Tensor]:
    return {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}


def shortage(problem: Problem, machine: Machine) -> str:
    """Why this computer's device surely cannot hold two copies of the operands and a float64 result; else empty."""
    op = OPS[problem.op]
    args = op.inputs(problem, machine, "meta")
    needed = 2 * sum(each.nbytes for each in _tensors(args).values())
    needed += 8 * sum(getattr(args, name).numel() for name in op.outputs(problem))
    if needed <= (held := memory_bytes(problem.device)):
        return ""
    return f"checking it takes {needed / 1e9:,.0f} GB of memory or more, and {machine.name} has {held / 1e9:,.0f}"


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A broadcast tensor is small, and a clone would change its strides."""
    return tensor if 0 in tensor.stride() else tensor.clone()


class OpHarness(Harness):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        op = OPS[problem.op]
        args = op.inputs(problem, self.machine, problem.device)
        self.expected = op.expected(problem, args)
        outputs = {name: getattr(args, name) for name in op.outputs(problem)}
        self.guarded = [tensor.new_empty(tensor.nbytes + 2 * GUARD, dtype=torch.uint8) for tensor in outputs.values()]
        for (name, tensor), buffer in zip(outputs.items(), self.guarded, strict=True):
            inner = buffer[GUARD:-GUARD].view(tensor.dtype)
            args = args._replace(
                **{name: inner.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())}
            )
        self.args, self._device = args, self.guarded[0].device

        wanted = copies_wanted(op.traffic(problem), self.machine)
        self.cold = wanted <= MAX_COPIES
        first = list(_tensors(self.args).values())
        copies = [first, *([_copy(tensor) for tensor in first] for _ in range(min(wanted, MAX_COPIES) - 1))]
        self.copies = [(tensors, [tensor.data_ptr() for tensor in tensors]) for tensors in copies]
        self.cursor = itertools.count()

    def floors_us(self) -> tuple[float, float]:
        return floors_us(self.problem, self.machine)

    def _launches(self, candidate: Candidate, machine: Machine) -> tuple[list[Launch], list[torch.Tensor]]:
        stand_ins = {name: stand_in(tensor) for name, tensor in _tensors(self.args).items()}
        args = self.args._replace(**stand_ins, machine=machine)
        return candidate.kernel.launches(self.problem, args, candidate.config), list(stand_ins.values())

    def _check(self, turn: Callable[[], object], peer: bool) -> Outcome:
        for buffer in self.guarded:
            buffer.fill_(POISON)
        turn()
        error, fault = self.expected.judge(self.args, peer=peer)
        bands = torch.cat([band for buffer in self.guarded for band in (buffer[:GUARD], buffer[-GUARD:])])
        if not fault and (bands != POISON).any():
            fault = "it wrote outside its output"
        return verdict(error, fault)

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
        return in_turn(calls, laps) if kernel.waits and kernel.waits(self.problem) else graph_of(calls, laps)

    def _enter(self, candidate: Candidate, laps: int) -> tuple[Outcome, Turn | None]:
        try:
            launches, stand_ins = self._launches(candidate, self.machine)
            resources = compiler.resources(launches, self.machine)
            plan = Plan(launches, stand_ins, self.machine, self._device)
        except (Refusal, CompileError) as error:
            return Outcome(error.status, str(error)), None
        try:
            outcome = self._check(lambda: plan.run(*self.copies[0]), candidate.kernel.peer)
        except RuntimeError as error:
            # A peer's library has limits of its own, which should not cost the others their trials.
            if not candidate.kernel.peer or isinstance(error, torch.OutOfMemoryError):
                raise
            if self.problem.on_gpu:
                torch.cuda.synchronize()  # raises too if the card has faulted
            return Outcome("crashed", first_line(error)), None
        turn = self._turn(candidate.kernel, plan, laps) if outcome.status == "ok" else None
        return replace(outcome, resources=resources, cold=self.cold), turn

    def _recheck(self, candidate: Candidate, turn: Turn) -> Outcome:
        """Of what was timed. The first copy's output is the one that is judged."""
        return self._check(turn.calls[0] if isinstance(turn, Rotation) else turn, peer=False)

    def interpret(self, candidate: Candidate, chip: Machine) -> Outcome:
        from ..backends.triton.interpreter import interpreted
        from ..backends.triton.private import NotInterpretable

        launches, stand_ins = self._launches(candidate, chip)
        in_python = [interpreted(each) if compiler.is_native(each) else each for each in launches]
        plan = Plan(in_python, stand_ins, self.machine, self._device)
        try:
            return self._check(lambda: plan.run(*self.copies[0]), peer=False)
        except NotInterpretable as error:
            return Outcome("refused", str(error))


def build(problem: Problem, candidate: Candidate, machine: Machine) -> Outcome:
    """Compiles into the shared cache."""
    try:
        return Outcome("ok", resources=compiler.resources(launches_of(problem, candidate, machine), machine))
    except (Refusal, CompileError) as error:
        return Outcome(error.status, str(error))
