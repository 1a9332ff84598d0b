"""The catalog's Triton kernels, for CPU tensors."""

from dataclasses import replace
from functools import cache

from workbench.backends.triton import interpreter
from workbench.core import Machine
from workbench.core.kernel import ANYWHERE

# So few SMs that a persistent kernel has to loop.
SMALL_HOPPER = Machine("interpreter", 90, sms=3)


@cache
def interpreted(kernel):
    def build(problem, args, config):
        return [
            interpreter.interpreted(replace(launch, constants={**launch.constants, "OVERLAP": False}))
            for launch in kernel.launches(problem, args._replace(machine=SMALL_HOPPER), config)
        ]

    build.__name__ = f"interpreted_{kernel.name}"
    return replace(
        kernel,
        build=build,
        archs=ANYWHERE,
        configs=lambda problem, _: kernel.space(problem, SMALL_HOPPER),
        declines=lambda problem, _: kernel.refusal(problem, SMALL_HOPPER),
    )
