"""The tile explorer: sweep one shape, and see which configurations are fast and why."""

import re
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import ipywidgets as widgets

from ..analysis.code import MAIN_LOOP, Source, annotated, source_of_trial
from ..analysis.timelines import recorded_timeline, traced
from ..core import Kernel, Problem, Trial
from ..core.machine import ARCHITECTURES, chip_machine, gpus_for, machine_of
from ..core.problem import LAYOUTS, PRODUCTS
from ..measure import idle_workers
from ..measure.runner import measuring_role
from ..selection.catalog import find, known_kernels, user_kernels
from ..selection.choice import current_choice
from ..selection.definition import on_define
from ..store.recordings import recorded_sweep, shipped
from ..tuning.results import Results
from ..tuning.search import candidates_of
from ..tuning.session import USUAL_CHIP, Session
from . import details, heatmap, notebook
from .charts import Figure, Point, empty
from .controls import asked_problem, flag, menu, problem_controls, row, show_if, text
from .explorer import State, Work
from .job import Job
from .standings import Standing, standings
from .trial_explorer import (
    LIVE,
    RECORDED,
    TrialExplorer,
    Trials,
    check_explorable,
    family_of,
    measuring,
    obstacle,
    provenance,
)

if TYPE_CHECKING:
    import pandas as pd

ALL = "all"
SCALED = "Bold cells met in the final. The rest were timed earlier, and are scaled by how the finalists' times moved."
NOISY = "A ? marks a time that stayed noisy when it was taken again. Run takes it once more."

_open: "weakref.WeakSet[TileExplorer]" = weakref.WeakSet()


def _on_define(name: str) -> None:
    for explorer in list(_open):
        explorer.outdate(name)


on_define.append(_on_define)


def _kernels(op: str) -> list[str]:
    return [name for name, each in known_kernels().items() if not each.peer and set(each.ops) & set(family_of(op))]


def _first_problem(kernel: str | None) -> Problem:
    """One that this machine can sweep live, if there is any."""
    dense, weight_only = Problem(256, 4096, 4096), Problem(16, 4096, 4096, "fp32", "int4/g128/asym", device="cpu")
    for_cpu = not dense.on_gpu or kernel is not None
    return weight_only if for_cpu and not obstacle(weight_only, machine_of("cpu"), kernel) else dense


def _usual_knob(axis: str, knobs: Sequence[str]) -> str:
    """A CPU kernel has blocks too, but its tile matters more."""
    by_ending = sorted(knobs, key=lambda knob: (not knob.lower().endswith(axis), knob.lower().endswith("m")))
    return next(knob for knob in (f"tile_{axis}", f"block_{axis}", *by_ending) if knob in knobs)


def _knobs(ranked: Sequence[Standing]) -> list[str]:
    return list(dict.fromkeys(knob for each in ranked for knob in each.shown.config))


def _axes(state: State[Trials], ranked: Sequence[Standing]) -> heatmap.Place:
    """The user's, or else from the best's knobs, so that the best is on the map."""
    knobs, best = _knobs(ranked), next(list(each.shown.config) for each in ranked if each.shown.config)
    across, down = (state.view[name] if state.view[name] in knobs else None for name in ("across", "down"))
    across = across or _usual_knob("n", [knob for knob in best if knob != down] or best)
    return across, down or _usual_knob("m", [knob for knob in best if knob != across] or best)


def _matches(words: str, problem: Problem) -> bool:
    return all(word in problem.label for word in re.sub(r"(?<=\d)[x*]", "×", words.lower()).split()) or all(
        word in problem.label for word in words.lower().split()
    )


@lru_cache(maxsize=16)
def _code_of(trial: Trial) -> Source | None:
    return source_of_trial(trial, find(trial.kernel), "source")


