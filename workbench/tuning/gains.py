"""What a tune gained: for each problem, before, after and the peer, all from one final."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..core import Candidate, Key, Machine, Problem, Trial
from ..workloads import Workload
from .results import Results

if TYPE_CHECKING:
    import pandas as pd

TIMES = ("before_us", "after_us", "peer_us")


class Gains(Results):
    def __init__(
        self,
        results: Results,
        before: Mapping[tuple[Machine, Key], Candidate],
        workload: Workload,
        machines: Mapping[Problem, Sequence[Machine]],
    ) -> None:
        super().__init__(results, interrupted=results.interrupted)
        self._workload, self._machines = workload, machines
        finals = [((t.machine, t.problem.key), t) for t in self if t.method == "final" and t.ok]
        self._after: dict[object, Trial] = {place: trial for place, trial in reversed(finals) if place in before}
        self._before: dict[object, Trial] = {
            place: trial
            for place, trial in finals
            if (was := before.get(place)) and (trial.kernel, trial.config) == (was.kernel.name, was.config)
        }

    def gains(self) -> "pd.DataFrame":
        """A row for each problem and model of card. One that held no final has no times."""
        import pandas as pd

        rows = []
        for problem in self._workload:
            machines: Sequence[Machine | None] = self._machines.get(problem) or ()
            for machine in machines or [None]:
                before, after = (each.get((machine, problem.key)) for each in (self._before, self._after))
                times = before and before.time_us, after and after.time_us, after and after.peer_us
                chosen = (after.peer, after.kernel, dict(after.config)) if after else ("", "", {})
                calls = self._workload.calls.get(problem, 1)
                rows.append([problem.label, calls, *times, *chosen, machine.name if machine else ""])
        table = pd.DataFrame(rows, columns=["problem", "calls", *TIMES, "peer", "kernel", "config", "machine"])
        table = table.astype(dict.fromkeys(TIMES, float))
        table.insert(5, "over_before", table.before_us / table.after_us)
        table.insert(6, "over_peer", table.peer_us / table.after_us)
        return table

    def _summary(self) -> "pd.DataFrame":
        table = self.gains()
        return table.drop(columns=["config", *["machine"] * (table.machine.nunique() < 2)]).round(2)
