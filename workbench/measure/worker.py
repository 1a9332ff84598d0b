"""A replaceable process that runs functions. It is started afresh, never forked, since CUDA does not survive a fork."""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from . import heartbeat

START_SECONDS = 300
POLL_SECONDS = 0.05


class WorkerLost(RuntimeError):
    """The worker died, hung or raised, and has been ended. The next call starts another."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Cancelled(Exception):
    pass


class Role(NamedTuple):
    niceness: int = 0
    threads: int = 0  # torch's; 0 leaves them as they are
    gpu: str = ""  # the only one that it sees, as CUDA_VISIBLE_DEVICES names it


def surroundings() -> tuple[dict[str, str], str]:
    """What a new worker would inherit: its environment and its folder."""
    paths = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return os.environ | {"PYTHONPATH": paths}, os.getcwd()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


class Worker:
    def __init__(self, stop: threading.Event, role: Role) -> None:
        self.stop, self.role = stop, role
        self.started_at, self.started_in = 0.0, surroundings()
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Returns at once; the imports go on in the background."""
        if self.alive:
            return
        self.close()
        ours, theirs = socket.socketpair()
        self._connection, self._ready = Connection(ours.detach()), False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.started_at, self.started_in = time.time(), surroundings()
        environment = self.started_in[0] | ({"CUDA_VISIBLE_DEVICES": self.role.gpu} if self.role.gpu else {})
        with theirs:
            # In a session of its own, Ctrl-C spares it, and one signal ends it with its compilers.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, (theirs.fileno(), *self.role[:2]))],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        """The `seconds` start again with each `heartbeat.beat`."""
        if self.stop.is_set():
            raise Cancelled
        self.start()
        try:
            if not self._ready:
                self._ready = self._receive(START_SECONDS)
            self._connection.send((function, args))
            while (answer := self._receive(seconds)) is None:
                pass
            failure, value = answer
            if failure:
                raise WorkerLost(failure, value)
            return value
        except (EOFError, OSError):
            reason = self._cause_of_death()
            self.close()
            # No kernel's fault sends that signal: the system does, when memory runs out.
            raise WorkerLost("out_of_resources" if "SIGKILL" in reason else "crashed", reason) from None
        except BaseException:
            self.close()
            raise

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not self._connection.poll(POLL_SECONDS):
            if self.stop.is_set():
                raise Cancelled
            if time.monotonic() > deadline:
                raise WorkerLost("timed_out", f"it gave no answer in {seconds:.0f} s")
        return self._connection.recv()

    def _cause_of_death(self) -> str:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last_words = self._log.read().decode(errors="replace").strip()
        cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return f"the worker {cause}" + (f": {last_words}" if last_words else "")

    def close(self) -> None:
        if process := self._process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            self._connection.close()
            self._log.close()
            self._process = None


def _die_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written: this returns when the parent is gone, however it ended
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, threads: int) -> None:
    gc.disable()  # it would find nothing, and take a fifth of the import's time
    import torch

    gc.freeze()
    gc.enable()
    if threads:
        torch.set_num_threads(threads)
    connection.send(True)
    heartbeat.beat.connect(lambda: connection.send(None))
    while True:
        try:
            function, args = connection.recv()
            connection.send(("", function(*args)))
        except Exception as error:
            short = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
            connection.send(("out_of_resources" if short else "crashed", first_line(error)))


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.nice(int(sys.argv[2]))
    _serve(Connection(int(sys.argv[1])), int(sys.argv[3]))
