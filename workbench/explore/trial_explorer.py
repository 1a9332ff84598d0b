"""What the explorers of trials share: their sources, a job that measures, and the table of what is shown."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from ..core import Machine, Problem, Trial
from ..core.problem import PRODUCTS, check_one_of
from ..core.signature import SIGNATURES
from ..measure.worker import Cancelled
from ..selection.catalog import contenders, find
from ..tuning.results import Results
from ..tuning.search import check_problem
from ..tuning.session import Session
from .charts import Figure, empty
from .controls import menu, prose
from .explorer import Explorer, State, Work
from .job import Job

if TYPE_CHECKING:
    import pandas as pd

LIVE, RECORDED = "live", "recorded"
RECORDED_LABEL = "recorded H100 trials"

Trials = Sequence[Trial]


def provenance(trials: Trials, source: str) -> str:
    """Says where figures come from, so that a recorded one never passes for this machine's."""
    card = escape(trials[0].machine.name)
    if source == RECORDED:
        return f"recorded on {card}, not measured here"
    if source == LIVE:
        return f"measured here on {card}"
    interpreted = any(trial.method == "interpret" for trial in trials)
    return f"compiled for {card}, {'checked in the interpreter' if interpreted else 'not run'}"


def is_square(problem: Problem) -> bool:
    """Whether n follows m along a curve, as self-attention's keys follow its queries. A layer's N never does."""
    return not problem.has_weight and problem.m == problem.n


def with_rows(problem: Problem, m: int) -> Problem:
    return replace(problem, m=m, n=m if is_square(problem) else problem.n)


def doubling_up_to(largest: Problem) -> list[Problem]:
    return [with_rows(largest, m) for m in sorted({largest.m, *(2**power for power in range(largest.m.bit_length()))})]


def family_of(op: str) -> tuple[str, ...]:
    """The ops whose kernels and recordings one explorer offers."""
    return PRODUCTS if op in PRODUCTS else (op,)


def check_explorable(given: object) -> Problem:
    """A quantizer's format is its output's, for which there is no control."""
    problem = check_problem(given)
    check_one_of(
        "problem.op", problem.op, [op for op, each in SIGNATURES.items() if "weight" in each.fields or each.formats]
    )
    return problem


def obstacle(problem: Problem, machine: Machine, kernel: str | None = None) -> str:
    """Why no kernel of ours, or not this one, can run the problem there; empty if one can."""
    if kernel is not None:
        needs_gpu = not machine.arch and find(kernel).needs_gpu(problem, machine)
        return find(kernel).refusal(problem, machine) or (
            f"{kernel} needs a GPU, and this is the CPU" if needs_gpu else ""
        )
    try:
        if contenders(problem, machine):
            return ""
    except ValueError:  # nor does any peer
        pass
    return f"No kernel of ours takes {problem.label} on {f'sm_{machine.arch}' if machine.arch else 'a CPU'}"


def measuring(work: Callable[[Session], object], **options: Any) -> Work:
    """Its answer is the trials so far."""

    def run(job: Job) -> None:
        def report() -> None:
            job.report("", len(Results(session.trials)), session.total, answer=tuple(session.trials))

        session = Session(report, **options)
        job.report(answer=())
        job.on_cancel(session.cancel)
        if session.run(work).interrupted:
            raise Cancelled

    return run


class TrialExplorer(Explorer[Trials]):
    def __init__(self, has_recordings: bool, more_sources: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__()
        sources = [("this machine", LIVE), *[(RECORDED_LABEL, RECORDED)] * has_recordings, *more_sources]
        self.source = self.asks("source", menu("Source", sources))
        self.caption = widgets.HTML()

    def recorded(self, state: State[Trials]) -> Trials:
        raise NotImplementedError

    def measure(self, state: State[Trials]) -> Work:
        """Raises a ValueError that says what to choose instead, where there is nothing to measure."""
        raise NotImplementedError

    def trials(self, state: State[Trials]) -> Trials:
        """Those that are shown. A recording costs nothing, so it does not wait for Run."""
        return self.recorded(state) if state.asked["source"] == RECORDED else state.answer or ()

    def work(self, state: State[Trials]) -> Work:
        if state.asked["source"] != RECORDED:
            return self.measure(state)
        count = len(Results(self.trials(state)))
        return lambda job: job.report("", count, count)

    def nothing_yet(self, state: State[Trials]) -> Figure:
        try:
            self.measure(state)
        except (ValueError, TypeError) as error:
            return empty(self.worded(error))
        return empty("The first trial is under way." if state.progress.running else "Press Run")

    def draw_caption(self, state: State[Trials], *remarks: str) -> None:
        self.caption.value = "".join(map(prose, remarks))
        self.export_button.disabled = not self.trials(state)

    @property
    def results(self) -> Results:
        state = self.state
        return Results(self.trials(state), recorded=state.asked["source"] == RECORDED)

    def frame(self) -> "pd.DataFrame":
        return self.results.frame()


def left_out(trials: Trials) -> str:
    failed = next((trial for trial in trials if not trial.ok), None)
    return f"{failed.problem.label} is left out. {failed.status}: {failed.reason}" if failed else ""
