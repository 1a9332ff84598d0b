"""The tile explorer: sweep one shape, and see which configurations are fast and why."""

import threading
import weakref
from typing import Any

import ipywidgets as widgets

from ..core import Kernel, Problem, Trial
from ..core.machine import ARCHITECTURES, chip_machine, machine_of
from ..core.problem import LAYOUTS
from ..measure.catalog import find, known_kernels, own_kernels
from ..measure.recordings import recorded_sweep, shipped
from ..tuning.definition import on_define
from ..tuning.search import candidates_of
from . import details, heatmap
from .job import Work
from .parts import (
    LIVE,
    RECORDED,
    Explorer,
    check_explorable,
    family_of,
    format_menu,
    in_formats,
    keep_for_reload,
    menu,
    option_controls,
    provenance,
    row,
    size_controls,
    values_of,
)

ALL = "all"


_open: "weakref.WeakSet[TileExplorer]" = weakref.WeakSet()


def _on_define(name: str) -> None:
    for explorer in list(_open):
        explorer.outdate(name)


on_define.append(_on_define)


def _kernels(op: str) -> list[str]:
    return [name for name, each in known_kernels().items() if not each.peer and set(each.ops) & set(family_of(op))]


def _has_cpu_kernel(problem: Problem, kernel: str = ALL) -> bool:
    cpu, named = machine_of("cpu"), (find(name) for name in _kernels(problem.op) if kernel in (ALL, name))
    return any(not each.refusal(problem, cpu) and not each.needs_gpu(problem, cpu) for each in named)


def _first_problem(kernel: str) -> Problem:
    """One that this machine can sweep live, if there is any."""
    dense, weight_only = Problem(256, 4096, 4096), Problem(16, 4096, 4096, "fp32", "int4/g128/asym", device="cpu")
    for_cpu = not dense.on_gpu or kernel != ALL
    return weight_only if for_cpu and _has_cpu_kernel(weight_only, kernel) else dense


def _knob_for(axis: str, control: widgets.Dropdown, knobs: list[str]) -> str:
    new_tile = {f"tile_{axis}"} - set(control.options)  # a CPU kernel has blocks too, but its tile matters more
    by_ending = sorted(knobs, key=lambda knob: (not knob.lower().endswith(axis), knob.lower().endswith("m")))
    return next(knob for knob in (*new_tile, control.value, f"block_{axis}", *by_ending) if knob in knobs)


