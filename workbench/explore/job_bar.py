"""Run, Cancel, and how a job is going."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import anywidget
import ipywidgets as widgets
from IPython.display import HTML, display

from .job import Progress

NARROW = {"width": "96px", "flex": "none"}


class InterruptButton(anywidget.AnyWidget):
    """Cancel, for work within a cell. An ordinary button's click would wait for that cell to end."""

    _esm = """
    function render({ model, el }) {
      el.innerHTML = `<button class="jupyter-widgets jupyter-button widget-button" style="width: 96px">
        <i class="fa fa-stop"></i>Cancel</button>`;
      el.firstChild.onclick = (event) => {
        event.currentTarget.disabled = true;
        model.widget_manager.kernel.interrupt();
      };
    }
    export default { render };"""


def _time_left(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{max(5, 5 * round(seconds / 5))} s"


def status_of(progress: Progress) -> str:
    text = progress.stage if progress.phase == "Running" and progress.stage else progress.phase
    if progress.phase == "Cancelled" and progress.stage:
        text += f", since {progress.stage}"
    if progress.total:
        text += f": {progress.done} of {progress.total}"
    if progress.phase == "Running" and progress.seconds_left:
        text += f", about {_time_left(progress.seconds_left)} left"
    return text + ("…" if progress.running and not progress.total else "")


def _remarks(texts: Sequence[str], role: str, colour: str) -> str:
    style = f"color: var(--jp-{colour}-color1); line-height: 1.5; white-space: pre-wrap"
    return "".join(f'<div role="{role}" style="{style}">{escape(text)}</div>' for text in texts if text)


class JobBar(widgets.VBox):
    def __init__(self) -> None:
        self.run_button = widgets.Button(description="Run", button_style="primary", icon="play", layout=NARROW)
        self.cancel_button = widgets.Button(description="Cancel", icon="stop", layout=NARROW)
        self.gauge = widgets.FloatProgress(max=1, layout={"width": "160px", "flex": "none"})
        self.status, self.error, self.warnings = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._row = widgets.HBox([self.run_button, self.cancel_button, self.gauge, self.status])
        super().__init__([self._row, self.error, self.warnings])

    @contextmanager
    def within_cell(self) -> Iterator[None]:
        usual, button = self._row.children, InterruptButton()
        self._row.children = [button if each is self.cancel_button else each for each in usual]
        try:
            yield
        finally:
            self._row.children = usual
            button.layout.close()
            button.close()

    def draw(self, progress: Progress, error: str) -> None:
        self.status.value = escape(status_of(progress))
        self.gauge.value = 1 if progress.phase == "Done" else progress.done / max(progress.total, 1)
        self.error.value = _remarks([error], "alert", "error")
        self.warnings.value = _remarks(progress.warnings, "status", "warn")
        self.run_button.disabled = progress.running
        self.cancel_button.disabled = progress.phase != "Running"


def add_cancel_button(bar: Any) -> None:
    """Under a tqdm in a notebook, until that closes."""
    if getattr(bar, "container", None) is None:
        return
    button, close_bar = InterruptButton(), bar.close
    shown = display(button, display_id=True)  # apart, since tqdm counts on its own box's children

    def close() -> None:
        if button.comm is not None:
            shown.update(HTML(""))
            button.close()
        close_bar()

    bar.close = close
