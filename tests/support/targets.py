"""Each kernel of the catalog, wherever it can run."""

import pytest
import triton

from workbench.core.machine import chip_machine, machine_of
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import catalog
from workbench.selection.choice import current_choice

from .interpreter import SMALL_HOPPER, interpreted

AMPERE = chip_machine("sm_80")


def takers(problem):
    """The kernels that take this problem, each with its device. Peers that are only for timing are left out."""
    for kernel in catalog().values():
        if not kernel.bare and not kernel.refusal(problem, machine_of("cpu")):
            yield kernel.name, (kernel, "cpu"), ()
        elif not kernel.peer and not kernel.refusal(problem, SMALL_HOPPER):
            yield (
                kernel.name,
                (kernel, "cuda"),
                pytest.mark.hopper if kernel.refusal(problem, AMPERE) else pytest.mark.gpu,
            )
            launches = launches_of(problem, current_choice(problem, SMALL_HOPPER, kernel), SMALL_HOPPER)
            if all(type(launch.function) is triton.JITFunction for launch in launches):  # not Gluon
                yield f"{kernel.name}-interpreted", (interpreted(kernel), "cpu"), ()


def targets(problem):
    return [pytest.param(target, id=name, marks=marks) for name, target, marks in takers(problem)]


def targets_by_case(cases):
    """Parameters "target, case", for cases that have a `problem`."""
    return [
        pytest.param(target, case, id=f"{name}-{case}", marks=marks)
        for case in cases
        for name, target, marks in takers(case.problem)
    ]
