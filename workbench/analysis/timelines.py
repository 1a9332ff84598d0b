"""wb.timeline: what each SM did during one call, and when."""

import gzip
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import Candidate, Kernel, Problem, Trial
from ..core.files import replace_file
from ..core.machine import machine_of
from ..core.space import knobs_text
from ..measure.tracing import Track
from ..selection.catalog import find
from ..selection.choice import current_choice
from ..store.recordings import FOLDER
from ..tuning.search import check_problem
from ..tuning.session import Session
from .pairs import ratio_of
from .swimlanes import IDLE, lanes_of, picture

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
RECORDED_SUFFIX = "-timelines.json.gz"


@dataclass(frozen=True, repr=False)
class Timeline:
    trial: Trial  # of the plain build
    marked: Trial  # in the same rounds
    tracks: tuple[Track, ...]
    recorded: bool = False

    @property
    def slowdown(self) -> float:
        """The share by which the marks lengthened a call."""
        return ratio_of(self.marked, self.trial).median - 1

    @cached_property
    def _frame(self) -> "pd.DataFrame":
        import pandas as pd

        origin, rows = min(each.edges_ns[0] for each in self.tracks), []
        ends = {each.launch: each.edges_ns[-1] for each in sorted(self.tracks, key=lambda each: each.edges_ns[-1])}
        for (_, lane), tracks in lanes_of(self.tracks).items():
            for track in tracks:
                spans = [*zip(track.phases, pairwise(track.edges_ns), strict=True)]
                spans += [(IDLE, (track.edges_ns[-1], ends[track.launch]))] * (track is tracks[-1])
                place = track.sm, track.block, track.role
                rows += [
                    (*place, phase, (start - origin) / 1e3, (end - origin) / 1e3, track.launch, lane)
                    for phase, (start, end) in spans
                    if end > start
                ]
        return pd.DataFrame(rows, columns=["sm", "block", "role", "phase", "start_us", "end_us", "launch", "lane"])

    def frame(self) -> "pd.DataFrame":
        """A row for each phase of each block's roles. Blocks that share an SM at one time have different `lane`s."""
        return self._frame.copy()

    def shares(self) -> "pd.DataFrame":
        """The share of each role's time, over all SMs, that goes into each phase."""
        spans = self._frame.assign(us=self._frame.end_us - self._frame.start_us)
        totals = spans.pivot_table("us", ["launch", "role"], "phase", "sum", fill_value=0, sort=False)
        return totals.div(totals.sum(axis=1), axis=0)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As a trace that Perfetto opens: a process for each SM, and a thread for each role."""
        spans, events = self._frame, list[dict[str, Any]]()
        for thread, (key, rows) in enumerate(spans.groupby(["sm", "launch", "lane", "role"]), 1):
            sm, launch, lane, role = key
            place = {"pid": int(sm) + 1, "tid": thread}  # type: ignore[call-overload]
            for kind, name in (("process", f"SM {sm}"), ("thread", f"{launch}, lane {lane}, {role}")):
                events.append({"ph": "M", "name": f"{kind}_name", **place, "args": {"name": name}})
            events += [
                {"ph": "X", "name": phase, **place, "ts": start, "dur": round(end - start, 3), "args": {"block": block}}
                for phase, start, end, block in zip(rows.phase, rows.start_us, rows.end_us, rows.block, strict=True)
            ]
        trace = {"traceEvents": events, "displayTimeUnit": "ns", "metadata": {"title": self.heading}}
        replace_file(target := Path(path).expanduser(), json.dumps(trace).encode())
        return target

    @property
    def heading(self) -> str:
        trial = self.trial
        knobs = knobs_text(trial.config)
        where = f"recorded on {trial.machine.name}, not measured here" if self.recorded else f"on {trial.machine.name}"
        cut = " Some warps ran out of room for marks, so their last phase is too long."
        return (
            f"{trial.kernel} {knobs}, for {trial.problem.label}, {where}. A call takes {trial.time_us:.1f} µs, "
            f"and the marks change that by {self.slowdown:+.1%}." + (cut if any(t.is_cut for t in self.tracks) else "")
        )

    def __repr__(self) -> str:
        return f"{self.heading}\n{self.shares().to_string(float_format='{:.0%}'.format)}"

    def _repr_html_(self) -> str:
        return picture(self.heading, self._frame, self.shares())


def _record_of(made: Timeline) -> dict[str, Any]:
    """Phases by number and times as differences, which pack small."""
    phases = [*dict.fromkeys(phase for track in made.tracks for phase in track.phases)]
    tracks = [
        track._asdict()
        | {"phases": [*map(phases.index, track.phases)], "edges_ns": [b - a for a, b in pairwise((0, *track.edges_ns))]}
        for track in made.tracks
    ]
    return {"trial": made.trial.to_record(), "marked": made.marked.to_record(), "phases": phases, "tracks": tracks}


def write(path: Path, timelines: Iterable[Timeline]) -> None:
    whole = {"format_version": FORMAT_VERSION, "timelines": [*map(_record_of, timelines)]}
    replace_file(path, gzip.compress(json.dumps(whole, separators=(",", ":")).encode(), mtime=0))


def read(path: Path) -> list[Timeline]:
    whole = json.loads(gzip.decompress(path.read_bytes()))
    if whole["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format {whole['format_version']}, and this release reads {FORMAT_VERSION}")
    found = []
    for each in whole["timelines"]:
        tracks = [
            Track(**track)._replace(
                phases=tuple(each["phases"][number] for number in track["phases"]),
                edges_ns=tuple(accumulate(track["edges_ns"])),
            )
            for track in each["tracks"]
        ]
        found.append(Timeline(Trial.from_record(each["trial"]), Trial.from_record(each["marked"]), (*tracks,), True))
    return found


@cache
def shipped() -> list[Timeline]:
    return [each for path in sorted(FOLDER.glob(f"*{RECORDED_SUFFIX}")) for each in read(path)]


def recorded_timeline(problem: Problem, kernel: str | None, config: Mapping[str, int] | None) -> Timeline | None:
    for each in shipped():
        is_alike = kernel in (None, each.trial.kernel) and dict(config or {}).items() <= each.trial.config.items()
        if each.trial.problem.key == problem.key and is_alike:
            return each
    return None


def traced(session: Session, problem: Problem, candidate: Candidate) -> Timeline:
    (plain, with_marks), tracks = session.trace(problem, candidate)
    if failed := next((each for each in (plain, with_marks) if not each.ok), None):
        which = "" if failed is plain else ", with its marks,"
        raise RuntimeError(f"{failed.kernel}{which} is {failed.status}: {failed.reason}")
    if not tracks:
        raise ValueError(
            f'{plain.kernel} has no marks. Put wb.mark("a phase") into Triton, or WB_MARK("a phase"); into CUDA'
        )
    return Timeline(plain, replace(with_marks, kernel=f"{plain.kernel}, marked"), tuple(tracks))


def timeline(problem: Problem, kernel: str | Kernel | None = None, config: Mapping[str, int] | None = None) -> Timeline:
    """Runs a build of the kernel in which each warp notes the time at its marks, and shows what each SM did.

    `kernel` and `config` are by default what a call would run. Both shells, the decode kernel and attention have
    marks; `wb.mark` and `WB_MARK` put them into yours. With no GPU, it gives one of a few recorded ones. `frame()` has
    every phase, and `save(path)` writes for Perfetto.
    """
    if not check_problem(problem).on_gpu or not Problem(1, 1, 1).on_gpu:
        if found := recorded_timeline(problem, None if kernel is None else find(kernel).name, config):
            return found
        offered = "; ".join(f"wb.Problem({each.trial.problem.arguments})" for each in shipped())
        raise ValueError(f"a timeline needs a GPU, or one of the recorded problems with its usual kernel: {offered}")
    candidate = current_choice(problem, machine_of(problem.device), kernel, config)
    return Session().finish(lambda session: traced(session, problem, candidate))
