"""wb.export_tuned and wb.import_tuned: the winners of finals, as JSON that people can read and edit."""

import json
import math
import os
import time
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..core import Candidate, CompileError, Machine, Problem, Resources, Task, Trial
from ..core.errors import naming
from ..core.files import keyword, locked, number, read_json, replace_file
from ..core.machine import machine_of
from ..measure.bench import launches_of
from ..measure.catalog import find
from ..measure.store import user_store
from ..measure.timer import FINAL
from . import choice
from .results import Results, rank
from .search import Problems, check_problems
from .session import Session

FORMAT, FORMAT_VERSION = "gemm-workbench tuned table", 1
MOST_BYTES = 256 << 20
SHARED = ("problem", "machine", "method", "heat")  # by the trials of one final
KEYWORDS = ("op", "x", "weight", "out", "device", "layout", "activation", "accumulate", "status")
JSON_TYPES: dict[object, Any] = {int: int, str: str, bool: bool, float: int | float, float | None: int | float | None}

Final = list[Trial]  # the winner first


def _key(final: Final) -> tuple[str, str, float]:
    return final[0].machine.name, final[0].problem.key, final[0].heat


def _entry(final: Final) -> dict[str, Any]:
    """The winner's kernel and configuration come first, for whoever reads or edits them."""
    records = [{name: value for name, value in trial.to_record().items() if name not in SHARED} for trial in final]
    winner = {name: records[0].pop(name) for name in ("kernel", "config")}
    shared = {"problem": asdict(final[0].problem), "machine": asdict(final[0].machine), "measured": final[0].heat}
    return {"problem": shared.pop("problem"), **winner, **shared, "result": records[0], "others": records[1:]}


def _text(finals: Iterable[Final]) -> str:
    """One line for each member of an entry."""
    entries = (
        ",\n".join(f"      {json.dumps(name)}: {json.dumps(value)}" for name, value in _entry(final).items())
        for final in sorted(finals, key=lambda final: (final[0].machine.name, final[0].problem.mnk[::-1], _key(final)))
    )
    body = ",\n".join(f"    {{\n{entry}\n    }}" for entry in entries)
    return f'{{\n  "format": "{FORMAT}",\n  "format_version": {FORMAT_VERSION},\n  "entries": [\n{body}\n  ]\n}}\n'


def _as_typed(record: Any, kind: Any) -> Any:
    """A record of this dataclass, whose numbers and keywords a person or another program may have written anew.

    A remark that was added under another key is dropped, but for a problem, where it could be a misspelt option.
    """
    if not isinstance(record, dict):
        return record
    texts = {field.name for field in fields(kind) if field.type in (str, str | None)}
    kept = record if kind is Problem else [field.name for field in fields(kind) if field.name in record]
    return {name: _tidied(name, record[name]) if name in texts else number(record[name]) for name in kept}


def _tidied(name: str, text: Any) -> Any:
    if not isinstance(text, str):
        return text
    return keyword(text) if name in KEYWORDS else unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def _trial(record: dict[str, Any]) -> Trial:
    typed = _as_typed(record, Trial)
    for name, kind in (("problem", Problem), ("machine", Machine), ("resources", Resources)):
        typed[name] = _as_typed(typed[name], kind)
    if isinstance(config := typed["config"], dict):
        typed["config"] = {knob.strip(): number(value) for knob, value in config.items()}
    return Trial.from_record(typed)


def _final(entry: dict[str, Any]) -> Final:
    shared = {"problem": entry["problem"], "machine": entry["machine"], "method": FINAL.name, "heat": entry["measured"]}
    winner = {**entry["result"], "kernel": entry["kernel"], "config": entry["config"]}
    final = [_trial(record | shared) for record in (winner, *entry["others"])]
    if isinstance(final[0].problem, Task):
        raise ValueError("its problem is no product")
    for trial in final:
        _check_fields(trial)
    if not (final[0].ok and final[0].ours) or min(map(rank, final)) != rank(final[0]):
        raise ValueError("its result is not the fastest of our kernels that ran rightly")
    return final


