"""What the explorers share: controls, the figure widget, and the frame around them."""

import copy
import itertools
from base64 import b64encode
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from ..core import Trial
from ..tuning.results import Results
from .job import Job, Work

LIVE, RECORDED = "live", "recorded"
STYLE = {"description_width": "initial"}


def number(description: str, value: int) -> widgets.IntText:
    return widgets.IntText(value, description=description, style=STYLE, layout={"width": "125px"})


def menu(description: str, options: Iterable[Any], **more: Any) -> widgets.Dropdown:
    layout = {"width": "max-content", "margin": "2px 10px 2px 2px"}
    return widgets.Dropdown(options=list(options), description=description, style=STYLE, layout=layout, **more)


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})


def provenance(trials: list[Trial], source: str) -> str:
    """Says where figures come from, so that a recorded one never passes for this machine's."""
    card = trials[0].machine.name
    if source == RECORDED:
        return f"recorded on {card}, not measured here"
    return f"measured here on {card}" if source == LIVE else f"compiled for {card}, not run"


class Explorer(widgets.VBox):
    """A job, its trials so far, and their export. Subclasses add controls and a figure."""

    def __init__(self, figure: go.Figure) -> None:
        super().__init__()
        self.trials: list[Trial] = []
        self.shown_source = LIVE
        self.figure = go.FigureWidget(figure.update_layout(width=940))
        self.job = Job(self.prepare, self._take)
        self.export_button = widgets.Button(description="Export CSV", icon="download", disabled=True)
        self.export_link = widgets.HTML()
        self.export_button.on_click(self.job.guarded(lambda _: self.export()))

    @property
    def results(self) -> Results:
        return Results(self.trials, recorded=self.shown_source == RECORDED)

    def prepare(self) -> Work:
        raise NotImplementedError

    def redraw(self) -> None:
        raise NotImplementedError

    def on_change(self, callback: Callable[[], None], *controls: widgets.ValueWidget) -> None:
        for control in controls:
            control.observe(self.job.guarded(lambda _: callback()), "value")

    def _take(self, trials: list[Trial]) -> None:
        self.trials = trials
        self.export_button.disabled = not trials
        self.redraw()

    def keep_for_reload(self) -> None:
        """A FigureWidget sends only changes, so a reloaded page would show its first data."""
        self.figure._widget_data = copy.deepcopy(self.figure._data)
        self.figure._widget_layout = copy.deepcopy(self.figure._layout)

    def export(self) -> Path:
        """Writes a new file beside the notebook, and offers it as a download too."""
        text = self.results.frame().to_csv(index=False)
        path = next(path for i in itertools.count(1) if not (path := Path(f"trials-{i}.csv")).exists())
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        link = f'<a download="{path}" href="data:text/csv;base64,{b64encode(text.encode()).decode()}">download</a>'
        self.export_link.value = f"Saved {escape(str(path))} (<u>{link}</u>)"
        return path