class TileExplorer(Explorer):
    def __init__(self, problem: Problem, kernel: str) -> None:
        super().__init__(heatmap.empty_figure())
        self._given, self._cells = problem, heatmap.Cells()
        self._picked: tuple[str, str] | None = None
        self._outdated: set[str] = set()  # kernels that have been defined again since Run
        self._drawing = threading.RLock()  # the job's thread and the controls both redraw
        recorded = dict.fromkeys(trial.problem for trial in shipped("sweep"))
        self._recordings = [each for each in recorded if each.op in family_of(problem.op)]

        sources = [("this machine", LIVE), *[("recorded H100 trials", RECORDED)] * bool(self._recordings)]
        self.source = menu("Source", sources + [(f"compile for sm_{arch}", f"sm_{arch}") for arch in ARCHITECTURES])
        self._sizes, self.options = size_controls(problem), option_controls(problem)
        self.m, self.n, self.k, self.batch = self._sizes.values()
        self.format = format_menu(problem)
        self.storage = menu("Layout", LAYOUTS, value=problem.layout)
        self.storage.layout.display = None if "layout" in problem.signature.fields else "none"
        self.kernel = menu("Kernel", [ALL, *_kernels(problem.op)], value=kernel)
        self.recording = menu("Shape", [(each.label, each) for each in self._recordings])
        tile = "tile" if not problem.on_gpu and _has_cpu_kernel(problem, kernel) else "block"
        self.across, self.down = menu("Across", [f"{tile}_n"]), menu("Down", [f"{tile}_m"])
        self.metric = menu("Colour", heatmap.METRICS)
        self.details = widgets.HTML()
        self._shape_controls = row(*self._sizes.values(), self.format, self.storage, *self.options.values())

        self.on_change(self._switch_source, self.source)
        self.on_change(self._switch_view, self.across, self.down, self.kernel)
        self.on_change(self.redraw, self.metric)
        self.on_change(self._replay, self.recording)
        for trace in self.figure.data:
            trace.on_click(self.job.guarded(self._on_click))
        self.children = [
            row(self.source, self.kernel, self.recording),
            self._shape_controls,
            self.job,
            row(self.across, self.down, self.metric, self.export_button, self.export_link),
            self.figure,
            self.details,
        ]
        self.recording.layout.display = "none"
        same = [each for each in self._recordings if each.key == problem.key]
        if same:
            self.recording.value = same[0]
        if not problem.on_gpu and not _has_cpu_kernel(problem, kernel):
            self.source.value = RECORDED if same and kernel not in own_kernels else "sm_90"
        _open.add(self)

    def outdate(self, name: str) -> None:
        """Takes a kernel's trials off the map, also those of a sweep that is still running."""
        self._outdated.add(name)
        if name not in self.kernel.options and name in _kernels(self._given.op):
            chosen, self.kernel.options = self.kernel.value, [*self.kernel.options, name]
            self.kernel.value = chosen
        if any(trial.kernel == name for trial in self.trials):
            self.job.status.value = f"{name} has been defined again: press Run"
            self._take(self.trials)

    def _take(self, trials: list[Trial]) -> None:
        super()._take([trial for trial in trials if trial.kernel not in self._outdated])

    def _problem(self, device: str) -> Problem:
        shape = values_of(self._sizes) | {"layout": self.storage.value, "options": values_of(self.options)}
        return in_formats(self._given, self.format.value, **shape, device=device)

    def _switch_source(self) -> None:
        recorded = self.source.value == RECORDED
        self.recording.layout.display = None if recorded else "none"
        self._shape_controls.layout.display = "none" if recorded else None
        self._replay()

    def _replay(self) -> None:
        """A recording costs nothing to show, so it does not wait for Run."""
        if self.source.value == RECORDED and not self.job.running:
            self._begin(RECORDED)
            self._take(recorded_sweep(self.recording.value))

    def _begin(self, source: str) -> None:
        self.trials, self.shown_source, self._picked = [], source, None
        self._outdated.clear()
        if (source in (LIVE, RECORDED)) != (self.metric.value in heatmap.TIMED):
            self.metric.value = "speed over peer" if source in (LIVE, RECORDED) else "registers"

    def prepare(self) -> Work:
        source, kernel = self.source.value, None if self.kernel.value == ALL else self.kernel.value
        if source == RECORDED:
            self._begin(source)
            return lambda session: session.replay(recorded_sweep(self.recording.value))
        problem = self._problem(self._given.device if source == LIVE else "cuda")
        machine = machine_of(problem.device) if source == LIVE else chip_machine(source)
        candidates = candidates_of(problem, machine, kernel, None)
        if source != LIVE and all(each.kernel.peer for each in candidates):
            raise ValueError(f"no kernel of ours takes {problem.label} on {source}; choose another format")
        self._begin(source)
        if source == LIVE:
            return lambda session: session.search(problem, candidates)
        compiled = [each for each in candidates if not each.kernel.peer]
        return lambda session: session.inspect(problem, compiled, machine, interpret=kernel in own_kernels)

    def _switch_view(self) -> None:
        self._picked = None
        self.redraw()

    def _on_click(self, trace: Any, points: Any, state: Any) -> None:
        if points.xs:
            self.pick(points.xs[0], points.ys[0])

    def pick(self, across: int | str, down: int | str) -> None:
        """Shows the details of the cell with these knob values."""
        if (place := (str(across), str(down))) in self._cells:
            self._picked = place
            self.details.value = details.describe(
                f"{self.across.value}={across}, {self.down.value}={down}", self._cells[place]
            )

    def _offer_knobs(self, ranked: list[Trial]) -> None:
        """All kernels' knobs, and chosen from the best's, so that the best is on the map."""
        knobs = list(dict.fromkeys(knob for trial in ranked for knob in trial.config))
        if not knobs or set(knobs) == set(self.across.options) == set(self.down.options):
            return
        # Both are chosen first, since each change of a control redraws.
        best = next(list(trial.config) for trial in ranked if trial.config)
        across = _knob_for("n", self.across, best)
        down = _knob_for("m", self.down, [knob for knob in best if knob != across] or best)
        for control, knob in ((self.across, across), (self.down, down)):
            control.options = knobs
            control.value = knob

    def redraw(self) -> None:
        with self._drawing:
            ranked = [trial for trial in self.results if self.kernel.value in (ALL, trial.kernel)]
            self._offer_knobs(ranked)
            across, down = self.across.value, self.down.value
            self._cells = heatmap.cells_of(ranked, across, down)
            title = f"{ranked[0].problem.label}, {provenance(ranked, self.shown_source)}" if ranked else "Press Run"
            heatmap.fill(self.figure, self._cells, across, down, self.metric.value, title)
            keep_for_reload(self.figure)
            if self._picked in self._cells:
                self.pick(*self._picked)
            elif ranked:
                self.details.value = details.describe("Best" if ranked[0].time_us else "First", ranked[:1])
            else:
                self.details.value = ""


def tiles(problem: Problem | None = None, kernel: str | Kernel | None = None) -> TileExplorer:
    """Sweeps a shape and maps the result. It also browses recorded trials, and compiles for absent chips."""
    kernel = kernel.name if isinstance(kernel, Kernel) else kernel
    offered = _kernels("linear" if problem is None else check_explorable(problem).op)
    if kernel is not None and kernel not in offered:
        raise ValueError(f"kernel is {kernel!r}; it must be one of {', '.join(offered)}")
    return TileExplorer(problem or _first_problem(kernel or ALL), kernel or ALL)
