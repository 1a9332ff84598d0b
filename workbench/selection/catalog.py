"""Finds every kernel in the kernel folders, or beside its op. Adding a file there is all that it takes."""

import importlib
import pkgutil
from functools import cache

from .. import kernels, ops
from ..core import Kernel, Machine, Problem

user_kernels: dict[str, Kernel] = {}  # the user's, by name


@cache
def catalog() -> dict[str, Kernel]:
    """By name, the highest priority first."""
    modules = [each for root in (kernels, ops) for each in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")]
    values = [value for module in modules for value in vars(importlib.import_module(module.name)).values()]
    found = sorted((value for value in values if isinstance(value, Kernel)), key=lambda kernel: -kernel.priority)
    return {kernel.name: kernel for kernel in found}


def known_kernels() -> dict[str, Kernel]:
    return catalog() | user_kernels


def find(kernel: str | Kernel) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    known = known_kernels()
    if not isinstance(kernel, str) or kernel not in known:
        raise ValueError(f"kernel is {kernel!r}; it must be one of {', '.join(known)}")
    return known[kernel]


def applicable(problem: Problem, machine: Machine) -> list[Kernel]:
    """The highest priority first."""
    found = [kernel for kernel in catalog().values() if not kernel.refusal(problem, machine)]
    if not found:
        raise ValueError(f"problem is {problem.label}, which no kernel takes; a call with these formats is emulated")
    return sorted(found, key=lambda kernel: -kernel.priority)


def contenders(problem: Problem, machine: Machine) -> list[Kernel]:
    """Ours that apply, and then the user's."""
    own = [each for each in list(user_kernels.values()) if not each.refusal(problem, machine)]
    runnable = [each for each in own if machine.arch or not each.needs_gpu(problem, machine)]
    return [each for each in applicable(problem, machine) if not each.peer] + runnable


def timed_peers(problem: Problem, machine: Machine) -> list[Kernel]:
    """The peers worth timing: a last resort is left out where there is a better one."""
    peers = [kernel for kernel in applicable(problem, machine) if kernel.peer]
    return [kernel for kernel in peers if kernel.priority == peers[0].priority]
