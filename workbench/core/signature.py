"""A Signature: how an op reads a Problem. It is all that the tuner and the explorers know of an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
    sizes: Mapping[str, str]  # its own name for each of m, n, k and batch that it has
    formats: Sequence[str] = ()  # of all its tensors alike. With none, `check` decides
    fields: Sequence[str] = ()  # those of Problem's other fields that it reads
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, each with its default
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # of an option that is no flag or count
    shaping: Sequence[str] = ()  # sizes that the main loop is built around: no winner carries over to another
    unseen: Sequence[str] = ()  # options that a call cannot know, so that a winner serves for any value
    varying: str = ""  # the size that changes from call to call
    buckets: tuple[int, ...] = (1,)  # of that size; after the last, they double
    check: "Callable[[Problem], None] | None" = None
    call: "Callable[[Problem], PublicCall] | None" = None
    # Of a user's op.
    version: str = ""  # of its reference and inputs: a trial that was checked against others is not current
    definition: object = None  # it goes with a problem to other processes, and registers itself there

    @property
    def titles(self) -> dict[str, str]:
        return {place: name.replace("_", " ").capitalize() for place, name in self.sizes.items()}

    @cached_property
    def places(self) -> dict[str, str]:
        """Which of m, n, k and batch holds each of its sizes."""
        return {name: place for place, name in self.sizes.items()}


SIGNATURES: dict[str, Signature] = {}  # by op; `workbench.ops` fills it
