"""wb.source: what a kernel compiles to, line by line, and what its main loop does. It needs no GPU."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends import compiler
from ..backends.binary import Binary, Listing
from ..backends.cpp.compiler import lack
from ..core import Candidate, CudaFunction, Kernel, Launch, Machine, Problem, Refusal, Trial
from ..core.machine import chip_machine, machine_of
from ..core.problem import check_one_of
from ..selection.candidates import launches_of
from ..selection.catalog import contenders, find
from ..selection.choice import current_choice
from ..tuning.search import check_problem
from ..tuning.session import USUAL_CHIP
from . import sass
from .origins import Line, lines_of

if TYPE_CHECKING:
    import pandas as pd

STAGES = ("source", "ttgir", "ptx", "sass")
MAIN_LOOP = "main loop"  # of the SASS: the explorers offer it beside the stages
CODE_STYLE = "max-height: 26em; overflow: auto; line-height: 1.3; white-space: pre; font-size: 12px; margin: 0"


@dataclass(frozen=True)
class Compiled:
    """One launch's code."""

    launch: Launch
    machine: Machine

    @cached_property
    def listing(self) -> Listing:
        return compiler.compiler_of(self.launch).listing(self.launch, self.machine)

    @cached_property
    def binary(self) -> Binary:
        return compiler.compiled(self.launch, self.machine)

    @property
    def name(self) -> str:
        return str(getattr(self.launch.function, "name", None) or self.launch.function.__name__)

    @cached_property
    def loops(self) -> list[sass.Loop]:
        return sass.loops_of([each.text for each in self.lines("sass")]) if self.machine.arch else []

    @property
    def stages(self) -> tuple[str, ...]:
        return "source", *self.listing.stages

    def lines(self, stage: str) -> list[Line]:
        return lines_of(self.listing, stage)

    def main_loop(self) -> list[Line]:
        lines = self.lines("sass")
        return [lines[each.place] for each in self.loops[0].body]

    def text(self, stage: str) -> str:
        if stage != "source":
            return annotated(self.lines(stage))
        if not self.machine.arch:
            return next(iter(self.listing.files.values()))
        is_cuda = isinstance(self.launch.function, CudaFunction)
        form, comment = ("#define {} {}", "//") if is_cuda else ("# {} = {!r}", "#")
        values = {name: int(v) if is_cuda and isinstance(v, bool) else v for name, v in self.launch.constants.items()}
        parts = ["\n".join(form.format(*each) for each in values.items())]
        for name, text in self.listing.files.items():
            is_cell = not (is_cuda or Path(name).exists())  # whose name changes with every edit
            parts += [text] if is_cell else [f"{comment} ---- {Path(name).name}", text]
        return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)).strip()

    def summary(self) -> dict[str, str]:
        """In words, by title."""
        made, shared = self.binary, self.binary.static_shared_bytes + self.binary.dynamic_shared_bytes
        used = f"{made.threads} threads of {made.registers} registers, {shared / 1024:.0f} KiB shared"
        found = {self.name: f"{used}, {made.spill_bytes} B spilled"}
        for loop in self.loops[:-1] or self.loops:
            found[loop.title], counts = f"{len(loop.body)} instructions", loop.counts().most_common()
            for kind in sass.KINDS:
                named = [f"{count} × {label}" for (each, label), count in counts if each == kind]
                if named or (loop is self.loops[0] and kind in (sass.TENSOR, sass.SPILLS)):
                    found[loop.title] += f"; {kind}: {', '.join(named) or 'none'}"
        return found


def annotated(lines: Sequence[Line]) -> str:
    """With each line of source above what it became."""
    parts, place = [], ("", 0)
    for each in lines:
        if each.file and place != (place := (each.file, each.line)):
            parts.append(f"// {each.file}:{each.line}  {each.source}")
        parts.append(each.text)
    return "\n".join(parts)


def code_html(text: str) -> str:
    faint = '<span style="color: var(--jp-mirror-editor-comment-color, gray)">{}</span>'
    lines = [faint.format(each) if each.startswith(("//", "# ")) else each for each in escape(text).splitlines()]
    return f'<pre style="{CODE_STYLE}">{"<br>".join(lines)}</pre>'


