"""Run, Cancel, progress and errors. Work runs in a thread, since a busy cell would block every control."""

import threading
import time
from collections.abc import Callable
from functools import wraps
from html import escape
from typing import Any

import ipywidgets as widgets

from ..core import Trial
from ..tuning.results import Results
from ..tuning.session import Session

REDRAW_SECONDS = 0.3

Work = Callable[[Session], None]

_card = threading.Lock()  # two explorers at once would spoil each other's times


class Job(widgets.VBox):
    """`prepare` reads the controls and returns the work. `draw` shows the trials so far."""

    def __init__(self, prepare: Callable[[], Work], draw: Callable[[list[Trial]], None]) -> None:
        self._prepare, self._draw = prepare, draw
        self._session: Session | None = None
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
        self._session = Session(self._on_progress)
        self._thread = threading.Thread(target=self.guarded(self._run), args=(self._session, work), daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        if self._session:
            self._session.cancel()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _show(self, state: str) -> None:
        assert self._session
        trials = list(self._session.trials)
        done = len(Results(trials))
        self.progress.max = max(self._session.total, done, 1)
        self.progress.value = done
        self._draw(trials)
        self.status.value = f"{state}: {done} of {self.progress.max}"
        self._drawn_at = time.monotonic()

    def _on_progress(self) -> None:
        if time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._show("Running")

    def _run(self, session: Session, work: Work) -> None:
        state = "Failed"
        try:
            state = "Cancelled" if session.run(work).interrupted else "Done"
        finally:
            _card.release()
            try:
                self._show(state)
            finally:
                self.run_button.disabled, self.cancel_button.disabled = False, True
