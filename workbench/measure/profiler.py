"""torch.profiler, without its log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile

SILENT = "6"  # above Kineto's every level: it logs each start and stop, and an error where there is no driver


@contextmanager
def profiling(activity: ProfilerActivity, memory: bool = False) -> Iterator[profile]:
    with (
        patch.dict(os.environ, KINETO_LOG_LEVEL=SILENT),
        profile(activities=[activity], profile_memory=memory, acc_events=True) as profiler,
    ):
        yield profiler


@cache
def set_up_profiler() -> None:
    """Call it before profiling on another thread: Kineto prints an error unless it first starts on the main one."""
    with profiling(ProfilerActivity.CPU):
        pass