def _check_fields(trial: Trial) -> None:
    """Nothing that a later look-up would trip over may reach the store."""
    holders: list[Any] = [trial, trial.machine, trial.resources]
    for holder in filter(None, holders):
        for field in fields(holder):
            if not isinstance(value := getattr(holder, field.name), JSON_TYPES.get(field.type, object)):
                raise TypeError(f"{field.name} is {value!r}, which is of the wrong type")
    if not trial.machine.name.isprintable() or not trial.machine.name:
        raise ValueError(f"its machine's name is {trial.machine.name!r}, which no card has")
    is_positive = all(0 < each < math.inf for each in (*trial.times_us, trial.machine.sms))
    if not is_positive or not all(0 <= each < math.inf for each in (trial.heat, trial.machine.bandwidth_gbs)):
        raise ValueError("a time, the bandwidth or the number of SMs is not positive and finite")


def _read(path: Path) -> list[Final]:
    with naming(path):
        table = read_json(path, MOST_BYTES)
        if (
            not isinstance(table, dict)
            or keyword(str(table.get("format"))) != FORMAT
            or not isinstance(table.get("entries"), list)
        ):
            raise ValueError(f"it is not a {FORMAT}")
        if (version := number(table.get("format_version"))) != FORMAT_VERSION:
            raise ValueError(f"its format is {version!r}, and this release reads {FORMAT_VERSION}")
    finals = []
    for place, entry in enumerate(table["entries"], 1):
        try:
            finals.append(_final(entry))
        except (ValueError, TypeError, KeyError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}: entry {place}: {cause}") from None
    return finals


def _stored_finals() -> Iterable[Final]:
    store = user_store()
    for card in store.cards():
        for key in store.problems(card, FINAL.name):
            final = sorted(store.latest(card, FINAL.name, key), key=rank)
            if final and final[0].ok and final[0].ours and not isinstance(final[0].problem, Task):
                yield final


def export_tuned(path: str | os.PathLike[str], problems: Problems | None = None) -> Results:
    """Writes the stored winners, of these problems or of all, and returns them. What the file already holds stays."""
    path = Path(path).expanduser().resolve()
    keys = None if problems is None else {each.key for each in check_problems(problems)}
    finals = [final for final in _stored_finals() if keys is None or final[0].problem.key in keys]
    with locked(path):
        merged = {_key(final): final for final in (*(_read(path) if path.exists() else ()), *finals)}
        replace_file(path, _text(merged.values()).encode())
    return Results(final[0] for final in finals)


def write_table_for(products: Callable[[int], Iterable[Problem]], path: Path, earlier: Path, keep_others: bool) -> None:
    """A model's winners, from the store and an `earlier` table. `products` gives its problems at an M."""
    keys = cache(lambda m: {each.key for each in products(m)})
    kept = _read(earlier) if earlier.exists() else []
    own = [final for final in (*kept, *_stored_finals()) if final[0].problem.key in keys(final[0].problem.m)]
    merged = {_key(final): final for final in (*(kept if keep_others else ()), *own)}
    path.write_text(_text(merged.values()), encoding="utf-8")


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
    known = [t for t in user_store().trials(winner.machine.name, FINAL.name, winner.problem) if t.heat == winner.heat]
    if winner in known:
        return []
    if not (checked := _checked(session, winner)).ok:
        raise ValueError(f"{checked.status}: {checked.reason}")
    if known:  # it has been edited since, and so is the latest word
        return [replace(winner, heat=time.time())]
    return [winner, *(_checked(session, each) if each.ok and each.ours else each for each in final[1:])]


def import_tuned(path: str | os.PathLike[str]) -> Results:
    """Adds a table to the store, all of it or none, and returns its winners. For each problem, the latest final counts.

    Each winner must be a configuration that its kernel accepts. For this machine, it must also run rightly.
    """
    finals, new = _read(Path(path).expanduser()), list[Trial]()

    def validate(session: Session) -> None:
        for place, final in enumerate(finals, 1):
            with naming(f"{path}: entry {place}, {final[0].problem.label}"):
                new.extend(_validated(session, final))

    if Session().run(validate).interrupted:
        raise KeyboardInterrupt
    user_store().add(new)
    choice.forget()
    return Results((final[0] for final in finals), recorded=True)
