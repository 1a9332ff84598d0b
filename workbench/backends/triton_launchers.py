"""Steers the Triton launches that someone else's Python makes, with no change to it.

These run through Triton's own JIT, so what is timed is what their author would run.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import Autotuner

from ..core import Machine, Resources, Tiling
from .compiler import check_fits, resources_of
from .triton_compiler import binary_of, compile_source

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class Request(NamedTuple):
    """What the JIT would compile for one launch."""

    function: Any
    signature: dict[str, Any]
    constants: dict[Any, Any]
    hints: dict[Any, Any]
    options: dict[str, Any]


def knobs_of(reached: Sequence[Any]) -> set[str]:
    """Those that can be forced on the Triton functions among these."""
    functions = [each for each in reached if isinstance(each, triton.JITFunction)]
    constants = {param.name for function in functions for param in function.params if param.is_constexpr}
    tuned = {knob for configs in autotuned_among(reached) for config in configs for knob in config}
    return constants | tuned | set(OPTIONS if functions else ())


def autotuned_among(reached: Sequence[Any]) -> list[list[dict[str, Any]]]:
    """The configurations of each `triton.autotune`."""
    return [[config.all_kwargs() for config in each.configs] for each in reached if isinstance(each, Autotuner)]


@contextmanager
def forcing(knobs: Mapping[str, int]) -> Iterator[None]:
    """Every launch that has one of these knobs gets this value, and `triton.autotune` times nothing."""
    plain_run = triton.JITFunction.run

    def those_of(function: Any) -> dict[str, int]:
        return {knob: value for knob, value in knobs.items() if knob in function.arg_names or knob in OPTIONS}

    def run_tuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        forced = those_of(tuner)
        closest = max(tuner.configs, key=lambda each: sum(each.all_kwargs().get(k) == v for k, v in forced.items()))
        kwargs |= closest.all_kwargs() | forced
        if closest.pre_hook:
            closest.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
        return tuner.fn.run(*args, **kwargs)

    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        forced = those_of(function)
        args = tuple(forced.pop(name, value) for name, value in zip(function.arg_names, args, strict=False))
        return plain_run(function, *args, **kwargs | forced)

    with patch.object(Autotuner, "run", run_tuned), patch.object(triton.JITFunction, "run", run):
        yield


def absent_card(arch: int) -> Any:
    """A driver that is enough to compile with."""
    target = GPUTarget("cuda", arch, 32)
    return SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )


def requests_of(call: Callable[[], object], absent: Machine | None) -> list[Request]:
    """Runs the call with its Triton launches noted and left out. `absent` stands in for a card."""
    requests: list[Request] = []
    plain_run = triton.JITFunction.run

    def note(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        options = json.loads(compile["specialization_data"])["options"]
        facts = compile["signature"], compile["constants"], compile["configs"][0]
        requests.append(Request(fn.jit_function, *facts, {name: _tupled(value) for name, value in options.items()}))
        return True  # neither compile nor launch

    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        with patch.object(function, "device_caches", defaultdict(function.create_binder)):  # as if for the first time
            return plain_run(function, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "run", run))
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.jit_cache_hook = note
        if absent:
            stack.enter_context(patch.object(triton.runtime.driver, "_active", absent_card(absent.arch)))
        call()
    return requests


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def precompile(requests: Sequence[Request], machine: Machine) -> Resources | None:
    """Into Triton's cache, where another process's JIT finds them. Describes the largest kernel, but not its grid."""
    sources = [(ASTSource(*request[:4]), request.options) for request in requests]
    binaries = [binary_of(compile_source(source, machine, options), machine) for source, options in sources]
    for made in binaries:
        check_fits(made, machine)
    largest = max(binaries, key=lambda made: made.registers * made.threads, default=None)
    return resources_of(largest, Tiling(0, 0.0, 0), len(binaries), machine) if largest else None
