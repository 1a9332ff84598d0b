"""wb.sweep_function: any operation, through the launcher that it already has."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from ..core import Candidate, Space, Task
from ..formats import STORAGE_NAMES
from ..selection.definition import Spaces, check_space
from .results import Results
from .search import check_seconds
from .session import Session

if TYPE_CHECKING:
    from ..measure.function_harness import Case


def _in_words(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" by {list(value.stride())}"
        return (
            f"{STORAGE_NAMES.get(value.dtype) or str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
        )
    if isinstance(value, tuple | list | dict):
        return f"({', '.join(map(_in_words, value.values() if isinstance(value, dict) else value))})"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__


def _task(case: "Case") -> Task:
    from ..measure.function_harness import tensors_in

    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        inputs = case.make()
    devices = {str(each.device) for each in tensors_in(inputs)}
    gpus = devices - {"cpu"}
    if not devices or len(gpus) > 1 or any(not each.startswith("cuda") for each in gpus):
        raise ValueError(f"inputs gave {_in_words(inputs)}; it must give torch tensors, on the CPU or on one GPU")
    device = next(iter(gpus), "cpu")
    if gpus and torch.device(device).index != torch.cuda.current_device():
        raise ValueError(f"inputs gave tensors on {device}; make them on 'cuda', and choose by torch.cuda.set_device")
    name = getattr(getattr(case.function, "func", case.function), "__name__", type(case.function).__name__)
    return Task(call=name + _in_words(inputs), device=device.partition(":")[0])


def _autotuned_space(case: "Case") -> Space:
    from ..backends.triton.private import autotuned_among

    if len(lists := autotuned_among(case.reached)) != 1:
        raise ValueError(f"space is None, and the function reaches {len(lists)} of triton.autotune; give a wb.Space")
    (configs,) = lists
    varied = {knob for config in configs for knob in config if any(each.get(knob) != config[knob] for each in configs)}
    return Space.of({k: v for k, v in config.items() if k in varied} for config in configs)


def sweep_function(
    function: Callable[..., Any],
    space: Spaces = None,
    *,
    inputs: Callable[[], Any],
    reference: Callable[..., Any],
    tolerance: float | None = None,
    fresh: bool = False,
    timeout: float | None = None,
) -> Results:
    """Checks `function(*inputs(), **config)` against `reference(*inputs())`, and times both, for each configuration.

    A knob that the function does not take is forced on its Triton launches. With no space, that of its
    `triton.autotune` is used. The arguments that the reference changes in place are checked too. `tolerance` replaces
    the relative error that is allowed. `fresh` and `timeout` are as for `wb.sweep`.
    """
    from ..backends.python_code import is_triton
    from ..backends.triton.private import knobs_of
    from ..measure import function_harness
    from ..measure.function_runner import FunctionRunner

    for name, given in {"function": function, "inputs": inputs, "reference": reference}.items():
        if not callable(given) or is_triton(given):
            raise TypeError(f"{name} is a {type(given).__name__}; it must be a plain Python function")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise ValueError(f"tolerance is {tolerance!r}; it must be a positive relative error, or None")
    check_seconds("timeout", timeout)
    case = function_harness.Case(function, inputs, reference, tolerance)
    configs = check_space(space) or _autotuned_space(case)
    if unknown := [knob for knob in configs.knobs if not case.takes(knob) and knob not in knobs_of(case.reached)]:
        raise ValueError(
            f"space has the knob {unknown[0]!r}, which neither the function nor a Triton kernel of it takes"
        )
    task, candidates = _task(case), [Candidate(function_harness.function, config) for config in configs]
    session = Session(fresh=fresh, timeout=timeout, local=partial(FunctionRunner, case))
    work = session.interpret if case.uses_triton and not task.on_gpu else session.search
    return session.run(lambda _: work(task, candidates))
