"""Workers that wait a while for the next measurement, which then need not import torch again in each."""

import os
import sys
import sysconfig
import threading
import time
from pathlib import Path
from types import ModuleType

from . import harness
from .worker import Role, Worker, WorkerLost, surroundings

IDLE_SECONDS = 120.0
RELEASE_SECONDS = 30.0
INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

_waiting: dict[Worker, threading.Timer] = {}
_lock = threading.Lock()


def idle_seconds() -> float:
    given = os.environ.get("WORKBENCH_IDLE_SECONDS") or str(IDLE_SECONDS)
    if not given.replace(".", "", 1).isdecimal():
        raise ValueError(f"WORKBENCH_IDLE_SECONDS is {given!r}; it must be a number of seconds, 0 or more")
    return min(float(given), threading.TIMEOUT_MAX - time.time())


def _claim(worker: Worker) -> bool:
    with _lock:
        if timer := _waiting.pop(worker, None):
            timer.cancel()
        return timer is not None


def _end(worker: Worker) -> None:
    if _claim(worker):
        worker.close()


def dismiss() -> None:
    for worker in list(_waiting):
        _end(worker)


def _is_edited_since(moment: float) -> bool:
    """Whether a module of the user's, among those loaded here, has been written to since then."""
    modules = [each for name, each in list(sys.modules.items()) if not name.startswith("torch.")]
    files = [str(vars(module).get("__file__")) for module in modules if type(module) is ModuleType]
    # Triton's launchers and Inductor's kernels are new modules too, but no worker holds an old copy of them.
    paths = [Path(file) for file in files if file.endswith(".py") and not file.startswith(INSTALLED)]
    return any(path.exists() and path.stat().st_mtime >= moment for path in paths)


def take(stop: threading.Event, role: Role, count: int = 1) -> list[Worker]:
    """Those that wait, and then new ones. One that a new worker would differ from is ended."""
    idle_seconds()  # a bad value should not wait for the end of the work to say so
    waiting, now = list(_waiting), surroundings()
    edited = bool(waiting) and _is_edited_since(min(worker.started_at for worker in waiting))
    taken: list[Worker] = []
    for worker in waiting:
        if edited or worker.started_in != now:
            _end(worker)
        elif worker.role == role and len(taken) < count and _claim(worker):
            worker.stop = stop
            taken.append(worker)
    return taken + [Worker(stop, role) for _ in range(count - len(taken))]


def keep(worker: Worker, holds_operands: bool) -> None:
    """Ends it if it cannot be kept."""
    seconds, worker.stop = idle_seconds(), threading.Event()
    if not (seconds and worker.alive):
        return worker.close()
    try:
        if holds_operands:
            worker.call(RELEASE_SECONDS, harness.release)
    except WorkerLost:
        return None
    with _lock:
        _waiting[worker] = timer = threading.Timer(seconds, _end, [worker])
        timer.daemon = True
        timer.start()


def start_ahead(role: Role) -> None:
    """Has a worker wait for a measurement that is likely to come. Its imports go on in the background."""
    if idle_seconds():
        (worker,) = take(threading.Event(), role)
        worker.start()
        keep(worker, holds_operands=False)
