"""A Trial: what happened when one configuration of one kernel met one problem on one machine."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from .limits import likely_limit
from .machine import Machine
from .problem import Problem, Task
from .space import Config

STATUSES = ("ok", "refused", "compile_error", "out_of_resources", "wrong", "crashed", "timed_out")
NOISY = 0.3  # a spread above this says more of the machine than of the kernel


def spread_of(times: Sequence[float]) -> float:
    """The range of the middle half, over the median."""
    ordered, quarter = sorted(times), len(times) // 4
    return (ordered[-1 - quarter] - ordered[quarter]) / median(ordered)


@dataclass(frozen=True)
class Resources:
    """What the launch that does the multiplying takes from the chip."""

    registers: int  # per thread
    shared_bytes: int  # per block
    spill_bytes: int  # per thread
    threads: int  # per block
    blocks_per_sm: int
    occupancy: float  # the share of an SM's thread slots in use
    tiles: int
    waves: float  # tiles over what the card holds at once
    padding: float
    loaded_bytes: int
    launches: int  # of the whole call


@dataclass(frozen=True, repr=False)
class Trial:
    """What happened when one `config` of one `kernel` met one `problem` on one `machine`.

    `status` is "ok", or says how it failed, with the `reason`. `time_us` is the median of its rounds, and `speedup` the
    `peer`'s time over that. `error` is against float64, and `limit` names what most likely holds it back.
    """

    kernel: str
    fingerprint: str  # of the device code and launches: a changed kernel's old times are not current
    problem: Problem
    config: Config
    machine: Machine
    method: str  # "sweep": alone against the peer; "final" and "compare": in turns with others
    status: str
    ours: bool = True  # False for a peer
    reason: str = ""  # unless ok
    times_us: tuple[float, ...] = ()  # one for each round
    peer: str = ""  # the fastest peer in the same rounds
    peer_us: float | None = None
    error: float | None = None  # against float64, relative, by norm
    resources: Resources | None = None
    compute_floor_us: float = 0.0
    memory_floor_us: float = 0.0
    flops: int = 0
    cold: bool = True  # False if the operands were too small to cycle through the cache
    measured_at: float = 0.0  # when it was measured, in seconds since 1970; shared by trials that took turns

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def verdict(self) -> str:
        """The status, but "compiled" for code that never ran, and so may be wrong."""
        return "compiled" if self.ok and self.method == "compile" else self.status

    @property
    def time_us(self) -> float | None:
        return median(self.times_us) if self.times_us else None

    @property
    def spread(self) -> float | None:
        """The range of the middle half of the rounds, over the median."""
        return spread_of(self.times_us) if self.times_us else None

    @property
    def noisy(self) -> bool:
        return (self.spread or 0) > NOISY

    @property
    def speedup(self) -> float | None:
        """The peer's time over this one's."""
        return self.peer_us / self.time_us if self.peer_us and self.time_us else None

    @property
    def tflops(self) -> float | None:
        return self.flops / self.time_us / 1e6 if self.time_us and not isinstance(self.problem, Task) else None

    @property
    def floor_us(self) -> float:
        return max(self.compute_floor_us, self.memory_floor_us)

    @property
    def roofline_share(self) -> float | None:
        return self.floor_us / self.time_us if self.floor_us and self.time_us else None

    @property
    def limit(self) -> str:
        """One sentence on what most likely limits it, or on why it failed."""
        return likely_limit(self) if self.ok else self.reason

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"config": dict(self.config)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trial":
        if record["status"] not in STATUSES or (record["status"] == "ok") != bool(record["times_us"]):
            raise ValueError(f"status {record['status']!r} is unknown, or does not go with its times")
        typed: dict[str, Any] = {
            "problem": (Task if "call" in record["problem"] else Problem)(**record["problem"]),
            "config": Config(record["config"]),
            "machine": Machine(**record["machine"]),
            "times_us": tuple(map(float, record["times_us"])),
            "resources": record["resources"] and Resources(**record["resources"]),
        }
        return cls(**record | typed)

    def __repr__(self) -> str:
        outcome = f"{self.time_us:.1f} µs" if self.time_us else self.verdict
        if self.speedup:
            outcome += f", {self.speedup:.2f}× {self.peer}"
        return f"{self.kernel} {self.config}\n{self.problem.label} on {self.machine.name}: {outcome}\n{self.limit}"


def rank(trial: Trial) -> tuple[bool, bool, bool, float]:
    """Ours before peers, and finalists, who met head to head, before those that were timed alone."""
    if trial.method == "sweep" and trial.speedup:
        return not trial.ok, not trial.ours, True, -trial.speedup
    return not trial.ok, not trial.ours, trial.method == "sweep", trial.time_us or 0.0
