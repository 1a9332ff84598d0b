"""Run, Cancel, and how a job is going."""

import _thread
from collections.abc import Sequence
from html import escape
from typing import Any

import ipywidgets as widgets

from .job import Progress

NARROW = {"width": "96px", "flex": "none"}


def _cancel_button() -> widgets.Button:
    return widgets.Button(description="Cancel", icon="stop", layout=NARROW)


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
        self.cancel_button = _cancel_button()
        self.gauge = widgets.FloatProgress(max=1, layout={"width": "160px", "flex": "none"})
        self.status, self.error, self.warnings = widgets.HTML(), widgets.HTML(), widgets.HTML()
        first = widgets.HBox([self.run_button, self.cancel_button, self.gauge, self.status])
        super().__init__([first, self.error, self.warnings])

    def draw(self, progress: Progress, error: str) -> None:
        self.status.value = escape(status_of(progress))
        self.gauge.value = 1 if progress.phase == "Done" else progress.done / max(progress.total, 1)
        self.error.value = _remarks([error], "alert", "error")
        self.warnings.value = _remarks(progress.warnings, "status", "warn")
        self.run_button.disabled = progress.running
        self.cancel_button.disabled = progress.phase != "Running"


def add_cancel_button(bar: Any) -> None:
    """To a tqdm in a notebook. It does what Interrupt Kernel does."""

    def cancel(_: object) -> None:
        if not bar.disable:  # as a closed one is
            _thread.interrupt_main()

    if box := getattr(bar, "container", None):
        box.children += (button := _cancel_button(),)
        button.on_click(cancel)
        bar.container.observe(lambda _: button.close(), "comm")
