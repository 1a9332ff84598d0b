"""A tensor that was worked out from another's bits, so that a change to it would be lost."""

from typing import Any

import torch

from ..backends.torch_private import is_alias_of, tree_map_only, version_of

ADVICE = (
    "this is a copy of a quantized tensor's values, so a change in place would be lost; "
    "change a clone() and quantize that, or for a model's layer use wb.restore first"
)


class ReadOnly(torch.Tensor):
    """It and its views refuse changes in place. Anything else that is made of it is a plain tensor."""

    _plain: torch.Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "__set__":  # of .data, for one
            raise TypeError(ADVICE)
        held: list[torch.Tensor] = []

        def unwrapped(tensor: ReadOnly) -> torch.Tensor:
            held.append(tensor._plain)
            return tensor._plain

        def rewrapped(tensor: torch.Tensor) -> torch.Tensor:
            is_view = any(is_alias_of(tensor, each) for each in held)
            return _wrapped(tensor) if is_view else tensor

        args, kwargs = tree_map_only(ReadOnly, unwrapped, (args, kwargs or {}))
        versions = [version_of(each) for each in held]
        result = function(*args, **kwargs)
        if versions != [version_of(each) for each in held]:
            raise TypeError(ADVICE)
        if function is torch.Tensor.numpy or function is torch.Tensor.__array__:
            result.flags.writeable = False
        return tree_map_only(torch.Tensor, rewrapped, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._plain.clone()


def _wrapped(values: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # where tensors count their changes
        if values.is_inference():
            values = values.clone()
        made = values.as_subclass(ReadOnly)
    made._plain = values
    return made


def read_only(values: torch.Tensor) -> torch.Tensor:
    return values if torch.compiler.is_compiling() else _wrapped(values)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """For our own code, which only reads it, and whose fast paths take no subclass."""
    return tensor._plain if isinstance(tensor, ReadOnly) else tensor
