"""Why a configuration cannot run, with the status that its trial gets; and where in a file an error lies."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Refusal(ValueError):
    """A kernel does not take this problem or this configuration."""

    status = "refused"


class OutOfResources(Refusal):
    """A configuration needs more shared memory or registers than the chip has."""

    status = "out_of_resources"


class CompileError(RuntimeError):
    """The compiler rejected a kernel."""

    status = "compile_error"


def gist(message: str) -> str:
    """Of a compiler's message, the first line that names an error."""
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    return next((line for word in ("fatal", "error") for line in lines if word in line.lower()), lines[0])


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Starts the message of any ValueError with the place that was being read."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def needed(package: str, user: str) -> Any:
    """Imports a package when it is first used, and says how to get it where it is absent."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{user} needs {package}. Install with: pip install {package.replace('_', '-')}") from error
