"""Run, Cancel, progress and errors. Work runs in a thread, since a busy cell would block every control."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import wraps
from html import escape
from typing import Any, Generic, TypeVar

import ipywidgets as widgets

from ..core import Trial
from ..measure.timer import release_thread_team
from ..tuning.results import Results
from ..tuning.session import Session

REDRAW_SECONDS = 0.3

Work = Callable[[Session], object]
Steps = Iterator[int]  # after each step, how many there are in all
AnyWork = TypeVar("AnyWork")

_card = threading.Lock()  # two explorers at once would spoil each other's times


class Job(widgets.VBox, Generic[AnyWork]):
    """`prepare` reads the controls and returns the work."""

    def __init__(self, prepare: Callable[[], AnyWork]) -> None:
        self._prepare = prepare
        self._thread: threading.Thread | None = None
        self._drawn_at = 0.0
        narrow = {"width": "96px", "flex": "none"}
        self.run_button = widgets.Button(description="Run", button_style="primary", icon="play", layout=narrow)
        self.cancel_button = widgets.Button(description="Cancel", icon="stop", disabled=True, layout=narrow)
        self.progress = widgets.IntProgress(layout={"width": "160px", "flex": "none"})
        self.status, self.error = widgets.HTML(), widgets.HTML()
        self.run_button.on_click(self.guarded(lambda _: self.start()))
        self.cancel_button.on_click(self.guarded(lambda _: self.cancel()))
        super().__init__([widgets.HBox([self.run_button, self.cancel_button, self.progress, self.status]), self.error])

    def show_error(self, text: str) -> None:
        self.error.value = f'<div role="alert" style="color: var(--jp-error-color1, #b00020)">{escape(text)}</div>'

    def guarded(self, callback: Callable[..., object]) -> Callable[..., None]:
        """Jupyter hides a callback's exception; this shows it."""

        @wraps(callback)
        def call(*args: Any) -> None:
            try:
                callback(*args)
            except Exception as error:
                self.show_error(f"{type(error).__name__}: {error}")

        return call

    @property
    def running(self) -> bool:
        return self.run_button.disabled is True

    def start(self) -> None:
        if self.running:
            return
        self.error.value = ""
        work = self._prepare()
        if not _card.acquire(blocking=False):
            raise RuntimeError("another explorer is running; wait for it, or press its Cancel")
        self.run_button.disabled, self.cancel_button.disabled = True, False
        self.status.value, self.progress.value = "Starting…", 0
        self._reset()
        release_thread_team()
        self._thread = threading.Thread(target=self.guarded(self._run), args=(work,), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def cancel(self) -> None:
        raise NotImplementedError

    def _reset(self) -> None:
        raise NotImplementedError

    def _perform(self, work: AnyWork) -> bool:
        """Whether it was cancelled."""
        raise NotImplementedError

    def _draw(self) -> tuple[int, int]:
        """Shows what is finished, and counts it and the whole."""
        raise NotImplementedError

    def _show(self, state: str) -> None:
        done, total = self._draw()
        self.progress.max = max(total, done, 1)
        self.progress.value = done
        self.status.value = f"{state}: {done} of {self.progress.max}"
        self._drawn_at = time.monotonic()

    def _on_progress(self) -> None:
        if time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._show("Running")

    def _run(self, work: AnyWork) -> None:
        state = "Failed"
        try:
            state = "Cancelled" if self._perform(work) else "Done"
        finally:
            _card.release()
            try:
                self._show(state)
            finally:
                self.run_button.disabled, self.cancel_button.disabled = False, True


class TrialJob(Job[Work]):
    """Measures in a Session. `take` is given the trials so far."""

    def __init__(self, prepare: Callable[[], Work], take: Callable[[list[Trial]], None]) -> None:
        super().__init__(prepare)
        self._take = take
        self._reset()

    def cancel(self) -> None:
        self._session.cancel()

    def _reset(self) -> None:
        self._session = Session(self._on_progress)

    def _perform(self, work: Work) -> bool:
        return self._session.run(work).interrupted

    def _draw(self) -> tuple[int, int]:
        trials = list(self._session.trials)
        self._take(trials)
        return len(Results(trials)), self._session.total


class StepJob(Job[Steps]):
    """Runs a generator, and can be cancelled between its steps."""

    def __init__(self, prepare: Callable[[], Steps], redraw: Callable[[], None]) -> None:
        super().__init__(prepare)
        self._redraw = redraw
        self._reset()

    def cancel(self) -> None:
        self._cancelled = True

    def _reset(self) -> None:
        self._cancelled, self._done, self._total = False, 0, 0

    def _perform(self, work: Steps) -> bool:
        for total in work:
            self._done, self._total = self._done + 1, total
            if self._cancelled:
                return True
            self._on_progress()
        return False

    def _draw(self) -> tuple[int, int]:
        self._redraw()
        return self._done, self._total
