"""Lets a worker's job show that it is getting on, so that a slow kernel is not taken for a hung one."""

import os
import sys
import threading
import time
from collections.abc import Callable

QUIET_SECONDS = 0.1  # between beats at least, so that quick jobs pay nothing


class _Heartbeat:
    def __init__(self) -> None:
        self._send: Callable[[], None] = lambda: None
        self._owner, self._last = (0, 0), 0.0
        self._imported: set[str] = set()

    def connect(self, send: Callable[[], None]) -> None:
        """Only this thread's beats are sent, since another's, or a fork's, could cut into an answer."""
        self._send, self._owner = send, (os.getpid(), threading.get_ident())
        sys.meta_path.insert(0, self)

    def __call__(self) -> None:
        now = time.monotonic()
        if now - self._last > QUIET_SECONDS and self._owner == (os.getpid(), threading.get_ident()):
            self._last = now
            self._send()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Finds nothing, but counts each new import as progress: on a busy machine a first trial's take seconds."""
        if name not in self._imported:
            self._imported.add(name)
            self()


beat = _Heartbeat()
