"""The trials that ship with the package: one gzipped file of JSON lines for each method."""

import gzip
import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ..core import Machine, Problem, Trial
from ..core.files import replace_file
from .migrations import trial_from_1

FORMAT_VERSION = 2
READERS: dict[int, Callable[[dict[str, Any]], Trial]] = {1: trial_from_1, 2: Trial.from_record}
FOLDER = Path(__file__).parent / "recorded"


def read(path: Path) -> list[Trial]:
    header, *lines = gzip.decompress(path.read_bytes()).splitlines()
    if (version := json.loads(header)["format_version"]) not in READERS:
        raise ValueError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}")
    return [READERS[version](json.loads(line)) for line in lines]


def write(path: Path, trials: Iterable[Trial]) -> None:
    records = [{"format_version": FORMAT_VERSION}, *(trial.to_record() for trial in trials)]
    text = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, gzip.compress(text.encode(), mtime=0))


def stem_of(machine: Machine) -> str:
    return machine.name.removeprefix("NVIDIA ").lower().replace(" ", "-")


def path_in(folder: Path, machine: Machine, method: str) -> Path:
    return folder / f"{stem_of(machine)}-{method}.jsonl.gz"


def read_all(folder: Path, method: str) -> list[Trial]:
    return [trial for path in sorted(folder.glob(f"*-{method}.jsonl.gz")) for trial in read(path)]


@cache
def shipped(method: str) -> list[Trial]:
    return read_all(FOLDER, method)


def recorded_sweep(problem: Problem) -> list[Trial]:
    trials = [trial for method in ("sweep", "final") for trial in shipped(method) if trial.problem.key == problem.key]
    if not trials:
        raise ValueError(f"problem {problem.label} has no recorded sweep; wb.recorded() lists those that have")
    return trials
