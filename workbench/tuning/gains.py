"""What a tune gained: for each problem, before, after and the peer, all from one final."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..core import Candidate, Trial
from .results import Results
from .shapes import Workload

if TYPE_CHECKING:
    import pandas as pd

TIMES = ("before_us", "after_us", "peer_us")


class Gains(Results):
    def __init__(self, results: Results, before: Mapping[str, Candidate], workload: Workload) -> None:
        super().__init__(results, interrupted=results.interrupted)
        self._workload = workload
        finals = [trial for trial in self if trial.method == "final" and trial.ok and trial.problem.key in before]
        self._after = {trial.problem.key: trial for trial in reversed(finals)}
        self._before: dict[str, Trial] = {
            trial.problem.key: trial
            for trial in finals
            if (trial.kernel, trial.config) == ((was := before[trial.problem.key]).kernel.name, was.config)
        }

    def gains(self) -> "pd.DataFrame":
        """A problem that held no final has no times."""
        import pandas as pd

        rows = []
        for problem in self._workload:
            before, after = self._before.get(problem.key), self._after.get(problem.key)
            times = before and before.time_us, after and after.time_us, after and after.peer_us
            chosen = (after.peer, after.kernel, dict(after.config)) if after else ("", "", {})
            rows.append([problem.label, self._workload.calls.get(problem, 1), *times, *chosen])
        table = pd.DataFrame(rows, columns=["problem", "calls", *TIMES, "peer", "kernel", "config"])
        table = table.astype(dict.fromkeys(TIMES, float))
        table.insert(5, "over_before", table.before_us / table.after_us)
        table.insert(6, "over_peer", table.peer_us / table.after_us)
        return table

    def _summary(self) -> "pd.DataFrame":
        return self.gains().drop(columns="config").round(2)
