"""wb.kernel: a kernel from a notebook's cell, or a module of the user's."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import core
from ..core import Kernel, Space
from ..core.kernel import Builder
from ..core.problem import check_one_of
from ..formats import DTYPES, parse
from ..ops import OPS
from . import choice
from .catalog import catalog, user_kernels
from .user_kernels import UserKernel, members_of

Spaces = Space | Mapping[str, Iterable[int]] | None

on_define: list[Callable[[str], None]] = []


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


def kernel(op: str, space: Spaces = None, *, formats: Iterable[str] = tuple(DTYPES)) -> Callable[[Builder], Kernel]:
    """Makes a kernel of a function `(problem, args, config)` that returns its launches. Its name is the function's.

    The space's first configuration is the default, and a failed `assert` refuses one. `formats` are the elements that
    it takes, such as "bf16" or "int4". Defining it again replaces it.
    """
    check_one_of("op", op, tuple(OPS))
    elements = [parse(name).element.name for name in ([formats] if isinstance(formats, str) else formats)]
    plain = core.kernel(op, check_space(space), formats=tuple(elements), any_integers=True, priority=-100)

    def define(build: Builder) -> Kernel:
        _check_builder(build)
        made = UserKernel(**members_of(plain(build)))
        if made.is_in_package:
            return made  # the same text, moved to a file that the catalog finds
        if build.__name__ in catalog():
            raise ValueError(f"the package has a kernel named {build.__name__}; give this one another name")
        user_kernels[made.name] = made
        choice.forget()
        for listener in on_define:
            listener(made.name)
        return made

    return define
