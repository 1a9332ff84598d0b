"""An explorer has one state. Controls and jobs only replace it, and all that is on the page is drawn from it."""

import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import ipywidgets as widgets
from IPython.display import display

from . import exports, notebook
from .charts import Chart, Point
from .job import Job, Progress
from .job_bar import JobBar

if TYPE_CHECKING:
    import pandas as pd

REDRAW_SECONDS = 0.3
UNTRUSTED = "An explorer. To see it, run this cell again, or choose Trust Notebook in the command palette."

Answer = TypeVar("Answer")
Values = Mapping[str, Any]
Work = Callable[[Job], object]  # it reports an `answer`, and may report a `note`


@dataclass(frozen=True)
class State(Generic[Answer]):
    """What belongs to a question, or to a view, is shown only beside that one. So no two parts can disagree."""

    asked: Values = field(default_factory=dict)  # the controls that decide what Run measures
    view: Values = field(default_factory=dict)  # those that decide how it is shown
    found: tuple[Values, Answer] | None = None  # the latest answer, after its question
    job: tuple[Values, Progress] | None = None
    note: tuple[Values, Values, str] | None = None  # such as where an export went
    error: str = ""  # of the latest action

    def with_values(self, part: str, values: Values) -> "State[Answer]":
        """`part` is "asked" or "view"."""
        changes: dict[str, Any] = {part: {**getattr(self, part), **values}}
        return replace(self, **changes)

    @property
    def answer(self) -> Answer | None:
        return self.found[1] if self.found and self.found[0] == self.asked else None

    @property
    def progress(self) -> Progress:
        return self.job[1] if self.job and self.job[0] == self.asked else Progress()

    @property
    def noted(self) -> str:
        return self.note[2] if self.note and self.note[:2] == (self.asked, self.view) else ""


