"""Configurations, and the spaces that they are drawn from."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MOST_CONFIGS = 250_000


def _knob_value(knob: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"knob {knob} is {value!r}; it must be a whole number")
    return operator.index(value)


class Config(Mapping[str, int]):
    """A value for each knob, read as `config.block_m` or `config["block_m"]`. Immutable."""

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        if values is not None and not isinstance(values, Mapping):
            raise TypeError(f"config is {values!r}; it must be a dict of knob values")
        self._values = {knob: _knob_value(knob, value) for knob, value in {**(values or {}), **more}.items()}

    def __getitem__(self, knob: str) -> int:
        return self._values[knob]

    def __getattr__(self, knob: str) -> int:
        if knob.startswith("_") or knob not in self._values:
            raise AttributeError(f"this configuration has no knob {knob!r}")
        return self._values[knob]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


def knobs_text(config: Mapping[str, int]) -> str:
    return " ".join(f"{knob}={value}" for knob, value in config.items())


def _check_count(count: int, more: str = "") -> None:
    if count > MOST_CONFIGS:
        raise ValueError(f"the space has {count:,}{more} configurations; it may have {MOST_CONFIGS:,} at most")


def _listed(values: Iterable[Any]) -> list[Any]:
    """They may have no end."""
    found = list(itertools.islice(values, MOST_CONFIGS + 1))
    _check_count(len(found), " or more")
    return found


class Space:
    """Every combination of the given values, up to 250,000: `Space(block_m=[64, 128], stages=[3, 4])`."""

    def __init__(self, **knobs: Iterable[int] | int) -> None:
        axes = [_listed(values if isinstance(values, Iterable) else [values]) for values in knobs.values()]
        for knob, values in zip(knobs, axes, strict=True):
            if not values:
                raise ValueError(f"knob {knob} has no values; give it at least one")
        _check_count(math.prod(map(len, axes)))
        combinations = (Config(dict(zip(knobs, values, strict=True))) for values in itertools.product(*axes))
        self._configs = tuple(dict.fromkeys(combinations))

    @classmethod
    def of(cls, configs: Iterable[Mapping[str, int]]) -> "Space":
        """Just these configurations, in this order."""
        space = cls()
        space._configs = tuple(dict.fromkeys(Config(config) for config in _listed(configs)))
        return space

    @property
    def knobs(self) -> dict[str, list[int]]:
        names = dict.fromkeys(knob for config in self for knob in config)
        return {knob: sorted({config[knob] for config in self if knob in config}) for knob in names}

    def __iter__(self) -> Iterator[Config]:
        return iter(self._configs)

    def __len__(self) -> int:
        return len(self._configs)

    def __repr__(self) -> str:
        return f"Space({len(self)} configurations of {self.knobs})"
