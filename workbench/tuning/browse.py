"""What can be studied with no GPU: recorded trials, and what a configuration compiles to."""

from collections.abc import Mapping

from ..backends import compiler
from ..core import Candidate, Kernel, Problem, Resources
from ..core.machine import chip_machine
from ..selection.candidates import launches_of
from ..selection.choice import choose
from ..store.recordings import recorded_sweep, shipped
from .results import Results
from .search import check_problem


def recorded(problem: Problem | None = None) -> Results:
    """The trials that ship with the package: one problem's sweep, or else every problem's comparison.

    They were measured on an H100, and need no GPU to read.
    """
    if problem is None:
        return Results(shipped("compare"), recorded=True)
    return Results(recorded_sweep(check_problem(problem)), recorded=True)


def resources(
    problem: Problem,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
    *,
    chip: str = "sm_90",
) -> Resources:
    """Compiles for a chip, which need not be present, and reports registers, shared memory and spills.

    `kernel` and `config` are by default those that a call would choose there.
    """
    machine = chip_machine(chip)

    def build(candidate: Candidate) -> Resources | None:
        return compiler.resources(launches_of(problem, candidate, machine), machine)

    chosen, used = choose(check_problem(problem), machine, build, kernel, config)
    if used is None:
        raise ValueError(f"kernel {chosen.kernel!r} is a peer, with no code to compile; name one of ours")
    return used
