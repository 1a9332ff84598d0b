"""A Kernel: one implementation of an op, with the space of its configurations."""

import importlib
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..formats import DTYPES, Format, parse
from .errors import Refusal
from .launch import Launch
from .machine import Machine
from .problem import PRODUCTS, Problem
from .space import Config, Space

Builder = Callable[[Problem, Any, Config], list[Launch]]

CPU = 0
ANYWHERE = range(1000)
# These may stand among a kernel's formats.
TABLES = "any weight of up to 4 bits"  # beside unquantized x
ANY_SCALES = "any scales"  # of such a weight, for the elements that it names
ANY_FORMAT = "any format"  # to quantize to
W4A8 = "int4 by 8-bit rows"


@dataclass(frozen=True, eq=False)
class Kernel:
    build: Builder
    ops: Collection[str]
    configs: Space | Callable[[Problem, Machine], Space]  # the likeliest first: that one is the default
    formats: Collection[str] = tuple(DTYPES)  # the elements that it takes
    any_integers: bool = False  # also packed codes and zero points, and quantized weights with unquantized x
    takes_options: bool = False  # of a product, which only the decoder sets
    archs: Container[int] = ANYWHERE
    needs: str = ""  # `archs` in words
    priority: int = 0  # with nothing tuned, the highest that applies runs
    peer: bool = False  # someone else's code: timed beside ours, never counted as ours
    declines: Callable[[Problem, Machine], str] | None = None  # any further reason to refuse a whole problem
    # For a peer at its best: prepares operands as it likes them, untimed, and returns just the call to time.
    bare: Callable[[Problem, Any], Callable[[], object]] | None = None
    bare_bits: int = 0  # what `bare` widens each weight to, if it does
    waits: Callable[[Problem], bool] | None = None  # whether `bare` waits for the card, so that no graph can hold it
    own_threads: bool = False  # on the CPU, it does not use torch's
    estimate: Callable[[Problem, Machine, Config], float] | None = None  # microseconds; infinity rules it out

    @property
    def name(self) -> str:
        return self.build.__name__

    def space(self, problem: Problem, machine: Machine) -> Space:
        return self.configs if isinstance(self.configs, Space) else self.configs(problem, machine)

    def knobs(self, problem: Problem, machine: Machine) -> tuple[str, ...]:
        return tuple(next(iter(self.space(problem, machine))))

    def _takes(self, form: Format, problem: Problem) -> bool:
        if problem.op == "quantize" and ANY_FORMAT in self.formats:
            return True
        if problem.weight_only and form.by_table and TABLES in self.formats:
            return True
        usual = not form.quantized or form.is_plain_byte or (self.any_integers and form.is_plain_integer)
        return form.element.name in self.formats and (usual or (problem.weight_only and ANY_SCALES in self.formats))

    def refusal(self, problem: Problem, machine: Machine) -> str:
        """Why no configuration of this kernel takes the problem; empty if some may."""
        if problem.op not in self.ops:
            return f"{self.name} computes {' and '.join(self.ops)}, not {problem.op}"
        if machine.arch not in self.archs:
            return f"{self.name} needs {self.needs}, and this is {f'sm_{machine.arch}' if machine.arch else 'the CPU'}"
        if problem.op in PRODUCTS and problem.options and not self.takes_options:
            return f"{self.name} does not take a product that is {problem.options[0][0]}"
        x, weight, out = parse(problem.x), parse(problem.weight), parse(problem.out)
        for form in (x, weight) if problem.has_weight else (x if x.quantized else out,):
            if not self._takes(form, problem):
                return f"{self.name} takes {', '.join(self.formats)}, not {form.label}"
        alike = (x.quantized, x.is_integer) == (weight.quantized, weight.is_integer)
        mixed = (self.any_integers and problem.weight_only) or (problem.w4a8 and W4A8 in self.formats)
        if not (alike or mixed) or (x.quantized and not x.is_plain_byte):
            return f"{self.name} does not multiply {x.label} by {weight.label}"
        return self.declines(problem, machine) if self.declines else ""

    def completions(self, problem: Problem, machine: Machine, given: Mapping[str, int]) -> Iterator[Config]:
        """`given`, with its missing knobs from each configuration of the space: those that agree most, first."""
        if reason := self.refusal(problem, machine):
            raise Refusal(reason)
        knobs = self.knobs(problem, machine)
        if unknown := [knob for knob in given if knob not in knobs]:
            raise Refusal(f"{self.name} has no knob {unknown[0]!r}; its knobs are: {', '.join(knobs) or 'none'}")
        donors = sorted(self.space(problem, machine), key=lambda config: -len(config.items() & given.items()))
        return iter(dict.fromkeys(Config({**donor, **given}) for donor in donors))

    def launches(self, problem: Problem, args: Any, config: Config) -> list[Launch]:
        """Raises Refusal, with the reason, for what this kernel does not take."""
        if reason := self.refusal(problem, args.machine):
            raise Refusal(reason)
        return self.build(problem, args, config)

    def needs_gpu(self, problem: Problem, machine: Machine) -> bool:
        """Whether its code is for a GPU although `archs` does not say so."""
        return False

    def snapshot(self) -> "Kernel":
        """A copy that later changes to the notebook cannot reach. One in a file is that already."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By name: pickle would look the builder up, and find this object in its place.
        return _import_kernel, (self.build.__module__, self.name)

    def __repr__(self) -> str:
        return f"Kernel({self.name})"


class Candidate(NamedTuple):
    kernel: Kernel
    config: Config


def _import_kernel(module: str, name: str) -> Kernel:
    found: Kernel = getattr(importlib.import_module(module), name)
    return found


def kernel(
    op: str | Collection[str], space: Space | Callable[[Problem, Machine], Space] | None = None, **traits: Any
) -> Callable[[Builder], Kernel]:
    """Makes a Kernel of a function `(problem, args, config) -> launches`. `traits` are Kernel's other fields."""
    return lambda build: Kernel(
        build, (op,) if isinstance(op, str) else op, Space() if space is None else space, **traits
    )
