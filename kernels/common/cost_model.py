"""What the kernels' cost models share."""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, TypeVar

from workbench.core import Machine, Problem, Trial

Coefficients = TypeVar("Coefficients", bound=tuple[float, ...])

H100_GBS = 3352


def clusters_at_once(size: int, sms: int) -> int:
    """A cluster must fit in one GPC. For clusters above two, an H100 acts like seven GPCs of 16 SMs and one of 8."""
    return max(1, sms // size if size <= 2 else (7 * (16 // size) + 8 // size) * sms // 132)


def bandwidth_share(machine: Machine) -> float:
    """Of the H100's, on which the models were fitted."""
    return (machine.bandwidth_gbs or H100_GBS) / H100_GBS


def soft_max(sharpness: float, *times: float) -> float:
    """The longest, and a little of the others: units that work side by side never hide each other entirely."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def fit(
    trials: Sequence[Trial], predict: Callable[[Trial, Coefficients], float], present: Coefficients, forgiven: float
) -> Coefficients:
    """Least squares on the logarithm of the time, weighted toward each problem's fastest. Needs SciPy.

    `forgiven` is the share of a problem's common offset that does not count: high where only the order matters.
    """
    from scipy.optimize import least_squares

    kind: Any = type(present)
    sweeps: dict[Problem, list[Trial]] = {}
    for trial in trials:
        if trial.speedup:
            sweeps.setdefault(trial.problem, []).append(trial)
    samples = []
    for sweep in sweeps.values():
        # Going by the ratio to the peer takes out the drift of the clock.
        peer_us = median(trial.peer_us or 0 for trial in sweep)
        times = [peer_us / (trial.speedup or 1) for trial in sweep]
        samples.append([(t, us, (min(times) / us) ** 2) for t, us in zip(sweep, times, strict=True)])

    def residuals(logs: Sequence[float]) -> list[float]:
        c = kind(*map(math.exp, logs))
        found = [0.02 * (log - math.log(start)) for log, start in zip(logs, present, strict=True)]
        for sample in samples:
            misses = [(math.log(predict(t, c) / us), w) for t, us, w in sample]
            offset = forgiven * sum(miss * weight for miss, weight in misses) / sum(weight for _, weight in misses)
            found += [(miss - offset) * weight for miss, weight in misses]
        return found

    solution = least_squares(
        residuals, [math.log(value) for value in present], loss="soft_l1", f_scale=0.05, max_nfev=40
    )
    fitted: Coefficients = kind(*(float(f"{math.exp(log):.3g}") for log in solution.x))
    return fitted
