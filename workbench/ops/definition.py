"""wb.op: an op from its reference in PyTorch, in a cell or in a file of this folder."""

import inspect
import pickle
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch

from ..backends.python_code import packed
from ..backends.reach import code_digest
from ..core import Machine, Problem, Signature
from ..core.errors import gist
from ..formats import parse
from . import OPS, declaration, register
from .declaration import PLACES, check_asks_for, check_name, with_what_it_names
from .function import Truth

Function = Callable[..., Any]
Tensors = dict[str, torch.Tensor]

PEERS_LENIENCY = 256  # another library sums in its own order, and need only compute the same thing

on_define: list[Callable[[], None]] = []


class _Expected(NamedTuple):
    truth: Truth
    names: Sequence[str]

    def judge(self, args: Any, *, peer: bool = False) -> tuple[float, str]:
        truth = replace(self.truth, leniency=PEERS_LENIENCY) if peer else self.truth
        return truth.judge([getattr(args, name) for name in self.names])


def _widened(value: Any) -> Any:
    is_float = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return value.to(torch.complex128 if value.is_complex() else torch.float64) if is_float else value


@dataclass(frozen=True, eq=False, repr=False)
class DefinedOp:
    """It has the members of op.py. Calling it runs the best kernel that is known, or else the reference."""

    reference: Function
    sizes: Mapping[str, str]
    formats: Sequence[str]
    count_flops: Function
    count_traffic: Function | None
    make_inputs: Function | None
    made: Sequence[str] | Mapping[str, Function]  # its outputs
    in_place: Mapping[str, str]
    choices: Mapping[str, Sequence[Any]]
    peer: Function | None
    peer_waits: bool
    tolerance: float | None
    pickled: bytes = field(default=b"", kw_only=True)  # of a copy in another process: what it was made from

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def is_in_package(self) -> bool:
        return self.reference.__module__.startswith("workbench.ops.")

    def __post_init__(self) -> None:
        """Plain attributes, which torch.compile can read."""
        parameters = declaration.parameters_of(self.reference, self.choices)
        axes = declaration.axes_of(self.sizes, list(parameters.tensors))
        vars(self).update(_parameters=parameters, _axes=axes, __doc__=self.reference.__doc__)
        vars(self)["__signature__"] = inspect.signature(self.reference)

    @property
    def parameters(self) -> declaration.Parameters:
        found: declaration.Parameters = self._parameters  # type: ignore[attr-defined]
        return found

    @property
    def axes(self) -> dict[str, tuple[declaration.Axis, ...]]:
        return self._axes  # type: ignore[attr-defined]

    @cached_property
    def signature(self) -> Signature:
        names = dict.fromkeys(size for axes in self.axes.values() for size, _ in axes if not size.startswith("_"))
        if not 0 < len(names) <= len(PLACES):
            raise ValueError(f"sizes names {len(names)} sizes; it must name 1 to 4, and start any others with _")
        own = inspect.signature(self.make_inputs).parameters.values() if self.make_inputs else ()
        unseen = {each.name: each.default for each in own if each.kind == each.KEYWORD_ONLY}
        unseen = {name: default for name, default in unseen.items() if name not in self.parameters.options}
        return Signature(
            dict(zip(PLACES, names, strict=False)),
            formats=self.formats,
            options=self.parameters.options | unseen,
            choices=self.choices,
            unseen=tuple(unseen),
            version="" if self.is_in_package else code_digest(self.reference, self.make_inputs, self.tolerance),
            definition=None if self.is_in_package else self,
        )

    @property
    def SIGNATURES(self) -> dict[str, Signature]:
        return {self.name: self.signature}

    @cached_property
    def Args(self) -> Any:
        return namedtuple("Args", [*self.axes, *self.made, *self.parameters.numbers, "machine"])

    def problem(self, x: Any = None, *, device: str = "", **sizes_and_options: Any) -> Problem:
        """One of this op, from its sizes and options by name. `x` is the format; by default, its first."""
        sizes = {name: sizes_and_options.pop(name, 0) for name in self.signature.places}
        return Problem(op=self.name, x=x or self.formats[0], device=device, sizes=sizes, options=sizes_and_options)

    def _facts(self, problem: Problem) -> dict[str, Any]:
        sizes = {name: problem.size(name) for name in self.signature.places}
        return {**sizes, **self.signature.options, **dict(problem.options), "dtype": parse(problem.x).dtype}

    def _random(self, problem: Problem) -> Tensors:
        facts = self._facts(problem)
        if not self.make_inputs:
            shapes = {name: [facts[size] + more for size, more in axes] for name, axes in self.axes.items()}
            return {name: torch.randn(shape, dtype=facts["dtype"]) for name, shape in shapes.items()}
        made = with_what_it_names(self.make_inputs, facts)
        listed = made if isinstance(made, tuple | list) else [made]
        if len(listed) > len(self.axes) or not all(isinstance(each, torch.Tensor | None) for each in listed):
            raise TypeError(f"inputs of {self.name} must return its tensors, in this order: {', '.join(self.axes)}")
        tensors = {name: each.detach() for name, each in zip(self.axes, listed, strict=False) if each is not None}
        for name, size in declaration.sizes_in(self.axes, tensors).items():
            if size != facts.get(name, size):
                raise ValueError(f"inputs of {self.name} made tensors with {name} = {size}, and not {facts[name]}")
        return tensors

    def results(self, function: Function, tensors: Mapping[str, Any], values: Mapping[str, Any]) -> Tensors:
        """Those that the reference, or the peer, gives."""
        returned = function(*(tensors.get(name) for name in self.axes), **values)
        listed = returned if isinstance(returned, tuple | list) else [returned]
        if len(listed) != len(self.made) or not all(isinstance(each, torch.Tensor | None) for each in listed):
            raise TypeError(f"{function.__name__} must return a tensor for each of outputs: {', '.join(self.made)}")
        return {name: each for name, each in zip(self.made, listed, strict=True) if each is not None}

    def empty_outputs(self, stand_ins: Tensors, values: Mapping[str, Any]) -> Tensors:
        """As stand-ins."""
        if not isinstance(self.made, Mapping):
            try:
                found = self.results(self.reference, stand_ins, values)
            except RuntimeError as error:
                raise ValueError(
                    f"{self.name} fails on meta tensors, which should tell its outputs' shapes ({gist(str(error))}). "
                    "If it needs real values, give wb.op `outputs` as functions that make empty ones"
                ) from error
        else:
            offered = dict.fromkeys(self.axes) | stand_ins | dict(values)
            found = {name: with_what_it_names(make, offered) for name, make in self.made.items()}
        return {name: torch.empty_like(each, device="meta") for name, each in found.items() if each is not None}

    def _values(self, problem: Problem, args: Any = None) -> dict[str, Any]:
        numbers = {name: getattr(args, name, usual) for name, usual in self.parameters.numbers.items()}
        return {name: problem.option(name) for name in self.parameters.options} | numbers

    def args(self, tensors: Mapping[str, Any], numbers: Mapping[str, float], machine: Machine) -> Any:
        return self.Args(**dict.fromkeys([*self.axes, *self.made]) | {**tensors, **numbers}, machine=machine)

    def _tensors(self, problem: Problem, device: str, seed: int) -> Tensors:
        cards = [torch.device(device).index or torch.cuda.current_device()] if device.startswith("cuda") else []
        with torch.random.fork_rng(cards), torch.device(device):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[card] for card in cards)):
                generator.manual_seed(seed)
            made = {name: each.to(device) for name, each in self._random(problem).items()}
        stand_ins = {name: each.to("meta") for name, each in made.items()}
        outputs = self.empty_outputs(stand_ins, self._values(problem))
        return made | {name: torch.empty_like(each, device=device) for name, each in outputs.items()}

    @cached_property
    def _stand_ins(self) -> Callable[[Problem], Tensors]:
        return lru_cache(maxsize=64)(partial(self._tensors, device="meta", seed=0))

    def inputs(self, problem: Problem, machine: Machine, device: str, seed: int = 0) -> Any:
        tensors = self._stand_ins(problem) if device == "meta" else self._tensors(problem, device, seed)
        return self.args(tensors, self.parameters.numbers, machine)

    def outputs(self, problem: Problem) -> tuple[str, ...]:
        return tuple(name for name in self.made if name in self._stand_ins(problem))

    def bound(self, function: Function, problem: Problem, args: Any) -> Callable[[], Tensors]:
        return partial(self.results, function, args._asdict(), self._values(problem, args))

    def by_definition(self, problem: Problem, args: Any, function: Function | None = None) -> None:
        with torch.no_grad():
            for name, result in self.bound(function or self.reference, problem, args)().items():
                getattr(args, name).copy_(result)

    def expected(self, problem: Problem, args: Any) -> _Expected:
        given = {name: each for name in self.axes if (each := getattr(args, name)) is not None}
        copies = {name: each.clone() for name, each in given.items()}
        exact = plain = self.bound(self.reference, problem, args._replace(**copies))()
        if changed := [name for name in given if not torch.allclose(given[name], copies[name], 0, 0, equal_nan=True)]:
            raise ValueError(f"{self.name} changes {changed[0]} in place; a reference must return its results instead")
        with suppress(RuntimeError, TypeError):  # it need not take float64
            exact = self.bound(self.reference, problem, args._make(map(_widened, args)))()
        return _Expected(Truth([*exact.values()], [*plain.values()], self.tolerance), [*plain])

    def flops(self, problem: Problem) -> int:
        return int(with_what_it_names(self.count_flops, self._facts(problem)))

    def traffic(self, problem: Problem) -> int:
        if self.count_traffic:
            return max(1, int(with_what_it_names(self.count_traffic, self._facts(problem))))
        return sum(each.nbytes for each in self._stand_ins(problem).values())

    def awkward_shapes(self) -> list[dict[str, int]]:
        lengths = (1, 1, 1, 1), (3, 130, 2, 5), (257, 7, 33, 1), (2, 1, 1030, 3)
        return [dict(zip(self.signature.sizes, each, strict=False)) for each in lengths]

    def __call__(self, *tensors: torch.Tensor | None, **keywords: Any) -> Any:
        from ..functional.defined import call

        return call(self, tensors, keywords)

    @cached_property
    def _packed(self) -> bytes:
        members = {each.name: getattr(self, each.name) for each in fields(self) if not each.kw_only}
        return self.pickled or packed(members, f"op {self.name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return (_by_name, (self.name,)) if self.is_in_package else (_opened, (self.name, self._packed))

    def __repr__(self) -> str:
        return f"Op({self.name}{inspect.signature(self.reference)})"


def _by_name(name: str) -> Any:
    return OPS[name]


def _register(made: DefinedOp) -> DefinedOp:
    register(made)
    for listener in on_define:
        listener()
    return made


def _opened(name: str, pickled: bytes) -> DefinedOp:
    """A worker learns an op from the problems that it is sent. The process that defined it keeps its own."""
    known = OPS.get(name)
    if isinstance(known, DefinedOp) and known.pickled in (b"", pickled):
        return known
    return _register(DefinedOp(**pickle.loads(pickled), pickled=pickled))


def _check(made: DefinedOp) -> None:
    signature, (tensors, _, numbers) = made.signature, made.parameters
    check_name("the op", made.name)
    if made.name != made.name.lower():
        raise ValueError(f"the op is named {made.name!r}; its name must be in lower case")
    if made.name == "function" or (made.name in OPS and not OPS[made.name].SIGNATURES[made.name].definition):
        raise ValueError(f"the package has an op named {made.name}; give this one another name")
    names = [*tensors, *made.made, *numbers, *signature.options, *signature.places]
    for name in names:
        check_name(f"a part of {made.name}", name)
        if names.count(name) > 1:
            raise ValueError(f"{made.name} has two things named {name}; give each tensor, size and option its own")
    if unknown := [name for name in made.choices if name not in signature.options]:
        raise ValueError(f"choices has {unknown[0]!r}; the options are: {', '.join(signature.options) or 'none'}")
    if not all(output in made.made and tensor in tensors for output, tensor in made.in_place.items()):
        raise ValueError(f"in_place is {made.in_place!r}; it must give, for an output, the tensor that it may replace")
    if not made.make_inputs and any(size.startswith("_") for axes in made.axes.values() for size, _ in axes):
        raise ValueError("sizes has one that starts with _, which no problem gives; inputs must make the tensors")
    if made.tolerance is not None and not (isinstance(made.tolerance, float) and 0 < made.tolerance < 1):
        raise ValueError(f"tolerance is {made.tolerance!r}; it must be a relative error between 0 and 1, or None")
    facts = [*signature.places, *signature.options, "dtype"]
    check_asks_for("flops", made.count_flops, facts)
    for argument, function in (("traffic", made.count_traffic), ("inputs", made.make_inputs)):
        if function is not None:
            check_asks_for(argument, function, facts)
    for name, function in made.made.items() if isinstance(made.made, Mapping) else ():
        check_asks_for(f"outputs[{name!r}]", function, [*tensors, *made.parameters.options])


def op(
    sizes: Mapping[str, str],
    *,
    flops: Function,
    traffic: Function | None = None,
    inputs: Function | None = None,
    outputs: Sequence[str] | Mapping[str, Function] = ("out",),
    formats: Sequence[Any] = ("fp32", "bf16", "fp16"),
    choices: Mapping[str, Sequence[Any]] | None = None,
    in_place: Mapping[str, str] | None = None,
    peer: Function | None = None,
    peer_waits: bool = False,
    tolerance: float | None = None,
) -> Callable[[Function], DefinedOp]:
    """Makes an op of its reference: a function in PyTorch of tensors and then, after a `*`, of flags and numbers.

    `sizes` names each tensor's axes, as in `{"x": "rows cols"}`. `flops`, `traffic` in bytes, and `inputs` are
    functions of whichever sizes, options and `dtype` they name. By default the inputs are Gaussian, and the traffic is
    that of every tensor once. `outputs` names what it returns, and `peer` is timed in the reference's place.

    The op has the function's name. `wb.kernel` gives it kernels, `.problem(...)` poses a problem for `wb.sweep` and the
    explorers, and a call of it runs the winner. Defining it again replaces it. `formats` are those that it takes, and
    `choices` the values of an option that is no flag or count. `in_place` gives, for an output, the input that it may
    replace. `peer_waits` says that no CUDA graph can hold the peer, and `tolerance` replaces the error that is allowed.
    """
    listed = [formats] if isinstance(formats, str | torch.dtype) else formats
    forms = [parse(each, "formats") for each in listed]
    if not forms or any(form.quantized or form.name == "tf32" for form in forms):
        raise ValueError(f"formats is {formats!r}; it must list floats that need no scale, such as 'bf16' or 'fp64'")

    def define(reference: Function) -> DefinedOp:
        if not inspect.isfunction(reference):
            raise TypeError(f"wb.op is on {reference!r}; it goes on a plain function")
        names, results = tuple(form.name for form in forms), (outputs,) if isinstance(outputs, str) else outputs
        traits = in_place or {}, choices or {}, peer, peer_waits, tolerance
        _check(made := DefinedOp(reference, sizes, names, flops, traffic, inputs, results, *traits))
        return _register(made)

    return define
