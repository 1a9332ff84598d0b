"""wb.export_tuned and wb.import_tuned."""

import os
import time
from dataclasses import replace
from pathlib import Path

from ..core import Candidate, CompileError, Trial
from ..core.errors import naming
from ..core.machine import machine_of
from ..measure.timer import FINAL
from ..selection import choice
from ..selection.candidates import launches_of
from ..selection.catalog import find
from ..store.trials import user_store
from ..store.tuned_tables import Final, merge_into, read, stored_finals
from .results import Results
from .search import Problems, check_problems
from .session import Session


def export_tuned(path: str | os.PathLike[str], problems: Problems | None = None) -> Results:
    """Writes the stored winners, of these problems or of all, and returns them. What the file already holds stays.

    `path` is a JSON file, which `wb.import_tuned` reads on another machine.
    """
    path = Path(path).expanduser().resolve()
    keys = None if problems is None else {each.key for each in check_problems(problems)}
    finals = [final for final in stored_finals() if keys is None or final[0].problem.key in keys]
    merge_into(path, finals)
    return Results(final[0] for final in finals)


def _is_here(winner: Trial) -> bool:
    """Whether calls on this machine could run it."""
    try:
        return machine_of(winner.problem.device).name == winner.machine.name
    except ValueError:
        return False


def _checked(session: Session, trial: Trial) -> Trial:
    """The trial, or in its place one that says why its configuration will not do."""
    try:
        kernel = find(trial.kernel)
        candidate = Candidate(kernel, next(kernel.completions(trial.problem, trial.machine, trial.config)))
        launches_of(trial.problem, candidate, trial.machine)
        status, reason = ("refused", f"{kernel.name} is a peer") if kernel.peer else ("ok", "")
    except (ValueError, CompileError) as error:
        status, reason = "refused", str(error)
    if status == "ok" and _is_here(trial) and not (ran := session.check(trial.problem, candidate)).ok:
        status, reason = ran.status, ran.reason
    return trial if status == "ok" else replace(trial, status=status, reason=reason, times_us=())


def _validated(session: Session, final: Final) -> Final:
    """What it adds to the store. Runners-up are checked too, since a call falls back on them."""
    winner = final[0]
    known = [
        t
        for t in user_store().trials(winner.machine.name, FINAL.name, winner.problem)
        if t.measured_at == winner.measured_at
    ]
    if winner in known:
        return []
    if not (checked := _checked(session, winner)).ok:
        raise ValueError(f"{checked.status}: {checked.reason}")
    if known:  # it has been edited since, and so is the latest word
        return [replace(winner, measured_at=time.time())]
    return [winner, *(_checked(session, each) if each.ok and each.ours else each for each in final[1:])]


def import_tuned(path: str | os.PathLike[str]) -> Results:
    """Adds a table to the store, all of it or none, and returns its winners. For each problem, the latest final counts.

    Each winner must be a configuration that its kernel accepts. For this machine, it must also run rightly. `path` is a
    file that `wb.export_tuned` or `wb.save` wrote.
    """
    finals, new = read(Path(path).expanduser()), list[Trial]()

    def validate(session: Session) -> None:
        for place, final in enumerate(finals, 1):
            with naming(f"{path}: entry {place}, {final[0].problem.label}"):
                new.extend(_validated(session, final))

    Session().finish(validate)
    user_store().add(new)
    choice.forget()
    return Results((final[0] for final in finals), recorded=True)
