"""What each chip can do in a clock, and the cards that are sold with less than their chip has."""

import re
from functools import cache
from typing import NamedTuple


class Architecture(NamedTuple):
    shared_kib: int  # per SM
    threads: int  # per SM
    tensor_flops: int  # per SM and clock: dense 16-bit, summed in fp32
    fp32_flops: int
    fp64_flops: int
    typical_sms: int  # stands in for a real card when only compiling
    int8_gain: float = 2  # over tensor_flops


ARCHITECTURES = {
    75: Architecture(64, 1024, 1024, 128, 4, 40),
    80: Architecture(164, 2048, 2048, 128, 128, 108),
    86: Architecture(100, 1536, 1024, 256, 4, 72),
    87: Architecture(164, 1536, 2048, 256, 4, 16),
    89: Architecture(100, 1536, 1024, 256, 4, 142),
    90: Architecture(228, 2048, 4096, 256, 256, 132),
    100: Architecture(228, 2048, 8192, 256, 128, 148),
    120: Architecture(100, 1536, 1024, 256, 4, 170),
}

# By the makers' rated figures. The first pattern that a card's name matches counts.
REDUCED: dict[str, dict[str, float]] = {
    r"GTX 16": {"tensor_flops": 256},  # it has no tensor cores
    r"GeForce": {"tensor_flops": 512, "int8_gain": 4},  # only sums in fp32 run at half rate
    r"\b(A10G|L40|L20|L2)\b": {"tensor_flops": 512},
    r"\bH20\b": {"tensor_flops": 1024, "fp64_flops": 8},
    r"\bH800\b": {"fp64_flops": 4},
}


@cache
def architecture_of(name: str, arch: int) -> Architecture:
    chip = ARCHITECTURES[max((known for known in ARCHITECTURES if known <= arch), default=min(ARCHITECTURES))]
    return next((chip._replace(**rates) for pattern, rates in REDUCED.items() if re.search(pattern, name)), chip)  # type: ignore[arg-type]
