"""The pair explorer: two kernels, two configurations, or a cell's last two versions, side by side."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from ..analysis import pairs, sass
from ..analysis.code import CODE_STYLE, MAIN_LOOP, machine_for, source_of_trial
from ..analysis.pairs import Side
from ..core import Candidate, Config, Kernel, Machine, Problem, Trial
from ..core.machine import ARCHITECTURES, chip_machine, machine_of
from ..core.space import knobs_text
from ..measure.worker import Cancelled
from ..selection.catalog import find, known_kernels, user_kernels
from ..selection.choice import current_choice
from ..selection.definition import earlier_version
from ..tuning.search import check_problem
from ..tuning.session import Session
from . import notebook
from .charts import BLUE, LEGEND_ABOVE, ORANGE, Figure, axis, empty, figure
from .controls import menu, prose, row, show_if, text
from .explorer import Explorer, State, Work
from .job import Job
from .trial_explorer import LIVE, provenance

if TYPE_CHECKING:
    import pandas as pd

LETTERS, COLOURS = ("A", "B"), (BLUE, ORANGE)
EARLIER = ", as it was"
MOST_LINES = 3000
LABELLED = {"texttemplate": "%{y}", "textposition": "outside", "cliponaxis": False}
SHADES = {"-": "#1a85c833", "+": "#e69f0033"}

Sides = Sequence[Side]
Contender = str | Kernel | Trial | Mapping[str, int] | tuple[str | Kernel, Mapping[str, int]] | None


def _config(argument: str, words: str) -> Config | None:
    found = [re.fullmatch(r"(\w+)=(-?\d+)", each) for each in re.sub(r"\s*[=:]\s*", "=", _bare(words)).split()]
    if not all(found):
        raise ValueError(f"{argument} is {words!r}; it must be knobs with whole numbers, such as block_m=128 stages=4")
    return Config({each[1]: int(each[2]) for each in found if each}) if found else None


def _bare(words: str) -> str:
    """A dict, pasted from a trial, will do too."""
    return re.sub(r"""[{},'"]""", " ", words)


def _kernel(name: str) -> Kernel:
    earlier = earlier_version(name.removesuffix(EARLIER)) if name.endswith(EARLIER) else None
    return earlier or find(name)


def _rounds(sides: Sides, title: str) -> Figure:
    data = [
        {"name": side.name, "x": [*range(1, len(times) + 1)], "y": times, "mode": "lines+markers"}
        | {"marker": {"color": colour, "symbol": symbol, "size": 7}}
        for side, colour, symbol in zip(sides, COLOURS, ("circle", "diamond"), strict=True)
        if (times := side.trial.times_us)
    ]
    return _titled(data, title, xaxis=axis("round"), yaxis=axis("time, µs", rangemode="tozero", showgrid=True))


def _loops(sides: Sides, title: str) -> Figure:
    kinds, counts = [*sass.KINDS, sass.OTHER], [pairs.loop_counts(side) for side in sides]
    data = [
        {"type": "bar", "name": side.name, "x": kinds, "marker": {"color": colour}, **LABELLED}
        | {"y": [sum(count for key, count in found.items() if key[0] == kind) for kind in kinds]}
        for side, found, colour in zip(sides, counts, COLOURS, strict=True)
        if found
    ]
    down = axis("instructions in the main loop", showgrid=True)
    return _titled(data, title, yaxis=down) if data else empty("Neither has times or instructions to draw.")


def _titled(data: list[dict[str, Any]], title: str, **layout: Any) -> Figure:
    margin = {"l": 60, "r": 10, "t": 62, "b": 45}
    return figure(data, title, 340, showlegend=True, legend=LEGEND_ABOVE, margin=margin, **layout)


def _table(frame: "pd.DataFrame") -> str:
    """Rows that differ are bold."""
    lines = ["<tr><th></th>" + "".join(f"<th>{escape(name)}</th>" for name in frame.columns[1:]) + "</tr>"]
    for name, *values in frame.itertuples(index=False):
        words = ["" if v is None else f"{v:.4g}" if isinstance(v, float) else str(v) for v in values]
        cells = "".join(f'<td style="text-align: right; padding: 0 14px">{escape(each)}</td>' for each in words)
        look = "font-weight: bold" if len(set(words)) > 1 else "opacity: .7"
        lines.append(f'<tr style="{look}"><td>{escape(str(name))}</td>{cells}</tr>')
    return f'<table style="line-height: 1.45; white-space: nowrap; margin-right: 24px">{"".join(lines)}</table>'


def _diff(lines: Sequence[str]) -> str:
    shown = [
        f'<div style="background: {SHADES.get(each[0], "none")}">{escape(each)}</div>' for each in lines[:MOST_LINES]
    ]
    more = prose(f"{len(lines) - MOST_LINES:,} more lines are left out.") if len(lines) > MOST_LINES else ""
    return f'<pre style="{CODE_STYLE}">{"".join(shown)}</pre>{more}' if lines else prose("It is the same in both.")


class PairExplorer(Explorer[Sides]):
    export_name = "pair"

    def __init__(self, problem: Problem, chosen: Sequence[tuple[str, Mapping[str, int]]], machine: Machine) -> None:
        super().__init__()
        self._problem = problem
        chips = [(f"compile for sm_{arch}", f"sm_{arch}") for arch in ARCHITECTURES]
        source = LIVE if machine.software else machine.name
        self.source = self.asks("source", menu("Source", [("this machine", LIVE), *chips], value=source))
        self.kernels, self.configs = [], []
        for letter, (name, config) in zip(LETTERS, chosen, strict=True):
            knobs = knobs_text(config)
            self.kernels.append(self.asks(f"kernel_{letter}", menu(letter, self._names(), value=name)))
            hint = {"placeholder": "those that a call would use", "layout": {"width": "640px", "max_width": "99%"}}
            self.configs.append(self.asks(f"config_{letter}", text(f"{letter}'s knobs", knobs, **hint)))
        are_akin = len({name.removesuffix(EARLIER) for name, _ in chosen}) == 1
        self.stage = self.views("stage", menu("Diff of", ["source" if are_akin else MAIN_LOOP]))
        self.verdict, self.table, self.diff = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.children = [
            *(row(*each) for each in zip(self.kernels, self.configs, strict=True)),
            row(self.source, self.export_button, self.note),
            self.bar,
            self.verdict,
            self.chart,
            row(self.table, widgets.VBox([self.stage, self.diff], layout={"flex": "1 1 420px", "min_width": "0"})),
        ]
        self.show(self.state)

    def _names(self) -> list[str]:
        offered = [name for name, each in known_kernels().items() if self._problem.op in each.ops]
        return offered + [name + EARLIER for name in offered if earlier_version(name)]

    def frame(self) -> "pd.DataFrame":
        """A column for each of the two, and a row for each knob, figure and instruction."""
        import pandas as pd

        found = {side.name: pairs.facts(side) for side in self.state.answer or ()}
        knobs = [knob for side in self.state.answer or () for knob in side.trial.config]
        names = dict.fromkeys([*knobs, *(name for facts in found.values() for name in facts)])
        rows = [[name, *(facts.get(name) for facts in found.values())] for name in names]
        return pd.DataFrame(rows, columns=["figure", *found], dtype=object)

    def work(self, state: State[Sides]) -> Work:
        asked, problem = state.asked, self._problem
        machine = machine_of(problem.device) if asked["source"] == LIVE else chip_machine(asked["source"])
        names = [f"{letter}: {asked[f'kernel_{letter}']}" for letter in LETTERS]
        configs = [_config(f"config_{letter}", asked[f"config_{letter}"]) for letter in LETTERS]
        candidates = [
            current_choice(problem, machine, _kernel(asked[f"kernel_{letter}"]).snapshot(), config)
            for letter, config in zip(LETTERS, configs, strict=True)
        ]
        if candidates[0] == candidates[1]:
            raise ValueError("A and B are the same. Choose another kernel, or change a knob.")

        def measure(session: Session) -> None:
            if asked["source"] == LIVE:
                return session.side_by_side(problem, candidates)
            is_own = any(each.kernel.name in user_kernels for each in candidates)
            return session.inspect(problem, candidates, machine, interpret=is_own)

        def side_of(name: str, trial: Trial, candidate: Candidate) -> Side:
            side = Side(name, trial, source_of_trial(trial, candidate.kernel, "source"))
            pairs.loop_counts(side)  # it compiles, which is better done here than while drawing
            return side

        def run(job: Job) -> None:
            job.report("Compiling and checking", 0, 2)
            job.on_cancel((session := Session()).cancel)
            if session.run(measure).interrupted:
                raise Cancelled
            job.report("Reading the code", 1, 2)
            job.report("", 2, 2, answer=[*map(side_of, names, session.trials, candidates)])

        return run

    def draw(self, state: State[Sides]) -> None:
        for letter in LETTERS:
            self.offer(f"kernel_{letter}", state.asked[f"kernel_{letter}"], self._names())
        sides = state.answer or ()
        stages = pairs.stages_of(*sides) if sides else []
        self.export_button.disabled = not sides
        show_if(stages, self.stage, self.diff)
        self.verdict.value = f'<b style="line-height: 1.5">{escape(pairs.verdict(*sides))}</b>' if sides else ""
        self.table.value = _table(self.frame()) if sides else ""
        if not sides:
            self.chart.figure = empty("Both are being compiled." if state.progress.running else "Press Run")
            return
        title = f"{self._problem.label}, {provenance([each.trial for each in sides], state.asked['source'])}"
        self.chart.figure = (_rounds if any(each.trial.times_us for each in sides) else _loops)(sides, title)
        if stages:
            self.offer("stage", stage := state.view["stage"] if state.view["stage"] in stages else stages[0], stages)
            self.diff.value = _diff(pairs.diff(sides[0], sides[1], stage))


def _named(argument: str, given: Contender) -> tuple[str | None, Mapping[str, int]]:
    pair: Any = (given.kernel, given.config) if isinstance(given, Trial) else given
    is_pair = isinstance(pair, tuple) and len(pair) == 2
    kernel, config = pair if is_pair else (None, given) if isinstance(given, Mapping) else (given, {})
    if not isinstance(kernel, str | Kernel | None):
        raise TypeError(f"{argument} is {given!r}; it must be a kernel, a dict of knobs, a pair of those, or a trial")
    return None if kernel is None else find(kernel.name if isinstance(kernel, Kernel) else kernel).name, Config(config)


def kernels(problem: Problem, first: Contender = None, second: Contender = None) -> PairExplorer:
    """Times two kernels in the same rounds, and sets their resources, instructions and code side by side.

    `first` and `second` are each a kernel, a dict of knobs, a pair of those, or a trial; what is left open is as in a
    call. Given just one kernel from a cell, it shows that beside its version before. Where they cannot run, they are
    compiled for sm_90.
    """
    (a, a_config), (b, b_config) = _named("first", first), _named("second", second)
    machine = machine_for(check_problem(problem), a or b, None)
    usual = current_choice(problem, machine).kernel.name
    if second is None and a and earlier_version(a):
        a, b, b_config = a + EARLIER, a, a_config
    chosen = (a or b or usual, a_config), (b or (a if b_config else None) or usual, b_config)
    for name, _ in chosen:
        if problem.op not in _kernel(name).ops:
            raise ValueError(_kernel(name).refusal(problem, machine))
    explorer = notebook.owned_by_cell(PairExplorer(problem, chosen, machine))
    explorer.run_now()
    return explorer
