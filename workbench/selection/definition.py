"""wb.kernel: a kernel from a notebook's cell, or a module of the user's."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from .. import core
from ..backends.reach import code_digest
from ..core import Kernel, Space
from ..core.kernel import Builder
from ..core.problem import check_one_of
from ..core.signature import SIGNATURES
from ..formats import DTYPES, parse
from ..ops import OPS
from ..ops.definition import DefinedOp
from . import choice
from .catalog import catalog, user_kernels
from .user_kernels import UserKernel, members_of

Spaces = Space | Mapping[str, Iterable[int]] | None

on_define: list[Callable[[str], None]] = []
_versions: dict[str, dict[str, Kernel]] = {}  # of each of the user's kernels, the last two, by their code's digest


def earlier_version(name: str) -> Kernel | None:
    """The user's kernel as it was before its code last changed."""
    versions = [*_versions.get(name, {}).values()]
    return versions[0] if len(versions) == 2 and name in user_kernels else None


def _keep_version(made: Kernel) -> None:
    """Now, since the next run of its cell replaces the functions that it names before it gets here."""
    known, version = _versions.get(made.name, {}) if made.name in user_kernels else {}, code_digest(made.build)
    with suppress(TypeError):  # a sweep will say what cannot be sent
        others = [each for each in known.items() if each[0] != version]
        _versions[made.name] = dict([*others[-1:], (version, made.snapshot())])


def check_space(space: object) -> Space | None:
    if isinstance(space, Mapping):
        return Space(**space)
    if space is not None and not (isinstance(space, Space) and len(space)):
        raise TypeError(f"space is {space!r}; it must be a wb.Space, such as wb.Space(block_m=[64, 128])")
    return space


def _check_builder(build: Any) -> None:
    try:
        inspect.signature(build).bind("problem", "args", "config")
        if inspect.isfunction(build):
            return
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"wb.kernel is on {build!r}; it goes on a function of (problem, args, config) that returns launches"
    )


def kernel(
    op: str | DefinedOp, space: Spaces = None, *, formats: Iterable[str] | None = None
) -> Callable[[Builder], Kernel]:
    """Makes a kernel of a function `(problem, args, config)` that returns its launches. Its name is the function's.

    The space's first configuration is the default, and a failed `assert` refuses one. `formats` are the elements that
    it takes, such as "bf16" or "int4". Defining it again replaces it. `op` is one such as "linear" or "attention", or
    what `wb.op` made.
    """
    check_one_of("op", op := op.name if isinstance(op, DefinedOp) else op, tuple(OPS))
    if formats is None:
        formats = SIGNATURES[op].formats if isinstance(OPS[op], DefinedOp) else DTYPES
    elements = [parse(name).element.name for name in ([formats] if isinstance(formats, str) else formats)]
    plain = core.kernel(op, check_space(space), formats=tuple(elements), any_integers=True, priority=-100)

    def define(build: Builder) -> Kernel:
        _check_builder(build)
        made = UserKernel(**members_of(plain(build)))
        if made.is_in_package:
            return made  # the same text, moved to a file that the catalog finds
        if build.__name__ in catalog():
            raise ValueError(f"the package has a kernel named {build.__name__}; give this one another name")
        _keep_version(made)
        user_kernels[made.name] = made
        choice.forget()
        for listener in on_define:
            listener(made.name)
        return made

    return define
