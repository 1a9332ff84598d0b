"""Changes what a model's own module does, by putting a class of ours before its class. It stays an instance of that."""

from functools import cache
from typing import Any

from torch import nn


@cache
def _joined(mixin: type, kind: type) -> Any:
    return type(kind.__name__, (mixin, kind), {})


def _blank(mixin: Any, kind: Any) -> Any:
    return object.__new__(_joined(mixin, kind))


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The joined class has no name that pickle could import."""
        return _blank, type(self).__bases__, self.__getstate__()


def mix_in(module: nn.Module, mixin: Any) -> None:
    kind: Any = type(module)
    module.__class__ = _joined(mixin, kind)


def own_class(module: nn.Module) -> Any:
    """Without any mixin."""
    return type(module).__bases__[1] if isinstance(module, Mixin) else type(module)
