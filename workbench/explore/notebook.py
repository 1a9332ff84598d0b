"""What the explorers need of a notebook: which cell made a widget, and word of an interrupt."""

import signal
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import ipywidgets as widgets
from IPython import get_ipython

Owned = TypeVar("Owned", bound=widgets.Widget)

_made: dict[str, tuple[str, list[widgets.Widget]]] = {}  # by cell: its latest run, and what that made


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _request() -> Mapping[str, Any]:
    return kernel.get_parent() if (kernel := _kernel()) else {}


def current_run() -> str:
    """Tells one run of a cell from every other. Empty outside a notebook."""
    return str(_request().get("header", {}).get("msg_id", ""))


def _close_made_by(cell: str) -> None:
    for widget in _made.pop(cell, ("", []))[1]:
        widget.close()


def owned_by_cell(widget: Owned) -> Owned:
    """It is closed when its cell makes others, or is deleted. Each widget left open slows every reload."""
    if cell := _request().get("metadata", {}).get("cellId"):
        if cell in _made and _made[cell][0] != current_run():
            _close_made_by(cell)
        _made.setdefault(cell, (current_run(), []))[1].append(widget)
    return widget


def parts_of(widget: widgets.Widget) -> list[widgets.Widget]:
    """Itself, and all the widgets within it."""
    within = (*(getattr(widget, name, None) for name in ("layout", "style", "spec")), *getattr(widget, "children", ()))
    return [widget, *(part for each in within if isinstance(each, widgets.Widget) for part in parts_of(each))]


def listen(on_interrupt: Callable[[], None]) -> None:
    """Has Interrupt Kernel call this, whether or not a cell is running, and closes what deleted cells made."""

    def after_cell(result: Any) -> None:
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            on_interrupt()
        for cell in _request().get("metadata", {}).get("deletedCells", ()):
            _close_made_by(cell)

    if (kernel := _kernel()) is None:
        return
    get_ipython().events.register("post_run_cell", after_cell)
    # Between cells ipykernel puts back the handler that it saved, which ignores the signal.
    if getattr(kernel, "saved_sigint_handler", None) is signal.SIG_IGN:
        kernel.saved_sigint_handler = lambda *_: on_interrupt()
