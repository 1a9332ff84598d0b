"""What the marks of wb.timeline cost, and the timelines that ship with the package."""

from pathlib import Path

from ..analysis import timelines
from ..core.machine import machine_of
from ..selection.choice import current_choice
from ..store import recordings
from ..tuning.session import Session
from .kernels import LLAMA_3_8B, on_gpu
from .sheets import Column, Sheet

FORMATS = ("bf16",), ("e4m3/row",), ("bf16", "int4/g128")
SHIPPED = [
    on_gpu(256, 4096, 4096),
    on_gpu(1024, 6144, 4096),
    on_gpu(1, 4096, 4096, "bf16", "int4/g128"),
    on_gpu(1024, 1024, 128, op="attention", batch=128, options={"causal": True}),
]
MIDDLE = [on_gpu(m, n, k, *formats) for formats in FORMATS for n, k in LLAMA_3_8B[:2] for m in (64, 256, 1024)]


def _drawn_us(made: timelines.Timeline) -> float:
    spans = made.frame()
    return float(spans.end_us.max() - spans.start_us[spans.phase == "multiplying"].min())


def overheads(folder: Path | None) -> Sheet:
    """With a folder, it records those that ship."""
    card = machine_of("cuda")
    chosen = {problem: current_choice(problem, card) for problem in (*SHIPPED, *MIDDLE)}
    made = Session().finish(lambda session: [timelines.traced(session, *each) for each in chosen.items()])
    if folder:
        timelines.write(folder / (recordings.stem_of(card) + timelines.RECORDED_SUFFIX), made[: len(SHIPPED)])
    rows = [
        {"problem": each.trial.problem.label, "kernel": each.trial.kernel, "time_us": each.trial.time_us}
        | {"marked_us": each.marked.time_us, "slowdown": each.slowdown, "drawn_us": _drawn_us(each)}
        for each in made
    ]
    columns = [Column("problem", "Problem"), Column("kernel", "Kernel"), Column("time_us", "Plain, µs", "{:.1f}")]
    columns += [Column("marked_us", "Marked, µs", "{:.1f}"), Column("slowdown", "Change", "{:+.1%}")]
    columns += [Column("drawn_us", "Drawn, from the first product on, µs", "{:.1f}")]
    return Sheet(f"What a timeline's marks cost: at most {max(each.slowdown for each in made):.1%}", columns, rows)
