"""Trials as a table."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from html import escape
from typing import TYPE_CHECKING, Any

from ..core import Resources, Trial
from ..core.errors import gist
from ..core.trial import rank
from ..ops import OPS

if TYPE_CHECKING:
    import pandas as pd

MEASURES = ("time_us", "spread", "peer_us", "speedup", "tflops", "roofline_share", "error")
SPEEDS = ("time_us", "peer_us", "speedup", "tflops", "roofline_share")
RESOURCES = ("registers", "shared_bytes", "spill_bytes")
SHOWN_ROWS, SHOWN_FAILURES = 12, 3


def row(trial: Trial) -> dict[str, Any]:
    problem = trial.problem
    moved = OPS[problem.op].traffic(problem) if problem.op in OPS else None
    used = asdict(trial.resources) if trial.resources else dict.fromkeys(field.name for field in fields(Resources))
    return {
        "problem": problem.label,
        "kernel": trial.kernel,
        "status": trial.verdict,
        **{measure: getattr(trial, measure) for measure in MEASURES},
        "gbs": moved / trial.time_us / 1e3 if moved and trial.time_us else None,
        "ceiling_gbs": moved / trial.memory_floor_us / 1e3 if moved and trial.memory_floor_us else None,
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
    """The latest trial of each configuration: for each problem and machine, the best first."""

    def __init__(self, trials: Iterable[Trial], *, interrupted: bool = False, recorded: bool = False) -> None:
        latest: dict[object, dict[object, Trial]] = {}
        for trial in trials:
            latest.setdefault((trial.problem.key, trial.machine), {})[trial.kernel, trial.config] = trial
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

    @property
    def _untimed(self) -> bool:
        return any(trial.method in ("compile", "interpret") for trial in self.trials)

    def _heading(self) -> str:
        cards = ", ".join(dict.fromkeys(trial.machine.name for trial in self.trials))
        where = f"recorded on {cards}, not measured here" if self.recorded else f"measured on {cards or 'nothing'}"
        if self._untimed:
            interpreted = any(trial.method == "interpret" for trial in self.trials)
            where = f"compiled for {cards}{' and run in the interpreter' * interpreted}, not timed"
        failed = sum(not trial.ok for trial in self.trials)
        return (
            f"{len(self)} trial{'s' * (len(self) != 1)} {where}"
            + (f"; {failed} failed" if failed else "")
            + ("; interrupted" if self.interrupted else "")
        )

    def _summary(self) -> "pd.DataFrame":
        """One problem's leaders and its first failures, or each problem's best."""
        several = len(self._groups) > 1
        failed = [trial for trial in self.trials[SHOWN_ROWS:] if not trial.ok]
        shown = (
            [group[0] for group in self._groups] if several else [*self.trials[:SHOWN_ROWS], *failed[:SHOWN_FAILURES]]
        )
        listed = Results(shown)
        table = listed.frame()
        if not shown:
            return table
        first = [name for name in ("problem", "machine") if table[name].nunique() > 1] + ["kernel", "status"]
        figures = [name for name in (RESOURCES if self._untimed else SPEEDS) if table[name].notna().any()]
        knobs = [] if several else list(dict.fromkeys(knob for trial in shown for knob in trial.config))
        table["why"] = [textwrap.shorten(gist(trial.reason), 200, placeholder="…") for trial in listed]
        table = table.astype({name: "Int64" for name in RESOURCES if name in figures})
        return table[list(dict.fromkeys(first + figures + knobs + ["why"] * any(table.why)))].round(2)

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self._summary().to_string(index=False)}"

    def _repr_html_(self) -> str:
        table = self._summary().astype(object)
        html = table.where(table.notna(), "").to_html(index=False, border=0)
        # Beside many knobs, a reason would get one word to a line.
        longest = max(map(len, map(str, table.get("why", ()))), default=0)
        html = html.replace("<th>why</th>", f'<th style="min-width: {min(longest, 50)}ch">why</th>')
        return f"<p>{escape(self._heading())}</p>{html}"