class Explorer(widgets.VBox, Generic[Answer]):
    export_name = "trials"
    passing: Sequence[str] = ()  # parts of the view that a new question or run puts back to None

    def __init__(self) -> None:
        super().__init__()
        self.add_class("wb-explorer")
        self.state: State[Answer] = State(view=dict.fromkeys(self.passing))
        self._lock = threading.RLock()  # cells, controls and the job each have a thread
        self._job: Job | None = None
        self._drawing, self._drawn_at, self._draw_is_due = False, 0.0, False
        self._controls: dict[str, Any] = {}
        self._offered: dict[str, tuple[object, object]] = {}  # the options and value that each is known to show
        self._shown_by = ""
        self.bar, self.note = JobBar(), widgets.HTML()
        self.chart = self.new_chart(self.on_click)
        self.export_button = self.button("Export CSV", "download", self.export)
        self.bar.run_button.on_click(lambda _: self.attempt(self.run))
        self.bar.cancel_button.on_click(lambda _: self.attempt(self.cancel))

    # What each explorer supplies

    def work(self, state: State[Answer]) -> Work:
        """What Run does. Bad input raises here, so that it costs no earlier answer."""
        raise NotImplementedError

    def draw(self, state: State[Answer]) -> None:
        raise NotImplementedError

    def frame(self) -> "pd.DataFrame":
        """The table of what is shown."""
        raise NotImplementedError

    def on_click(self, point: Point) -> None: ...

    def settled(self, state: State[Answer]) -> State[Answer]:
        """With whatever must follow a change of a control."""
        return state

    # Controls

    def _bind(self, part: str, name: str, control: Any) -> Any:
        def changed(change: Values) -> None:
            with self._lock:
                if not self._drawing:
                    self._offered[name] = getattr(control, "options", None), change["new"]
                    self.attempt(partial(self.change, part, **{name: change["new"]}))

        self._controls[name] = control
        first = None if name in self.passing else control.value
        self.state = self.state.with_values(part, {name: first})
        control.observe(changed, "value")
        return control

    def asks(self, name: str, control: Any) -> Any:
        """`name` is that of the argument which it gives, so that errors can be put in the control's words."""
        return self._bind("asked", name, control)

    def views(self, name: str, control: Any) -> Any:
        return self._bind("view", name, control)

    def button(self, description: str, icon: str, action: Callable[[], object]) -> widgets.Button:
        made = widgets.Button(description=description, icon=icon, layout={"width": "max-content"})
        made.on_click(lambda _: self.attempt(action))
        return made

    def new_chart(self, on_click: Callable[[Point], None] = lambda _: None) -> Chart:
        made = Chart()
        made.on_click, made.on_shown = lambda point: self.attempt(partial(on_click, point)), self._send_all
        return made

    def offer(self, name: str, value: object, options: Sequence[Any] | None = None) -> None:
        """Draws a control. One that already shows this is left alone, since the user may be changing it."""
        control = self._controls[name]
        wanted = getattr(control, "options", None) if options is None else tuple(options)
        if self._offered.get(name) != (wanted, value):
            self._offered[name] = wanted, value
            with control.hold_sync():
                if options is not None:
                    control.options = wanted
                control.value = value

    def worded(self, error: Exception) -> str:
        """With each argument called what its control is."""
        labels = {name: each.description for name, each in self._controls.items() if each.description}

        def named(found: re.Match[str]) -> str:
            entry = f", entry {int(found[2]) + 1}," if found[2] else ""
            return labels[found[1]] + entry if found[1] in labels else found[0]

        text = re.sub(r"(?<![\w/.'])(\w+)(?:\[(\d+)\])?(?:\[\d\])?(?= (?:is|has) |, \d)", named, str(error))
        return text if isinstance(error, ValueError | TypeError | OSError) else f"{type(error).__name__}: {text}"

    # Changes of state

    def change(self, part: str, **values: Any) -> None:
        """A new question stops the job that was answering the old one."""
        with self._lock:
            state = self.settled(self.state.with_values(part, values))
            if state.asked != self.state.asked:
                state = self._afresh(state)
                self.cancel("its settings were changed")
            self.show(state)

    def _afresh(self, state: State[Answer]) -> State[Answer]:
        return state.with_values("view", dict.fromkeys(self.passing))

    def attempt(self, action: Callable[[], object]) -> None:
        """Jupyter hides a callback's exception; this shows it."""
        with self._lock:
            self.state = replace(self.state, error="")
            try:
                action()
            except Exception as error:
                self.state = replace(self.state, error=self.worded(error))
            self.show(self.state)

    def show(self, state: State[Answer]) -> None:
        with self._lock:
            self.state, self._draw_is_due = state, False
            if self.comm is None:
                return
            self._drawing = True
            try:
                self.draw(state)
            except Exception as error:
                state = replace(state, error=self.worded(error))
            finally:
                self._drawing, self._drawn_at = False, time.monotonic()
            failure = state.progress.error
            self.note.value = state.noted
            self.bar.draw(state.progress, state.error or (self.worded(failure) if failure else ""))

    def _show_soon(self) -> None:
        def show() -> None:
            with self._lock:
                if self._draw_is_due:
                    self.show(self.state)

        if not self._draw_is_due:
            self._draw_is_due = True
            timer = threading.Timer(self._drawn_at + REDRAW_SECONDS - time.monotonic(), show)
            timer.daemon = True
            timer.start()

    def _send_all(self) -> None:
        """A page that is reloading drops the changes that come meanwhile."""
        with self._lock:
            for part in notebook.parts_of(self):
                part.send_state()

    # Jobs

    def start(self, work: Work) -> None:
        began = self.state

        def on_change(job: Job, answer: Answer | None = None, note: str = "") -> None:
            with self._lock:
                if job is not self._job:
                    return
                progress = job.progress._replace(phase="Stopping") if job.stopping else job.progress
                self.state = replace(
                    self.state,
                    job=(began.asked, progress),
                    found=self.state.found if answer is None else (began.asked, answer),
                    note=(began.asked, began.view, note) if note else self.state.note,
                )
                self._show_soon() if progress.running else self.show(self.state)

        with self._lock:
            self._job = Job(work, on_change)
            self.show(replace(began, job=(began.asked, self._job.progress), note=None))
            self._job.start()

    def run(self) -> None:
        if not self.state.progress.running:
            work, self.state = self.work(self.state), self._afresh(self.state)
            self.start(work)

    def cancel(self, why: str = "") -> None:
        with self._lock:
            if self._job and self.state.job and self.state.job[1].running:
                self._job.cancel(why)
                self.state = replace(self.state, job=(self.state.job[0], self.state.job[1]._replace(phase="Stopping")))

    def wait(self) -> None:
        if self._job:
            self._job.wait()

    def run_now(self, button: widgets.Button | None = None) -> bool:
        """Within the cell, so that the next cannot disturb the times, but in view. Says whether it came to its end."""
        if notebook.current_run() not in ("", self._shown_by):
            self._ipython_display_()
            self._shown_by = notebook.current_run()
        (button or self.bar.run_button).click()
        try:
            with self.bar.within_cell():
                self.wait()
        except KeyboardInterrupt:
            self.cancel("the kernel was interrupted")
            self.wait()  # it may have the user's model in its hands
            raise
        return self.state.progress.phase == "Done" and not self.state.error

    # The page

    def export(self) -> Path:
        """Writes a new file beside the notebook, and offers it as a download too."""
        path, link = exports.write_csv(self.frame(), self.export_name)
        self.show(replace(self.state, note=(self.state.asked, self.state.view, link)))
        return path

    def _ipython_display_(self) -> None:
        if not self._shown_by or self._shown_by != notebook.current_run():  # else `run_now` has shown it
            display(self._repr_mimebundle_() | {"text/plain": UNTRUSTED}, raw=True)

    def close(self) -> None:
        """Stops its job, and takes it off the page. What it found can still be read."""
        if getattr(self, "comm", None) is None:
            return
        with self._lock:
            self.cancel("its explorer was closed")
            _, *parts = notebook.parts_of(self)
            super().close()
            for part in parts:
                part.close()
