"""Tuned tables: the winners of finals, as JSON that people can read and edit."""

import json
import math
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any

from ..core import Key, Machine, Problem, Resources, Task, Trial
from ..core.errors import naming
from ..core.files import keyword, locked, number, read_json, replace_file
from ..core.signature import SIGNATURES
from ..core.trial import rank
from .trials import user_store

FORMAT, FORMAT_VERSION = "gemm-workbench tuned table", 1
MOST_BYTES = 256 << 20
SHARED = ("problem", "machine", "method", "measured_at")  # by the trials of one final
KEYWORDS = ("op", "x", "weight", "out", "device", "layout", "activation", "accumulate", "status")
JSON_TYPES: dict[object, Any] = {int: int, str: str, bool: bool, float: int | float, float | None: int | float | None}

Final = list[Trial]  # the winner first


def _key(final: Final) -> tuple[str, Key, float]:
    return final[0].machine.name, final[0].problem.key, final[0].measured_at


def _entry(final: Final) -> dict[str, Any]:
    """The winner's kernel and configuration come first, for whoever reads or edits them."""
    records = [{name: value for name, value in trial.to_record().items() if name not in SHARED} for trial in final]
    winner = {name: records[0].pop(name) for name in ("kernel", "config")}
    shared = {
        "problem": asdict(final[0].problem),
        "machine": asdict(final[0].machine),
        "measured": final[0].measured_at,
    }
    return {"problem": shared.pop("problem"), **winner, **shared, "result": records[0], "others": records[1:]}


def _text(finals: Iterable[Final]) -> str:
    """One line for each member of an entry."""
    entries = (
        ",\n".join(f"      {json.dumps(name)}: {json.dumps(value)}" for name, value in _entry(final).items())
        for final in sorted(
            finals, key=lambda final: (final[0].machine.name, final[0].problem.mnk[::-1], repr(_key(final)))
        )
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
    shared = {
        "problem": entry["problem"],
        "machine": entry["machine"],
        "method": "final",
        "measured_at": entry["measured"],
    }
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
    if not is_positive or not all(0 <= each < math.inf for each in (trial.measured_at, trial.machine.bandwidth_gbs)):
        raise ValueError("a time, the bandwidth or the number of SMs is not positive and finite")


def read(path: Path) -> list[Final]:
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


def stored_finals() -> Iterable[Final]:
    store = user_store()
    for card in store.cards():
        for key in (each for each in store.problems(card, "final") if each.op in SIGNATURES):
            final = sorted(store.latest(card, "final", key), key=rank)
            if final and final[0].ok and final[0].ours:
                yield final


def merge_into(path: Path, finals: Iterable[Final]) -> None:
    """What the file already holds stays."""
    with locked(path):
        merged = {_key(final): final for final in (*(read(path) if path.exists() else ()), *finals)}
        replace_file(path, _text(merged.values()).encode())


def write_table_for(products: Callable[[int], Iterable[Problem]], path: Path, earlier: Path, keep_others: bool) -> None:
    """A model's winners, from the store and an `earlier` table. `products` gives its problems at an M."""
    keys = cache(lambda m: {each.key for each in products(m)})
    kept = read(earlier) if earlier.exists() else []
    own = [final for final in (*kept, *stored_finals()) if final[0].problem.key in keys(final[0].problem.m)]
    merged = {_key(final): final for final in (*(kept if keep_others else ()), *own)}
    path.write_text(_text(merged.values()), encoding="utf-8")
