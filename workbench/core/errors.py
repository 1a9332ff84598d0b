"""Why a configuration cannot run, with the status that its trial gets; and where in a file an error lies."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(ValueError):
    """A kernel does not take this problem or this configuration."""

    status = "refused"


class OutOfResources(Refusal):
    """A configuration needs more shared memory or registers than the chip has."""

    status = "out_of_resources"


class CompileError(RuntimeError):
    """The compiler rejected a kernel."""

    status = "compile_error"


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Starts the message of any ValueError with the place that was being read."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
