"""The throughput explorer: one layer, from one token to a full batch."""

from ..core import Problem, Trial
from ..formats import DTYPES
from ..measure.recordings import shipped
from ..tuning.search import check_problem
from . import curves
from .job import Work
from .parts import LIVE, RECORDED, Explorer, menu, number, provenance, row

Layer = tuple[int, int, str]  # N, K and format


def _recorded_curves() -> dict[Layer, list[Trial]]:
    layers: dict[Layer, list[Trial]] = {}
    for trial in shipped("compare"):
        layers.setdefault((trial.problem.n, trial.problem.k, trial.problem.x), []).append(trial)
    return {layer: trials for layer, trials in layers.items() if len(trials) > 2}


class ThroughputExplorer(Explorer):
    def __init__(self, largest: Problem) -> None:
        super().__init__(curves.empty_figure())
        self._curves, self._device = _recorded_curves(), largest.device
        self.source = menu(
            "Source", [("this machine", LIVE), *[("recorded H100 trials", RECORDED)] * bool(self._curves)]
        )
        self.m, self.n, self.k = number("M up to", largest.m), number("N", largest.n), number("K", largest.k)
        self.format = menu("Format", DTYPES, value=largest.x)
        self.recording = menu("Layer", [("N={} K={} {}".format(*layer), layer) for layer in self._curves])
        self._shape_controls = row(self.m, self.n, self.k, self.format)
        self.children = [
            row(self.source, self.recording, self._shape_controls),
            self.job,
            self.figure,
            row(self.export_button, self.export_link),
        ]
        if (given := (largest.n, largest.k, largest.x)) in self._curves:
            self.recording.value = given
            self.source.value = LIVE if largest.on_gpu else RECORDED
        self.on_change(self._switch, self.source, self.recording)
        self._switch()

    def _switch(self) -> None:
        recorded = self.source.value == RECORDED
        self.recording.layout.display = None if recorded else "none"
        self._shape_controls.layout.display = "none" if recorded else None
        if recorded and not self.job.running:
            self.shown_source = RECORDED
            self._take(self._curves[self.recording.value])

    def prepare(self) -> Work:
        if self.source.value == RECORDED:
            self.shown_source = RECORDED
            return lambda session: session.replay(self._curves[self.recording.value])
        largest = Problem(self.m.value, self.n.value, self.k.value, self.format.value, device=self._device)
        counts = sorted({largest.m, *(2**power for power in range(largest.m.bit_length()))})
        problems = [Problem(m, largest.n, largest.k, largest.x, device=self._device) for m in counts]
        self.shown_source = LIVE
        return lambda session: session.compare(problems, None)

    def redraw(self) -> None:
        title = "Press Run"
        if self.trials:
            problem = self.trials[0].problem
            title = f"N={problem.n}, K={problem.k}, {problem.x}, {provenance(self.trials, self.shown_source)}"
        curves.fill(self.figure, self.trials, title)
        self.keep_for_reload()
        if failed := next((trial for trial in self.trials if not trial.ok), None):
            self.job.show_error(f"{failed.problem.label} is left out. {failed.status}: {failed.reason}")


def throughput(largest: Problem | None = None) -> ThroughputExplorer:
    """Times ours and the peer at each power of two up to the given problem's M."""
    return ThroughputExplorer(Problem(4096, 4096, 4096) if largest is None else check_problem(largest))
