"""A Signature: how an op reads a Problem. It is all that the tuner and the explorers know of an op."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .problem import Problem


class Argument(NamedTuple):
    shape: tuple[int, ...]
    format: str
    column_major: bool = False


class PublicCall(NamedTuple):
    """The function of `wb` that poses a problem."""

    function: str
    arguments: Sequence[Argument]
    keywords: Mapping[str, object]


@dataclass(frozen=True)
class Signature:
    sizes: Mapping[str, str]  # those of m, n, k and batch that it has, and what a user calls each
    formats: Sequence[str] = ()  # of all its tensors alike. With none, `check` decides
    fields: Sequence[str] = ()  # those of Problem's other fields that it reads
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, each with its default
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # of an option that is no flag or count
    shaping: Sequence[str] = ()  # sizes that the main loop is built around: no winner carries over to another
    check: "Callable[[Problem], None] | None" = None
    call: "Callable[[Problem], PublicCall] | None" = None


@cache
def signatures() -> dict[str, Signature]:
    """Ops are found in their folder as kernels are, so that a new one needs no edit here."""
    found = importlib.import_module("workbench.ops").OPS
    return {name: op.SIGNATURES[name] for name, op in found.items()}
