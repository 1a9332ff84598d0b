"""Trials as a table."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from html import escape
from typing import TYPE_CHECKING, Any

from ..core import Resources, Trial
from ..ops import OPS

if TYPE_CHECKING:
    import pandas as pd

MEASURES = ("time_us", "spread", "peer_us", "speedup", "tflops", "roofline_share", "error")
SHOWN_ROWS = 12


def rank(trial: Trial) -> tuple[bool, bool, bool, float]:
    """Ours before peers, and finalists, who met head to head, before those that were timed alone."""
    if trial.method == "sweep" and trial.speedup:
        return not trial.ok, not trial.ours, True, -trial.speedup
    return not trial.ok, not trial.ours, trial.method == "sweep", trial.time_us or 0.0


def row(trial: Trial) -> dict[str, Any]:
    problem = trial.problem
    moved = OPS[problem.op].traffic(problem)
    used = asdict(trial.resources) if trial.resources else dict.fromkeys(field.name for field in fields(Resources))
    return {
        "problem": problem.label,
        "kernel": trial.kernel,
        "status": trial.status,
        **{measure: getattr(trial, measure) for measure in MEASURES},
        "gbs": moved / trial.time_us / 1e3 if trial.time_us else None,
        "ceiling_gbs": moved / trial.memory_floor_us / 1e3 if trial.memory_floor_us else None,
        **used,
        **trial.config,  # a CPU kernel's `threads` is a knob, and a GPU kernel's a resource
        "limit": trial.limit,
        **{name: getattr(problem, name) for name in ("m", "n", "k", "batch")},
        "ours": trial.ours,
        "peer": trial.peer,
        "cold": trial.cold,
        "method": trial.method,
        "machine": trial.machine.name,
    }


class Results:
    """The latest trial of each configuration: problem by problem, the best first."""

    def __init__(self, trials: Iterable[Trial], *, interrupted: bool = False, recorded: bool = False) -> None:
        latest: dict[str, dict[object, Trial]] = {}
        for trial in trials:
            latest.setdefault(trial.problem.key, {})[trial.kernel, trial.config] = trial
        self._groups = [sorted(group.values(), key=rank) for group in latest.values()]
        self.trials = tuple(trial for group in self._groups for trial in group)
        self.interrupted, self.recorded = interrupted, recorded

    @property
    def winners(self) -> list[Trial]:
        """The best trial of each problem on which anything ran."""
        return [group[0] for group in self._groups if group[0].ok]

    @property
    def best(self) -> Trial:
        """The winner; of several problems, the one that gains most on its peer."""
        if not self.winners:
            why = f"; the first {self.trials[0].status}: {self.trials[0].reason}" if self.trials else ""
            raise ValueError(f"none of the {len(self)} trials ran rightly{why}")
        return max(self.winners, key=lambda trial: trial.speedup or 0.0)

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        knobs = list(dict.fromkeys(knob for trial in self.trials for knob in trial.config))
        if not self.trials:
            return pd.DataFrame(columns=["problem", "kernel", "status", *MEASURES])
        table = pd.DataFrame([{**row(trial), "recorded": self.recorded} for trial in self.trials])
        first = ["problem", "kernel", "status", *MEASURES, *knobs]
        table = table[first + [column for column in table if column not in first]]
        return table.astype(dict.fromkeys(MEASURES, float) | dict.fromkeys(knobs, "Int64"))

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def __len__(self) -> int:
        return len(self.trials)

    def _heading(self) -> str:
        cards = ", ".join(dict.fromkeys(trial.machine.name for trial in self.trials))
        where = f"recorded on {cards}, not measured here" if self.recorded else f"measured on {cards or 'nothing'}"
        failed = sum(not trial.ok for trial in self.trials)
        return f"{len(self)} trials {where}" + f"; {failed} failed" * bool(failed) + "; interrupted" * self.interrupted

    def _summary(self) -> "pd.DataFrame":
        """One problem's leaders, or each problem's best."""
        several = len(self._groups) > 1
        table = Results([group[0] for group in self._groups] if several else self.trials[:SHOWN_ROWS]).frame()
        columns = ["problem", "kernel", "status", "time_us", "peer_us", "speedup", "tflops", "roofline_share"]
        knobs = [] if several else list(dict.fromkeys(knob for t in self.trials[:SHOWN_ROWS] for knob in t.config))
        return table[columns[not several :] + knobs].round(2)

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self._summary().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._heading())}</p>{self._summary().to_html(index=False, na_rep='', border=0)}"
