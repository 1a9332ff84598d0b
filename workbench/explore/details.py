"""One cell of the map in words: its best trial, why that is fast or slow, and how to run it."""

from collections.abc import Sequence
from html import escape

from ..core import Trial
from ..core.errors import gist
from .code_line import code_for
from .standings import Standing

OTHERS_SHOWN = 5


def _facts(trial: Trial) -> dict[str, str]:
    facts = {}
    if trial.time_us:
        facts["time"] = f"{trial.time_us:.1f} µs ± {(trial.spread or 0) / 2:.1%}"
        facts["TFLOP/s"] = f"{trial.tflops:.3g}"
    if trial.ok and trial.error is not None:
        facts["error"] = f"{trial.error:.1e}"
    if trial.speedup:
        facts[f"over {trial.peer}"] = f"{trial.speedup:.2f}× ({trial.peer_us:.1f} µs)"
    if trial.roofline_share:
        facts["of roofline"] = f"{trial.roofline_share:.0%}"
    if (used := trial.resources) and trial.machine.arch:
        facts["registers"] = str(used.registers)
        facts["shared memory"] = f"{used.shared_bytes / 1024:.0f} KiB"
        facts["spills"] = f"{used.spill_bytes} B"
        facts["occupancy"] = f"{used.occupancy:.0%}"
        facts["waves"] = f"{used.waves:.2f}"
    return facts


def _other(trial: Trial, best: Trial) -> str:
    differing = [f"{knob}={value}" for knob, value in trial.config.items() if best.config.get(knob) != value]
    outcome = (
        f"{trial.speedup:.2f}×"
        if trial.speedup
        else trial.verdict + (f": {gist(trial.reason)}" if not trial.ok else "")
    )
    return escape(" ".join([trial.kernel] * (trial.kernel != best.kernel) + differing) + f" → {outcome[:200]}")


def describe(heading: str, ranked: Sequence[Standing]) -> str:
    """As HTML."""
    (measured, best), others = ranked[0], [each.shown for each in ranked[1:]]
    named = _facts(best)
    if ranked[0].is_scaled:
        named["before scaling"] = f"{measured.time_us:.1f} µs" + (
            f", {measured.speedup or 0:.2f}×" if measured.speedup else ""
        )
    facts = "".join(
        f'<div><div style="opacity: .65; font-size: 90%">{escape(name)}</div><b>{escape(value)}</b></div>'
        for name, value in named.items()
    )
    verdict = measured.limit if best.ok else f"{best.status}: {best.reason}"
    # Failures first: they are what the cell's colour hides.
    shown = sorted(others, key=lambda trial: trial.ok)[:OTHERS_SHOWN]
    also = f"<div>{len(others)} more in this cell: {'; '.join(_other(t, best) for t in shown)}</div>" if others else ""
    look = "user-select: all; padding: 6px; white-space: pre-wrap; background: var(--jp-layout-color2, #eee)"
    code = f'<code style="{look}">{escape(code_for(best))}</code>' if best.ok and best.ours else ""
    return (
        f'<div class="wb-details" style="line-height: 1.5; display: grid; gap: 6px">'
        f'<div style="white-space: pre-wrap"><b>{escape(heading)}: {escape(best.kernel)}.</b> {escape(verdict)}</div>'
        f'<div style="display: flex; flex-wrap: wrap; gap: 2px 22px">{facts}</div>'
        f'{code}<div style="opacity: .75">{also}</div></div>'
    )
