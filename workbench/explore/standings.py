"""Puts a sweep's trials on one scale.

Finalists are timed again, together, and a machine's pace drifts between the first round and then. Left as measured,
one that lost in the first round could read better than the winner.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from ..core import Trial
from ..tuning.results import Results


class Standing(NamedTuple):
    measured: Trial
    shown: Trial  # with its times scaled to the final's, if it had no part in that

    @property
    def is_scaled(self) -> bool:
        return self.shown is not self.measured


def _pace(trial: Trial) -> float:
    """The higher, the faster. First rounds are compared by their ratio to the peer."""
    return (trial.peer_us or 1) / trial.time_us if trial.time_us else 0


def standings(trials: Sequence[Trial]) -> list[Standing]:
    """The best first. Of each configuration, the latest trial counts."""
    ranked = list(Results(trials))
    finalists = [each for each in ranked if each.ours and each.method == "final" and each.time_us]
    alone = {(each.kernel, each.config): each for each in trials if each.method == "sweep" and each.time_us}
    drifts = [_pace(each) / _pace(first) for each in finalists if (first := alone.get((each.kernel, each.config)))]
    others = [each for each in ranked if each.ours and each.method == "sweep" and each.time_us]
    if not (drifts and others):
        return [Standing(each, each) for each in ranked]
    winner = finalists[0]
    # The cap matters only where the finalists were not the best of the first round.
    drift = min(median(drifts), _pace(winner) / max(map(_pace, others)) * (1 - 1e-9))

    def standing(trial: Trial) -> Standing:
        if not (trial.ours and trial.method == "sweep" and trial.time_us):
            return Standing(trial, trial)
        factor = (winner.peer_us or 1) / (drift * _pace(trial)) / trial.time_us
        times = tuple(factor * each for each in trial.times_us)
        return Standing(trial, replace(trial, times_us=times, peer=winner.peer, peer_us=winner.peer_us))

    return sorted(map(standing, ranked), key=lambda each: (not each.shown.ok, not each.shown.ours, -_pace(each.shown)))