class Source(str):
    """The text of every launch of a call, at one stage."""

    heading: str
    stage: str
    launches: list[Compiled]

    @classmethod
    def of(cls, heading: str, stage: str, launches: list[Compiled]) -> "Source":
        made = cls("\n\n".join(each.text(stage) for each in launches if stage in each.stages))
        made.heading, made.stage, made.launches = heading, stage, launches
        return made

    def frame(self) -> "pd.DataFrame":
        """A row for each line: its `launch` and `text`, and the `file`, `line` and `source` that it came from."""
        import pandas as pd

        shown = [each for each in self.launches if self.stage in each.stages]
        rows = [(each.name, *line) for each in shown for line in each.lines(self.stage)]
        return pd.DataFrame(rows, columns=["launch", *Line._fields])

    def instructions(self) -> "pd.DataFrame":
        """The `count` of each SASS `instruction`, by `launch`, `loop` and `kind`. A loop's are of one turn."""
        import pandas as pd

        loops = [(each.name, loop) for each in self.launches for loop in each.loops]
        rows = [(name, loop.title, *key, count) for name, loop in loops for key, count in loop.counts().most_common()]
        return pd.DataFrame(rows, columns=["launch", "loop", "kind", "instruction", "count"])

    @property
    def main(self) -> Compiled:
        """The launch that does most of the work."""
        return max(self.launches, key=lambda each: [(p.count(sass.TENSOR), len(p.body)) for p in each.loops[:1]])

    def _facts(self) -> list[tuple[str, str]]:
        return [fact for each in self.launches if each.machine.arch for fact in each.summary().items()]

    @property
    def summary(self) -> str:
        """Each launch's resources, and what its main loop does."""
        return "\n".join([self.heading, *(f"{title}: {words}" for title, words in self._facts())])

    def _repr_html_(self) -> str:
        return self.html(self)

    def html(self, text: str) -> str:
        facts = "".join(f"<div><b>{escape(title)}</b>: {escape(words)}</div>" for title, words in self._facts())
        return f'<div style="line-height: 1.5"><b>{escape(self.heading)}</b>{facts}</div>{code_html(text)}'


def machine_for(problem: Problem, kernel: str | Kernel | None, chip: str | None, needs_gpu: bool = False) -> Machine:
    """The chip that is named; else the problem's device, if it has code of ours; else the usual chip."""
    if chip is not None:
        return chip_machine(chip)
    cpu, usual = machine_of("cpu"), chip_machine(USUAL_CHIP)
    gpu = machine_of(problem.device) if problem.on_gpu and Problem(1, 1, 1).on_gpu else usual
    if kernel is not None:
        is_for_cpu = not (find(kernel).refusal(problem, cpu) or find(kernel).needs_gpu(problem, cpu))
        return cpu if is_for_cpu or (0 in find(kernel).archs and gpu.arch not in find(kernel).archs) else gpu
    return gpu if problem.on_gpu or needs_gpu or not contenders(problem, cpu) else cpu


def source_of(problem: Problem, candidate: Candidate, machine: Machine, stage: str) -> Source:
    name, launches = candidate.kernel.name, launches_of(problem, candidate, machine)
    compiled = [Compiled(each, machine) for each in launches if compiler.is_native(each)]
    if not compiled:
        advice = lack() if not machine.arch else ""
        raise ValueError(f"{problem.label} is run by {name}, which has no code of ours to show. {advice}".strip())
    if stage not in (offered := dict.fromkeys(stage for each in compiled for stage in each.stages)):
        raise ValueError(f"stage is {stage!r}, but {name} has only {', '.join(offered)}")
    target = f"sm_{machine.arch}" if machine.arch else "this CPU"
    return Source.of(f"{name} {candidate.config}, for {problem.label} on {target}", stage, compiled)


def source_of_trial(trial: Trial, kernel: Kernel, stage: str) -> Source | None:
    """None for a peer, and where it did not compile: a compiler that has failed in a worker could end this process."""
    if trial.status not in ("ok", "wrong", "crashed") or kernel.peer:
        return None
    try:
        candidate = current_choice(trial.problem, trial.machine, kernel, trial.config)
    except Refusal:  # a recorded configuration that the kernel no longer takes
        return None
    has_code = any(map(compiler.is_native, launches_of(trial.problem, candidate, trial.machine)))
    return source_of(trial.problem, candidate, trial.machine, stage) if has_code else None


def source(
    problem: Problem,
    kernel: str | Kernel | None = None,
    config: Mapping[str, int] | None = None,
    *,
    stage: str = "source",
    chip: str | None = None,
) -> Source:
    """The code that a call of this problem runs: its "source", or the "ttgir", "ptx" or "sass" that this becomes.

    It is a string, with each line of source above what was made of it. Its `summary` says what the main loop does, and
    `frame()` and `instructions()` give tables. `chip`, such as "sm_80", need not be present. By default it is the
    problem's device, or sm_90 where that is a CPU for which there is no such code. `stage` chooses among those, and
    `kernel` and `config` force a choice.
    """
    check_one_of("stage", stage, STAGES)
    machine = machine_for(check_problem(problem), kernel, chip, needs_gpu=stage != "source")
    return source_of(problem, current_choice(problem, machine, kernel, config), machine, stage)
