"""Long work, in a thread, since a busy cell would block the controls. Only one job runs: two would spoil times."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from ..measure.timer import release_thread_team
from ..measure.worker import Cancelled

STEADY_SECONDS = 2.0  # of work, before its pace tells the time left


class Progress(NamedTuple):
    phase: str = ""  # "Running" or "Stopping"; then "Done", "Cancelled" or "Failed"
    stage: str = ""
    done: int = 0
    total: int = 0
    seconds_left: float | None = None
    error: Exception | None = None
    warnings: tuple[str, ...] = ()

    @property
    def running(self) -> bool:
        return self.phase in ("Running", "Stopping")


class Job:
    """`on_change` is called, from any thread, with the job and whatever its work has found."""

    _latest: ClassVar["Job | None"] = None
    _starting = threading.Lock()

    def __init__(self, work: Callable[["Job"], object], on_change: Callable[..., None]) -> None:
        self.progress = Progress("Running")
        self._work, self._on_change = work, on_change
        self._on_cancel: Callable[[], None] = lambda: None
        self._why_cancelled: str | None = None
        self._paced_from: tuple[float, int] | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._finished = threading.Event()

    def start(self) -> None:
        """It takes over from the job that is running."""
        release_thread_team()
        with Job._starting:
            self._previous, Job._latest = Job._latest, self
        if self._previous:
            self._previous.cancel("another job has started")
        self._thread.start()

    @classmethod
    def cancel_any(cls) -> None:
        if cls._latest:
            cls._latest.cancel("the kernel was interrupted")

    def cancel(self, why: str = "") -> None:
        """Returns at once, and takes no lock, so a signal handler may call it."""
        if self._why_cancelled is None:
            self._why_cancelled = why
            self._on_cancel()

    def on_cancel(self, callback: Callable[[], None]) -> None:
        self._on_cancel = callback
        self.check()

    def check(self) -> None:
        if self._why_cancelled is not None:
            raise Cancelled

    @property
    def stopping(self) -> bool:
        return self._why_cancelled is not None and self.progress.running

    def wait(self) -> None:
        self._finished.wait()

    def report(self, stage: str = "", done: int = 0, total: int = 0, **found: Any) -> None:
        """For the work to call. Raises Cancelled, once it has passed on what was found."""
        now, seconds_left = time.monotonic(), None
        if stage != self.progress.stage or not self._paced_from or not self.progress.done:
            self._paced_from = now, done  # stored results come all at once, and a first step has more to set up
        since, before = self._paced_from
        if done > before and now - since > STEADY_SECONDS:
            seconds_left = (now - since) / (done - before) * (total - done)
        self.progress = self.progress._replace(stage=stage, done=done, total=total, seconds_left=seconds_left)
        self._on_change(self, **found)
        self.check()

    def finish(self, **found: Any) -> None:
        """For the work to call, where it is too late to cancel."""
        self._why_cancelled = None
        self._on_change(self, **found)

    @contextmanager
    def _showing_warnings(self) -> Iterator[None]:
        """Jupyter would drop this thread's, or print them under another cell."""
        usual = warnings.showwarning

        def show(message: Warning | str, *more: Any, **named: Any) -> None:
            if threading.current_thread() is not self._thread:
                return usual(message, *more, **named)
            self.progress = self.progress._replace(warnings=(*dict.fromkeys([*self.progress.warnings, str(message)]),))

        warnings.filterwarnings("default", category=UserWarning, append=True)  # forgets those that were shown before
        warnings.showwarning = show
        try:
            yield
        finally:
            warnings.showwarning = usual

    def _run(self) -> None:
        ending: dict[str, Any] = {"phase": "Done", "stage": ""}
        try:
            if self._previous:
                self._previous.wait()
            self._previous = None
            self.check()
            with self._showing_warnings():
                self._work(self)
        except Cancelled:
            ending = {"phase": "Cancelled", "stage": self._why_cancelled or ""}
        except Exception as error:
            ending = {"phase": "Failed", "stage": "", "error": error.with_traceback(None)}
        try:
            self.progress = self.progress._replace(seconds_left=None, **ending)
            self._on_change(self)
        finally:
            del self._work, self._on_change  # the latest job is kept, and they may hold a model
            self._finished.set()
