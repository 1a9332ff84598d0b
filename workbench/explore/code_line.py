"""A line that runs a trial's configuration. It needs only `wb`, and so runs in any notebook on this machine."""

import json

from ..core import Problem, Trial
from ..core.machine import machine_of
from ..core.signature import Argument
from ..formats import DTYPES, parse
from ..tuning.session import USUAL_CHIP


def _operand(argument: Argument, device: str) -> str:
    (*batch, rows), form = argument.shape, parse(argument.format)
    shape = (*batch[:-1], rows, batch[-1]) if argument.column_major else argument.shape
    dtype = form.dtype if not form.quantized else DTYPES["bf16" if device != "cpu" else "fp32"]
    keywords = (f", dtype={dtype}" if dtype != DTYPES["fp32"] else "") + (
        f', device="{device}"' if device != "cpu" else ""
    )
    values = f"torch.randn({', '.join(map(str, shape))}{keywords})" + (".mT" if argument.column_major else "")
    return f'wb.quantize({values}, "{form.name}")' if form.quantized else values


def code_for(trial: Trial) -> str:
    """The call itself, where this machine can run it, and else what compiles it for its chip."""
    problem, arch = trial.problem, trial.machine.arch
    device = Problem(1, 1, 1).device if arch else "cpu"
    kernel, config = f'kernel="{trial.kernel}"', json.dumps(dict(trial.config))
    if machine_of(device).arch != arch:
        chip = f', chip="sm_{arch}"' if f"sm_{arch}" != USUAL_CHIP else ""
        return f"wb.resources(wb.Problem({problem.arguments}), {kernel}, config={config}{chip})"
    if not problem.signature.call:  # such as a backward pass
        return f"wb.sweep(wb.Problem({problem.arguments}, device={device!r}), {kernel}, space=wb.Space.of([{config}]))"
    function, arguments, keywords = problem.signature.call(problem)
    parts = [
        *(_operand(each, device) for each in arguments),
        *(f"{name}={value!r}" for name, value in keywords.items()),
    ]
    return f"import torch; wb.{function}({', '.join([*parts, kernel, f'config={config}'])})"
