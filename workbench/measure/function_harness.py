"""The harness of a user's function, which launches its own kernels and may allocate its own outputs."""

import copy
import inspect
import itertools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ..backends.python_code import is_triton, packed
from ..backends.reach import reachable
from ..backends.torch_private import set_deterministic_algorithms, tree_leaves, tree_map_only
from ..backends.triton import compiler as triton_compiler
from ..backends.triton import private
from ..backends.triton.private import NotInterpretable, interpreting
from ..core import Candidate, CompileError, Config, Launch, Machine, Problem, Refusal, kernel
from ..ops.function import Truth
from .harness import MAX_COPIES, Harness, Outcome, copies_wanted, graph_of, verdict
from .timer import Rotation, Turn, captured

Inputs = tuple[Any, ...]

STATUS_OF = {AssertionError: "refused", **private.STATUS_OF}


@kernel("function")
def function(problem: Problem, args: Any, config: Config) -> list[Launch]:
    raise Refusal("a function makes its own launches")


@kernel("function", peer=True)
def reference(problem: Problem, args: Any, config: Config) -> list[Launch]:
    raise Refusal("a reference makes its own launches")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


@contextmanager
def _poisoning() -> Iterator[None]:
    """`torch.empty` gives NaN, so that recycled memory cannot pass for a result."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        set_deterministic_algorithms(before[0], warn_only=before[1])


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    inputs: Callable[[], Any]
    reference: Callable[..., Any]
    tolerance: float | None

    @cached_property
    def reached(self) -> list[Any]:
        return reachable(self.function)

    @cached_property
    def uses_triton(self) -> bool:
        return any(map(is_triton, self.reached))

    def takes(self, knob: str) -> bool:
        """As a keyword. Any other knob is forced on its Triton launches."""
        try:
            signature = inspect.signature(self.function)
            signature.bind_partial(**{knob: 0})
        except (TypeError, ValueError):
            return False
        # A bare (*args, **kwargs), as of autograd's `apply`, a module or a decorator, hides what is behind it.
        forwards = all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values())
        return not (forwards and knob in private.knobs_of(self.reached))

    def make(self) -> Inputs:
        made = self.inputs()
        return tuple(made) if isinstance(made, tuple | list) else (made,)

    def bound(self, config: Config) -> Callable[..., Any]:
        call = partial(self.function, **{knob: value for knob, value in config.items() if self.takes(knob)})
        forced = {knob: value for knob, value in config.items() if knob not in call.keywords}
        return private.forcing(forced)(call) if self.uses_triton else call


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _changed(given: Inputs, before: Inputs) -> list[int]:
    """Places among the arguments' tensors."""
    pairs = enumerate(zip(tensors_in(given), tensors_in(before), strict=True))
    return [place for place, (now, was) in pairs if not torch.equal(_bytes(now), _bytes(was))]


def _outputs(returned: Any, given: Inputs, before: Inputs, updated: Sequence[int] = ()) -> list[torch.Tensor]:
    """What it returned, or else the arguments that it changed; and then those that the reference `updated`."""
    arguments = tensors_in(given)
    found = tensors_in(returned) or [arguments[place] for place in _changed(given, before) if place not in updated]
    return found + [arguments[place] for place in updated]


def _call(call: Callable[..., Any], inputs: Inputs) -> tuple[Any, Inputs]:
    given = copy.deepcopy(inputs)  # keeps strides, and what shares memory
    with _poisoning():
        return call(*given), given


