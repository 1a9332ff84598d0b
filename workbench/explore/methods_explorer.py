"""The methods explorer: what each way of quantizing one model loses, and how long it takes."""

import os
import time
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..core import Problem
from ..core.problem import check_size
from ..models import load, restore
from ..models.calibration import batches_of, evaluating
from ..models.conversion import apply_recipe, held_in
from ..models.methods.aims import Aim
from ..models.methods.composition import methods_of
from ..models.methods.journal import Journal
from ..models.outputs import KL, Output
from ..models.planner import options_of
from ..models.quality import closeness
from ..models.recipes import Spec, check_model, entries_of
from ..models.texts import USUAL_MODEL, held_out
from . import notebook
from .charts import BLUE, Figure, axis, empty, figure
from .controls import number, row, text
from .explorer import Explorer, State, Work
from .job import Job

if TYPE_CHECKING:
    import pandas as pd

USUAL_METHODS = ("rtn", "awq", "gptq", "best")


class Result(NamedTuple):
    method: str
    loss: float  # on inputs that no method saw
    loss_name: str
    seconds: float


Results = Sequence[Result]


def _figure(found: Results, title: str) -> Figure:
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [each.loss for each in found],
        "y": [escape(each.method) for each in found],
        "text": [f"{each.loss:.3g}, in {each.seconds:.0f} s" for each in found],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": BLUE},
        "hoverinfo": "skip",
    }
    across = axis(found[0].loss_name, range=[0, 1.2 * max(each.loss for each in found)], showgrid=True)
    down = {"autorange": "reversed", "type": "category", "automargin": True}
    return figure([bars], title, 130 + 34 * len(found), xaxis=across, yaxis=down, showlegend=False)


class MethodsExplorer(Explorer[Results]):
    export_name = "methods"

    def __init__(
        self, given: Any, corpus: Any, tokenizer: Any, label: str, methods: str, sizes: tuple[int, int]
    ) -> None:
        super().__init__()
        self._given, self._corpus, self._tokenizer, self._length = given, corpus, tokenizer, sizes[1]
        is_loaded = isinstance(given, nn.Module)
        name = getattr(given, "name_or_path", "") or type(given).__name__ if is_loaded else os.fspath(given)
        self.name = self.asks("model", text("Model", name, disabled=is_loaded))
        self.format = self.asks("formats", text("Format", label))
        self.methods = self.asks("method", text("Methods", methods))
        self.windows = self.asks("windows", number("Windows", sizes[0]))
        controls = row(self.name, self.format), row(self.methods, self.windows)
        self.children = [*controls, self.bar, self.chart, row(self.export_button, self.note)]
        self.show(self.state)

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.state.answer or [], columns=list(Result._fields))

    def work(self, state: State[Results]) -> Work:
        (formats, *others), name = options_of(entries_of(state.asked["formats"])), state.asked["model"].strip()
        entries = [each.strip() for each in state.asked["method"].split(",") if each.strip()]
        if others or not entries:
            raise ValueError("give one format, and methods with commas between them, such as rtn, awq + gptq")
        aim, windows = Aim(formats.weight, formats.x), check_size("windows", state.asked["windows"])
        asked = {each: methods_of([part.strip() for part in each.split("+")], [aim]) for each in entries}

        def run(job: Job) -> None:
            job.report(f"Loading {name}")
            model, device, exact = self._given, Problem(1, 1, 1).device, list[Output]()
            if not isinstance(model, nn.Module):
                model = load(name, device=device, dtype=torch.float32 if device == "cpu" else None)
            if held_in(model):
                raise ValueError("model is already converted; call wb.restore first")
            parts = held_out(model, self._corpus, self._tokenizer, windows, self._length)
            (fitted, held), found = (batches_of(model, each) for each in parts), list[Result]()
            with evaluating(model), torch.no_grad():
                closeness(model, held, exact)
                for entry, methods in asked.items():
                    label = f"best: {methods.name}".replace(", ", " + ") if entry == "best" else entry
                    start, progress = time.monotonic(), lambda *counts, label=label: job.report(label, *counts)
                    apply_recipe(model, formats.spec, methods.all(), fitted, None, Journal(), progress)
                    try:
                        seconds, figures = time.monotonic() - start, closeness(model, held, exact)
                    finally:
                        restore(model)
                    loss = (figures["kl"], f"{KL}, nats") if "kl" in figures else (figures["relative_error"], "error")
                    found = [*found, Result(label, *loss, seconds)]
                    job.report("", len(found), len(asked), answer=found)

        return run

    def draw(self, state: State[Results]) -> None:
        title = escape(f"{state.asked['model']} in {state.asked['formats']}: the loss on inputs that no method saw")
        waiting = empty("The first method is under way." if state.progress.running else "Press Run")
        self.chart.figure = _figure(state.answer, title) if state.answer else waiting
        self.export_button.disabled = not state.answer

    def close(self) -> None:
        super().close()
        self._given = None


def methods(
    model: str | os.PathLike[str] | nn.Module = USUAL_MODEL,
    text: Any = None,
    *,
    tokenizer: Any = None,
    format: Spec = "int4/g64/asym",
    methods: Sequence[str | Sequence[str]] = USUAL_METHODS,
    windows: int = 16,
    length: int = 512,
    run: bool = False,
) -> MethodsExplorer:
    """Converts a model by each of `methods` in turn, and sets their losses side by side. It is left as it was.

    `text` is as for `wb.report`. The methods are fitted to its start, and judged on what follows. They round to
    `format`, and are fitted to `windows` of `length` tokens, by `tokenizer` or the model's own. With `run`, it starts
    at once.
    """
    given = model if isinstance(model, (str, os.PathLike)) else check_model(model)
    entries = [methods] if isinstance(methods, str) else methods
    listed = ", ".join(each if isinstance(each, str) else " + ".join(each) for each in entries)
    made = MethodsExplorer(given, text, tokenizer, options_of([format])[0].label, listed, (windows, length))
    notebook.owned_by_cell(made)
    if run:
        made.run_now()
    return made