class TileExplorer(TrialExplorer):
    passing = ("picked", "planned", "timeline")

    def __init__(self, problem: Problem, kernel: str | None) -> None:
        recorded = Counter(trial.problem for trial in shipped("sweep") if trial.problem.op in family_of(problem.op))
        self._given, self._recordings = problem, sorted(recorded, key=lambda each: (each.mnk, each.batch, each.label))
        super().__init__(bool(recorded), [(f"compile for sm_{arch}", f"sm_{arch}") for arch in ARCHITECTURES])
        layout = {"layout": menu("Layout", LAYOUTS, value=problem.layout)} if problem.op in PRODUCTS else {}
        self.shape = problem_controls(self, problem, problem.signature.titles, **layout)
        same = next((each for each in self._recordings if each.key == problem.key), None)
        self.recording = self.asks("recording", menu("Shape", [(each.label, each) for each in self._recordings]))
        hint = {"placeholder": "16x4096 int4", "layout": {"width": "170px"}, "continuous_update": True}
        self.find = self.views("find", text("Find", "", **hint))
        self.kernel = self.views("kernel", menu("Kernel", [ALL, *_kernels(problem.op)], value=kernel or ALL))
        self.afresh = self.views("afresh", flag("Measure afresh", tooltip="Ignore the stored trials"))
        self.across, self.down, self.metric = (
            self.views(name, menu(title, []))
            for name, title in (("across", "Across"), ("down", "Down"), ("metric", "Colour"))
        )
        self.stage = self.views("stage", menu("Code", [MAIN_LOOP]))
        self.timeline_button, self.timeline = self.button("Timeline", "clock-o", self.trace), widgets.HTML()
        self.details, self.code, self._shape_row = widgets.HTML(), widgets.HTML(), row(*self.shape.values())
        self.children = [
            row(self.source, self.kernel, self.afresh, self.recording, self.find),
            self._shape_row,
            self.bar,
            row(self.across, self.down, self.metric, self.export_button, self.note),
            self.chart,
            self.caption,
            self.details,
            row(self.timeline_button),
            self.timeline,
            row(self.stage),
            self.code,
        ]
        source = LIVE
        if not problem.on_gpu and obstacle(problem, machine_of("cpu"), kernel):
            source = RECORDED if same and kernel not in user_kernels else USUAL_CHIP
        self.state = self.state.with_values("view", {"outdated": frozenset()})
        self.change("asked", source=source, recording=same or max(recorded, key=recorded.__getitem__, default=None))
        _open.add(self)

    def outdate(self, name: str) -> None:
        """Takes a kernel's trials off the map, also those of a sweep that is still running."""
        with self._lock:
            state = self.state
            is_used = state.progress.running or (state.found and any(each.kernel == name for each in state.found[1]))
            if is_used and not state.progress.running:
                self.state = replace(state, job=None)  # its count was of those trials too
            self.change("view", outdated=state.view["outdated"] | ({name} if is_used else set()))

    def _found(self, state: State[Trials]) -> list[Problem]:
        return [each for each in self._recordings if _matches(state.view["find"], each)]

    def settled(self, state: State[Trials]) -> State[Trials]:
        if (found := self._found(state)) and state.asked["recording"] not in found:
            return state.with_values("asked", {"recording": found[0]})
        return state

    def recorded(self, state: State[Trials]) -> Trials:
        return recorded_sweep(state.asked["recording"])

    def _standings(self, state: State[Trials]) -> list[Standing]:
        current = [each for each in super().trials(state) if each.kernel not in state.view["outdated"]]
        return [each for each in standings(current) if state.view["kernel"] in (ALL, each.shown.kernel)]

    def trials(self, state: State[Trials]) -> Trials:
        return [each.measured for each in self._standings(state)]

    def frame(self) -> "pd.DataFrame":
        """In the map's order. Beside the figures as they were measured, it has the map's."""
        import pandas as pd

        state = self.state
        ranked = self._standings(state)
        results = Results([each.measured for each in ranked], recorded=state.asked["source"] == RECORDED)
        if not ranked:
            return results.frame()
        places = {id(trial): place for place, trial in enumerate(results)}
        table = results.frame().iloc[[places[id(each.measured)] for each in ranked]].reset_index(drop=True)
        shown = [(each.shown.time_us, each.shown.speedup) for each in ranked]
        return table.join(pd.DataFrame(shown, columns=["map_time_us", "map_speedup"], dtype=float))

    def measure(self, state: State[Trials]) -> Work:
        source, kernel = state.asked["source"], None if state.view["kernel"] == ALL else state.view["kernel"]
        problem = asked_problem(self._given, state.asked, device=self._given.device if source == LIVE else "cuda")
        machine = machine_of(problem.device) if source == LIVE else chip_machine(source)
        if why := obstacle(problem, machine, kernel):
            instead = (
                "another Format" if machine.arch or problem.op not in PRODUCTS else "a Format with integer weights"
            )
            raise ValueError(f"{why}. Choose {'another Kernel or Format' if kernel else instead}, or another Source.")

        def work(session: Session) -> None:
            candidates = candidates_of(problem, machine, kernel, None)
            ours = [each for each in candidates if not each.kernel.peer]
            self.change("view", planned=[each.config for each in ours])
            if source != LIVE:
                return session.inspect(problem, ours, machine, interpret=kernel in user_kernels)
            session.preview(problem, candidates)
            session.search(problem, candidates)

        return measuring(work, fresh=state.view["afresh"], retime_noisy=True)

    def run(self) -> None:
        if not self.state.progress.running and self.state.view["outdated"]:
            self.state = replace(self.state, found=None).with_values("view", {"outdated": frozenset()})
        super().run()

    def on_click(self, point: Point) -> None:
        self.pick(point["x"], point["y"])

    def pick(self, across: int | str, down: int | str) -> None:
        """Shows the details and the code of the cell with these knob values."""
        self.change("view", picked=((self.across.value, self.down.value), (str(across), str(down))))

    def _nothing_to_map(self, state: State[Trials]) -> Figure:
        kernel, others = state.view["kernel"], sorted({each.kernel for each in super().trials(state) if each.ours})
        if state.asked["source"] == RECORDED:
            return empty(f"{kernel} has no recorded trials of this Shape. As Kernel, choose {' or '.join(others)}.")
        if (outdated := state.view["outdated"] & set(others)) and kernel in (ALL, *outdated):
            return empty(f"{', '.join(outdated)} has been defined again. Press Run")
        if kernel not in (ALL, *others) and others and self.nothing_yet(state) == empty("Press Run"):
            return empty(f"{kernel} had no part in this run. Press Run, or as Kernel choose {' or '.join(others)}.")
        return self.nothing_yet(state)

    def _map(self, state: State[Trials], ranked: list[Standing]) -> tuple[Figure, str]:
        """The figure, and the details beneath it."""
        leader = details.describe("Best" if ranked[0].shown.time_us else "First", ranked[:1]) if ranked else ""
        if not (knobs := _knobs(ranked)):
            no_knobs = empty(f"{ranked[0].shown.kernel} has no knobs to map.") if ranked else None
            return no_knobs or self._nothing_to_map(state), leader
        across, down = axes = _axes(state, ranked)
        metrics = heatmap.metrics_of([each for each in ranked if each.shown.config]) or list(heatmap.METRICS)[:1]
        metric = state.view["metric"] if state.view["metric"] in metrics else metrics[0]
        for name, value, options in (("across", across, knobs), ("down", down, knobs), ("metric", metric, metrics)):
            self.offer(name, value, options)
        if not (cells := heatmap.cells_of(ranked, *axes)):
            beside = [
                knob for knob in _knobs([each for each in ranked if across in each.shown.config]) if knob != across
            ]
            return empty(
                f"No kernel has both {across} and {down}. As Down, choose {' or '.join(beside) or across}."
            ), leader
        outlines = {place: "solid" for place, each in cells.items() if each[0] is ranked[0] and each[0].shown.time_us}
        picked_on, picked = state.view["picked"] or (None, None)
        if picked_on == axes and picked in cells:
            outlines.setdefault(picked, "dot")
            leader = details.describe(f"{across}={picked[0]}, {down}={picked[1]}", cells[picked])
        title = f"{ranked[0].shown.problem.label}, {provenance([each.shown for each in ranked], state.asked['source'])}"
        planned = state.view["planned"] or () if state.progress.running else ()
        to_come = [(str(each[across]), str(each[down])) for each in planned if across in each and down in each]
        return heatmap.heatmap(cells, axes, metric, title, outlines, to_come), leader

    def _picked(self, state: State[Trials], ranked: list[Standing]) -> Trial | None:
        """None during a sweep, whose times a compiler would spoil."""
        axes, place = state.view["picked"] or (("", ""), ("", ""))
        is_current = _knobs(ranked) and axes == _axes(state, ranked) and not state.progress.running
        picked = heatmap.cells_of(ranked, *axes).get(place) if is_current else None
        return picked[0].measured if picked else None

    def trace(self) -> None:
        """Shows the timeline of the cell that was clicked."""
        if not (trial := self._picked(self.state, self._standings(self.state))):
            return
        candidate, session = current_choice(trial.problem, trial.machine, trial.kernel, trial.config), Session()

        def work(job: Job) -> None:
            job.report("Tracing")
            job.on_cancel(session.cancel)
            session.run(lambda _: self.change("view", timeline=(trial, traced(session, trial.problem, candidate))))
            job.check()

        self.start(work)

    def _draw_timeline(self, state: State[Trials], trial: Trial | None) -> None:
        source, (of_trial, found) = state.asked["source"], state.view["timeline"] or (None, None)
        if trial and source == RECORDED:
            of_trial, found = trial, recorded_timeline(trial.problem, trial.kernel, trial.config)
        show_if(trial and trial.ok and trial.machine.arch and source == LIVE, self.timeline_button)
        self.timeline.value = found._repr_html_() if found and of_trial == trial else ""

    def _draw_code(self, state: State[Trials], trial: Trial | None) -> None:
        """Last, since it may have to compile."""
        if not trial or not (code := _code_of(trial)):
            return show_if(False, self.stage, self.code)
        stages = [*[MAIN_LOOP] * bool(code.main.loops), *code.main.stages]
        self.offer("stage", stage := state.view["stage"] if state.view["stage"] in stages else stages[0], stages)
        self.code.value = code.html(annotated(code.main.main_loop()) if stage == MAIN_LOOP else code.main.text(stage))
        return show_if(True, self.stage, self.code)

    def draw(self, state: State[Trials]) -> None:
        source, ranked, found = state.asked["source"], self._standings(state), self._found(state)
        self.offer("source", source)
        self.offer("kernel", state.view["kernel"], [ALL, *_kernels(self._given.op)])
        if self._recordings:
            self.offer(
                "recording", state.asked["recording"], [(each.label, each) for each in found or self._recordings]
            )
        show_if(source == RECORDED, self.recording, self.find)
        show_if(source != RECORDED, self._shape_row)
        show_if(source == LIVE, self.afresh)
        self.chart.figure, self.details.value = self._map(state, ranked)
        show_if(_knobs(ranked), self.across, self.down, self.metric)
        self.draw_caption(
            state,
            f"No recorded shape has {state.view['find']!r}, so Shape lists them all."
            if source == RECORDED and not found
            else "",
            SCALED * any(each.is_scaled for each in ranked),
            NOISY * (source == LIVE and any(each.shown.noisy for each in ranked)),
        )
        self._draw_timeline(state, picked := self._picked(state, ranked))
        self._draw_code(state, picked)


def tiles(problem: Problem | None = None, kernel: str | Kernel | None = None) -> TileExplorer:
    """Sweeps a shape and maps the result. It also browses recorded trials, and compiles for absent chips.

    `problem` is of any op but the quantizers, and `kernel` narrows the map to one. A click on a cell says why it is
    fast or slow.
    """
    kernel = kernel.name if isinstance(kernel, Kernel) else kernel
    offered = _kernels("linear" if problem is None else check_explorable(problem).op)
    if kernel is not None and kernel not in offered:
        raise ValueError(f"kernel is {kernel!r}; it must be one of {', '.join(offered)}")
    problem = problem or _first_problem(kernel)
    explorer = notebook.owned_by_cell(TileExplorer(problem, kernel))
    if explorer.source.value == LIVE and notebook.current_run():  # Run is likely to come next
        idle_workers.start_ahead(measuring_role(machine_of(problem.device), gpus_for(problem.device)[0]))
    return explorer
