"""A Workload: problems, with how often each is called."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from ..core import Problem
from ..core.problem import check_size
from ..formats import format_name, parse
from ..ops import moe

if TYPE_CHECKING:
    import pandas as pd

LARGEST_M, MOST_ROW_COUNTS = 2**31, 10_000


class Workload(list[Problem]):
    """A list of distinct problems. `calls` counts each, and `notes` names its layers, or gives its strides."""

    def __init__(self, problems: Iterable[Problem] = ()) -> None:
        super().__init__()
        self.calls: dict[Problem, int] = {}
        self.notes: dict[Problem, list[str]] = {}
        self.rows_per_token: dict[Problem, int] = {}  # of grouped products, whose `m` counts slots
        for problem in problems:
            self.add(problem)

    def add(self, problem: Problem, calls: int = 1, notes: Iterable[str] = ()) -> None:
        if problem not in self.calls:
            self.append(problem)
        self.calls[problem] = self.calls.get(problem, 0) + calls
        self.notes[problem] = list(dict.fromkeys([*self.notes.get(problem, []), *notes]))

    def varied(self, m: Any = None, **changes: Any) -> "Workload":
        """With these fields changed in every problem, and each at every M of `m`, if that is given."""
        counts: Sequence[int | None] = [None] if m is None else row_counts(m)
        found = Workload()
        for problem in self:
            changed: dict[str, Any] = (_following_x(problem) if "x" in changes else {}) | changes
            for count in counts:
                for each, rows in self._changed(problem, count, changed):
                    found.add(each, self.calls.get(problem, 1), self.notes.get(problem, ()))
                    found.rows_per_token[each] = rows
        return found

    def _changed(self, problem: Problem, tokens: int | None, changed: dict[str, Any]) -> list[tuple[Problem, int]]:
        rows = self.rows_per_token.get(problem, 1)
        sized = problem if tokens is None else replace(problem, m=tokens * rows)
        if problem.op == "moe" and not moe.takes_x(format_name(changed.get("x", problem.x), "x")):
            parts = (moe.grouped(sized, name, **changed) for name in ("gate_up", "down"))
            return [(each, problem.option("chosen")) for each in parts]
        return [(replace(sized, **changed), rows)]

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        fields = ["m", "n", "k", "batch", "x", "weight", "layout", "bias"]
        fields += ["op", "options"] * any("hot" in each.signature.options for each in self)
        rows = [
            [*(getattr(each, name) for name in fields), self.calls.get(each, 1), "; ".join(self.notes.get(each, ()))]
            for each in self
        ]
        return pd.DataFrame(rows, columns=[*fields, "calls", "notes"])

    def _repr_html_(self) -> str:
        return self.frame().to_html(index=False, border=0, max_rows=40)


def _following_x(problem: Problem) -> dict[str, str]:
    """The formats that were only x's own, and so change with it."""
    follows = {
        "weight": problem.weight == problem.x,
        "out": problem.out == replace(problem, out="").out and not parse(problem.out).quantized,
    }
    return {name: "" for name, does in follows.items() if does}


def row_counts(m: Any) -> list[int]:
    """A range that counts by ones stands for its two ends and the powers of two between them."""
    if isinstance(m, range) and m.step == 1 and m:
        m = sorted({m[0], m[-1], *(2**power for power in range(m[-1].bit_length()) if 2**power in m)})
    given = list(islice(m, MOST_ROW_COUNTS + 1)) if isinstance(m, Iterable) and not isinstance(m, str) else [m]
    if not given:
        raise ValueError(f"m is {m!r}; it must be a number, a list of them, or a range such as range(1, 4097)")
    if len(given) > MOST_ROW_COUNTS:
        raise ValueError(f"m has more than {MOST_ROW_COUNTS:,} values; give fewer, or a range with a longer step")
    if (largest := max(counts := [check_size("m", each) for each in given])) > LARGEST_M:
        raise ValueError(f"m reaches {largest:,}; it must be {LARGEST_M:,} at most")
    return counts
