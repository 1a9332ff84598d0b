"""Runs a kernel's marked build in a worker, and reads what its warps noted. backends/marks.py has the layout."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends import compiler, marks
from ..backends.binary import Binary
from ..backends.marks import Mark
from ..backends.plan import Plan
from ..core import Candidate, Config, Kernel, Launch, Problem
from ..selection.user_kernels import members_of
from .harness import Outcome, graph_of
from .op_harness import OpHarness
from .timer import COMPARE

BUFFER_BYTES = 128 << 20  # for each launch
LEAST_REGION_BYTES, MOST_REGION_BYTES = 512, 256 << 10
WARM_REPLAYS = 20
FIRST_PHASE = "setting up"
STEADY_NS = 5000  # over which the timer's steps no longer hide an SM's own rate

Array = np.ndarray[Any, Any]


class Track(NamedTuple):
    """One warp's time."""

    launch: str
    sm: int
    block: int
    role: str
    phases: tuple[str, ...]
    edges_ns: tuple[int, ...]  # where each starts, and where the last ends
    is_cut: bool = False  # its region was full, so that its last phase stands for all the rest


def marked(kernel: Kernel) -> Kernel:
    """Its launches that have no marks stay as they are."""

    def build(problem: Problem, args: Any, config: Config) -> list[Launch]:
        plain = kernel.launches(problem, args, config)
        pairs = [(each, replace(each, marked=compiler.is_gpu_code(each))) for each in plain]
        return [new if new.marked and compiler.compiled(new, args.machine).marks else old for old, new in pairs]

    build.__name__ = kernel.name
    return replace(Kernel(**members_of(kernel)), build=build)


def _since(counts: Array, origin: Any) -> Array:
    """Both counters wrap."""
    return (counts.astype(np.uint32) - np.uint32(origin)).view(np.int32).astype(np.float64)


def _clocks(headers: Array, origin_ns: int, usual_mhz: float) -> dict[int, tuple[int, float, float]]:
    """For each SM: a reading of its clock, the time at that, and the nanoseconds of a tick.

    The timer is common to all SMs, but coarse. The clocks are fine, but each has its own start and rate.
    """
    ticks, lasted = (_since(headers[:, last] - headers[:, last - 4], 0).sum() for last in (6, 5))
    found = {}
    for sm in np.unique(headers[:, 0]):
        own = headers[headers[:, 0] == sm]
        clock, time = _since(own[:, [2, 6]], own[0, 2]).ravel(), _since(own[:, [1, 5]], origin_ns).ravel()
        tick = lasted / ticks if lasted > STEADY_NS else 1e3 / usual_mhz
        if np.ptp(time) > STEADY_NS:
            tick = np.polyfit(clock, time, 1)[0]
        found[int(sm)] = int(own[0, 2]), float(np.mean(time - tick * clock)), float(tick)
    return found


def _noted(records: Array) -> tuple[Array, Array]:
    """The clock and the number of each mark."""
    is_followed = records[:, 0, 1] >= marks.FOLLOWED
    ticks, numbers = records[np.stack([np.ones_like(is_followed), is_followed], 1)].T
    return ticks, numbers % marks.FOLLOWED


def tracks_of(name: str, regions: Array, known: Sequence[Mark], origin_ns: int, usual_mhz: float) -> list[Track]:
    """`regions` is [blocks, warps, words]. Of a warpgroup's warps that have one role, the first speaks for all."""
    clocks, region_bytes = _clocks(regions[..., :8][regions[..., 7] == 1], origin_ns, usual_mhz), regions[0, 0].nbytes
    found = []
    for block in np.flatnonzero(regions[..., 7].any(1)):
        speakers: dict[tuple[str, int], Track] = {}
        for warp in np.flatnonzero(regions[block, :, 7]).tolist():
            words = regions[block, warp]
            place = int(words[4]) % region_bytes + marks.RECORD_BYTES
            ticks, numbers = _noted(words[place // 4 :].reshape(-1, 2, 2)[::-1])
            role = next((known[number].role for number in numbers if known[number].role), "")
            if len(numbers) and (role, warp // 4) not in speakers:
                start, offset, tick = clocks[int(words[0])]
                edges = offset + tick * _since(np.concatenate([words[2:3], ticks, words[6:7]]), start)
                phases = FIRST_PHASE, *(known[number].phase for number in numbers)
                facts = role or f"warp {warp}", phases, tuple(edges.round().astype(int).tolist())
                speakers[role, warp // 4] = Track(name, int(words[0]), int(block), *facts, place == marks.HEADER_BYTES)
        roles = [track.role for track in speakers.values()]
        for place, track in enumerate(speakers.values()):
            number = f" {roles[:place].count(track.role)}" if roles.count(track.role) > 1 else ""
            found.append(track._replace(role=track.role + number))
    return found


class TracingHarness(OpHarness):
    def _buffer_for(self, launch: Launch, binary: Binary) -> torch.Tensor:
        from ..backends.cuda.launcher import set_constant

        warps = math.ceil(binary.threads / 32)
        blocks = min(math.prod(launch.grid), BUFFER_BYTES // (warps * LEAST_REGION_BYTES))
        region_bytes = min(MOST_REGION_BYTES, 2 ** int(math.log2(BUFFER_BYTES / (blocks * warps))))
        buffer = torch.zeros(blocks, warps, region_bytes // 4, dtype=torch.int32, device=self._device)
        set_constant(
            binary, self._device.index, marks.SETTINGS, marks.settings(buffer.data_ptr(), region_bytes, warps, blocks)
        )
        return buffer

    def trace(self, plain: Candidate) -> tuple[list[Outcome], list[Track]]:
        """Checks and times the plain build and the marked one. Then it runs that once, right behind the plain one."""
        both = plain, plain._replace(kernel=marked(plain.kernel))
        described = [self._launches(each, self.machine) for each in both]
        built = {compiler.compiled(each, self.machine): each for each in described[1][0] if each.marked}
        buffers = [self._buffer_for(launch, binary) for binary, launch in built.items()]
        outcomes = self.time_together(both, COMPARE)
        if not buffers or any(each.status != "ok" for each in outcomes):
            return outcomes, []
        before, traced = (Plan(*each, self.machine, self._device) for each in described)
        calls = [partial(before.run, *copy) for copy in self.copies[1:]]
        turn = graph_of([*calls, partial(traced.run, *self.copies[0])], 1)
        for _ in range(WARM_REPLAYS):
            turn()
        regions = [each.cpu().numpy().view(np.uint32) for each in buffers]
        names = [binary.name for binary in built]
        names = [f"{name} {place + 1}" if names.count(name) > 1 else name for place, name in enumerate(names)]
        tracks = [
            tracks_of(name, words, binary.marks, int(regions[0][0, 0, 1]), self.machine.clock_mhz)
            for name, words, binary in zip(names, regions, built, strict=True)
        ]
        return outcomes, [track for each in tracks for track in each]
