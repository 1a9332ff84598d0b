"""Keeps a C library's debugging lines out of the user's output."""

import ctypes
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STDOUT = 1
_redirecting = threading.Lock()


@contextmanager
def without_lines(start: bytes) -> Iterator[None]:
    """All else that the process prints meanwhile, from any thread, comes out at the end."""
    with _redirecting, tempfile.TemporaryFile() as held, os.fdopen(os.dup(STDOUT), "wb") as real:
        os.dup2(held.fileno(), STDOUT)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(real.fileno(), STDOUT)
            held.seek(0)
            real.writelines(line for line in held if not line.startswith(start))
