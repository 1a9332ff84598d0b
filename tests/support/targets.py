"""Each kernel of the catalog, wherever it can run."""

import pytest
import torch
import triton

from workbench.core.machine import chip_machine, machine_of
from workbench.selection.candidates import launches_of
from workbench.selection.catalog import catalog
from workbench.selection.choice import current_choice

from .interpreter import SMALL_HOPPER, interpreted

ADA = chip_machine("sm_89")


def on_a_card(kernel, problem):
    """Marks for a test that runs wherever the card's chip, or WORKBENCH_CHIP, lets the kernel take the problem."""
    reason = kernel.refusal(problem, machine_of("cuda")) if torch.cuda.is_available() else ""
    return [pytest.mark.gpu, pytest.mark.skipif(bool(reason), reason=reason)]


def takers(problem):
    """The kernels that take this problem, each with its device. Peers that are only for timing are left out."""
    for kernel in catalog().values():
        if not kernel.bare and not kernel.refusal(problem, machine_of("cpu")):
            yield kernel.name, (kernel, "cpu"), ()
        elif not kernel.peer and not kernel.refusal(problem, SMALL_HOPPER):
            yield kernel.name, (kernel, "cuda"), on_a_card(kernel, problem)
            launches = launches_of(problem, current_choice(problem, SMALL_HOPPER, kernel), SMALL_HOPPER)
            if all(type(launch.function) is triton.JITFunction for launch in launches):  # not Gluon
                yield f"{kernel.name}-interpreted", (interpreted(kernel), "cpu"), ()
        elif not kernel.peer and not kernel.refusal(problem, ADA):
            yield kernel.name, (kernel, "cuda"), on_a_card(kernel, problem)


def targets(problem, takers=takers):
    return [pytest.param(target, id=name, marks=marks) for name, target, marks in takers(problem)]


def targets_by_case(cases, takers=takers):
    """Parameters "target, case", for cases that have a `problem`."""
    return [
        pytest.param(target, case, id=f"{name}-{case}", marks=marks)
        for case in cases
        for name, target, marks in takers(case.problem)
    ]
