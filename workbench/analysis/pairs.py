"""Two kernels side by side: their times from the same rounds, their resources, and how their code differs."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from scipy.stats import binom

from ..core import Trial
from ..core.errors import gist
from . import sass
from .code import MAIN_LOOP, Source

CONFIDENCE = 0.95
# Addresses, and the numbers of registers, labels and values: one more instruction would change them all.
NUMBERED = re.compile(
    r"/\*\w+\*/ |(?:(?<=\bR)|(?<=\bUR)|(?<=\bP)|(?<=\bUP)|(?<=%)|(?<=_)|(?<=%[rfp])|(?<=%r[ds]))\d+\b"
)


class Side(NamedTuple):
    name: str
    trial: Trial
    code: Source | None  # none of a peer, or of what did not compile


class Interval(NamedTuple):
    low: float
    median: float
    high: float


def interval_of(values: Sequence[float]) -> Interval:
    """Of the median, by ranks: it assumes nothing about the noise."""
    ordered = sorted(values)
    outside = max(0, int(binom.ppf((1 - CONFIDENCE) / 2, len(ordered), 0.5)) - 1)
    return Interval(ordered[outside], median(ordered), ordered[~outside])


def ratio_of(first: Trial, second: Trial) -> Interval:
    """The first's time over the second's, round by round, so that a drifting clock cancels."""
    return interval_of([a / b for a, b in zip(first.times_us, second.times_us, strict=True)])


def verdict(first: Side, second: Side) -> str:
    if failed := [each for each in (first, second) if not each.trial.ok]:
        return " ".join(f"{each.name} is {each.trial.status}: {gist(each.trial.reason)}." for each in failed)
    if not first.trial.times_us:
        return "Nothing was timed, so this compares their code alone."
    if (ratio := ratio_of(first.trial, second.trial)).median < 1:
        first, second, ratio = second, first, ratio_of(second.trial, first.trial)
    within = f"{ratio.low:.3f}× to {ratio.high:.3f}×, at {CONFIDENCE:.0%} confidence"
    if ratio.low <= 1:
        return f"These rounds cannot tell them apart: {second.name}'s speed is {within}, of {first.name}'s."
    return f"{second.name} is {ratio.median:.3f}× as fast as {first.name}: {within}."


def loop_counts(side: Side) -> Counter[tuple[str, str]]:
    loops = side.code.main.loops if side.code else []
    return loops[0].counts() if loops else Counter()


def facts(side: Side) -> dict[str, Any]:
    trial, used = side.trial, side.trial.resources
    found: dict[str, Any] = {**trial.config, "status": trial.verdict}
    if trial.times_us:
        low, time_us, high = interval_of(trial.times_us)
        found |= {"time, µs": time_us, "at least, µs": low, "at most, µs": high, f"over {trial.peer}": trial.speedup}
        found["of roofline"] = trial.roofline_share
    found["error"] = trial.error
    if used:
        found |= {"threads": used.threads, "registers": used.registers, "spills, B": used.spill_bytes}
        found |= {"shared memory, KiB": used.shared_bytes / 1024, "blocks on an SM": used.blocks_per_sm}
        found |= {"waves": used.waves, "launches": used.launches}
    if counts := loop_counts(side):
        found["main loop, instructions"] = counts.total()
        found |= {f"main loop, {label}": count for (kind, label), count in counts.most_common() if kind != sass.OTHER}
    return {name: value for name, value in found.items() if value is not None}


def stages_of(first: Side, second: Side) -> list[str]:
    """Those that both have."""
    if not (first.code and second.code):
        return []
    both = [stage for stage in first.code.main.stages if stage in second.code.main.stages]
    return [*both, *[MAIN_LOOP] * ("sass" in both)]


def _comparable(code: Source | None, stage: str) -> list[str]:
    assert code
    if stage == "source":
        return code.splitlines()
    launch = code.main
    return [NUMBERED.sub("", each.text) for each in (launch.main_loop() if stage == MAIN_LOOP else launch.lines(stage))]


def diff(first: Side, second: Side, stage: str) -> list[str]:
    """Unified. Compiled code loses its registers' numbers first."""
    texts = _comparable(first.code, stage), _comparable(second.code, stage)
    return list(difflib.unified_diff(*texts, first.name, second.name, lineterm=""))