@contextmanager
def _never_waiting() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class FunctionHarness(Harness):
    def __init__(self, problem: Problem, pickled: bytes) -> None:
        super().__init__(problem)
        self._case: Case = pickle.loads(pickled)
        if problem.on_gpu:
            import cupy

            cupy.cuda.Stream.from_external(torch.cuda.current_stream()).use()  # else its launches miss the graph
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with _poisoning():
            self._inputs: Inputs = tree_map_only(torch.Tensor, torch.detach, self._case.make())
        self._truth = self._reference_truth()
        wanted = copies_wanted(max(1, sum(each.nbytes for each in tensors_in(self._inputs))), self.machine)
        self._cold = wanted <= MAX_COPIES
        self.copies = [copy.deepcopy(self._inputs) for _ in range(min(wanted, MAX_COPIES))]
        self._cursor = itertools.count()

    def _run(self, call: Callable[..., Any], inputs: Inputs) -> list[torch.Tensor]:
        return _outputs(*_call(call, inputs), inputs, self._updated)

    def _reference_truth(self) -> Truth:
        returned, given = _call(self._case.reference, self._inputs)
        # What it changes beside its result, such as a residual or a cache, a configuration must change alike.
        results = {each.untyped_storage().data_ptr() for each in tensors_in(returned)}
        changed = {
            place: tensors_in(given)[place].untyped_storage().data_ptr() for place in _changed(given, self._inputs)
        }
        self._updated = [place for place, address in changed.items() if results and address not in results]
        if not (plain := _outputs(returned, given, self._inputs, self._updated)):
            raise ValueError("the reference returned no tensor, and changed no argument")
        wide = tree_map_only(
            torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, self._inputs
        )
        exact = plain
        with suppress(Exception):  # it need not take float64
            exact = self._run(self._case.reference, wide)
        alike = [each.shape for each in exact] == [each.shape for each in plain]
        return Truth(exact if alike else plain, plain, self._case.tolerance)

    def _judged(self, outputs: list[torch.Tensor]) -> Outcome:
        return verdict(*self._truth.judge(outputs)) if outputs else Outcome("wrong", "it wrote no output")

    def _check(self, call: Callable[..., Any]) -> Outcome:
        try:
            return self._judged(self._run(call, self._inputs))
        except (RuntimeError, OSError, NotInterpretable):
            raise  # the card may have faulted, and then the worker must go
        except Exception as error:
            status = next((status for kind, status in STATUS_OF.items() if isinstance(error, kind)), "crashed")
            return Outcome(status, f"{type(error).__name__}: {error}".strip())

    def _restore(self, given: Inputs) -> None:
        for now, was in zip(tensors_in(given), tensors_in(self._inputs), strict=True):
            _bytes(now).copy_(_bytes(was))

    def _enter(self, candidate: Candidate, laps: int) -> tuple[Outcome, Turn | None]:
        call = self._case.reference if candidate.kernel.peer else self._case.bound(candidate.config)
        outcome = Outcome("ok") if candidate.kernel.peer else self._check(call)
        if outcome.status != "ok":
            return outcome, None
        kept: list[Any] = [None] * len(self.copies)  # so that outputs cycle through memory as inputs do

        def run(place: int) -> None:
            kept[place] = None
            kept[place] = call(*self.copies[place])

        calls = [partial(run, place) for place in range(len(self.copies))]
        calls[0]()  # whatever it compiles must be done before the capture
        try:
            with _never_waiting() if self.problem.on_gpu else nullcontext():
                calls[0]()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return Outcome("refused", "it waits for the card, so it cannot be timed in a CUDA graph"), None
        turn = graph_of(calls, laps) if self.problem.on_gpu else Rotation(calls, self._cursor)
        return replace(outcome, cold=self._cold), turn

    def time_together(self, *args: Any, **kwargs: Any) -> list[Outcome]:
        """What works in place would otherwise go on from the last contender's results."""
        outcomes = super().time_together(*args, **kwargs)
        if _changed(self.copies[0], self._inputs):
            for given in self.copies:
                self._restore(given)
        return outcomes

    def _recheck(self, candidate: Candidate, turn: Turn) -> Outcome:
        """On a GPU, from a graph: a launch that misses the capture would have been timed as free."""
        call = self._case.bound(candidate.config)
        if not self.problem.on_gpu:
            return self._check(call)
        given, returned = copy.deepcopy(self._inputs), []
        with _poisoning():
            replay = captured(lambda: returned.append(call(*given)))
        torch.cuda.synchronize()
        self._restore(given)
        replay()
        return self._judged(_outputs(returned, given, self._inputs, self._updated))

    def interpret(self, candidate: Candidate, chip: Machine) -> Outcome:
        try:
            with interpreting():
                return self._check(self._case.bound(candidate.config))
        except NotInterpretable as error:
            return Outcome("refused", str(error))

    def requests(self, configs: Sequence[Config], chip: Machine) -> list[bytes]:
        """What each would compile, for `precompile`. One that fails here will fail its own trial."""
        pickles = []
        for config in configs:
            found: list[private.Request] = []
            with suppress(Exception):
                call = partial(self._case.bound(config), *copy.deepcopy(self._inputs))
                found = private.requests_of(call, None if self.problem.on_gpu else chip)
            pickles.append(packed(found, "a Triton function"))
        return pickles


def precompile(pickled: bytes, machine: Machine) -> Outcome:
    try:
        return Outcome("ok", resources=triton_compiler.precompile(pickle.loads(pickled), machine))
    except (Refusal, CompileError) as error:
        return Outcome(error.status, str(error))
