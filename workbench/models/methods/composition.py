"""What the `method` of wb.convert asks for."""

from collections.abc import Collection
from typing import Any, NamedTuple

from ...core.problem import check_one_of
from .aims import Aim
from .clipping import Clip
from .gptq import Gptq
from .method import Function, Method, Rounder, Rtn
from .rotation import Rotate
from .scaling import Awq, Scaler, Smooth

NAMED: dict[str, type[Method]] = {each().name: each for each in (Rtn, Clip, Gptq, Awq, Smooth, Rotate)}
BEST = "best"


class Methods(NamedTuple):
    """In the order in which they act."""

    rotations: list[Rotate]
    scalers: list[Scaler]
    rounder: Rounder

    def all(self) -> list[Method]:
        return [*self.rotations, *self.scalers, self.rounder]

    @property
    def name(self) -> str:
        return ", ".join(each.name for each in self.all())

    def have_use_for_calibration(self, aims: Collection[Aim]) -> bool:
        return any(each.uses_calibration for each in self.all()) or any(each.has_static_scale for each in aims)

    @property
    def takes_long(self) -> bool:
        return self.all() != [Rtn()]


def _best(aims: Collection[Aim]) -> list[Method]:
    """By the measurements in docs/methods.md."""
    return [Smooth(), Gptq()] if any(each.x_format for each in aims) else [Gptq()]


def _one(given: Any, aims: Collection[Aim]) -> list[Method]:
    if isinstance(given, type) and issubclass(given, Method):
        given = given()
    if isinstance(given, Method) or callable(given):
        return [given if isinstance(given, Method) else Function(given)]
    check_one_of("method", given, (*NAMED, BEST))
    return _best(aims) if given == BEST else [NAMED[given]()]


def methods_of(method: object, aims: Collection[Aim]) -> Methods:
    given = [each for part in (method if isinstance(method, list | tuple) else [method]) for each in _one(part, aims)]
    rounders = [each for each in given if isinstance(each, Rounder)] or [Clip()]
    found = Methods(
        [each for each in given if isinstance(each, Rotate)],
        [each for each in given if isinstance(each, Scaler)],
        rounders[0],
    )
    if not given or given != found.all()[: len(given)] or len(rounders) > 1:
        raise ValueError(
            f"method is {method!r}; it must be any rotation, then any of awq and smooth, "
            "then at most one that rounds: rtn, clip, gptq or a function"
        )
    if found.rotations and any(each.ready for each in aims):
        raise ValueError("recipe holds a QTensor, which was made from a weight that method 'rotate' would change")
    return found


def check_calibration(methods: Methods, aims: Collection[Aim], is_given: bool) -> None:
    if not is_given and (needy := next((each for each in methods.all() if each.needs_calibration), None)):
        raise ValueError(
            f"calibration is None; method={needy.name!r} needs text, token ids [windows, length], or a list of inputs"
        )
    if is_given and not methods.have_use_for_calibration(aims):
        raise ValueError(
            f"calibration is given, but method={methods.name!r} has no use for it; leave it out, or use method='gptq'"
        )
