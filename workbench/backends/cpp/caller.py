"""Calls a compiled CppFunction. Its arguments are packed once; a call copies them, and fills in the addresses."""

import ctypes
import struct
import tempfile
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ...core import Launch, Scalar
from ...core.home import home
from ...core.machine import machine_of
from ..binary import Binary
from ..compiler import compiled


def _open(binary: Binary, folder: object) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=".so", dir=folder and str(folder)) as file:  # type: ignore[call-overload]
        file.write(binary.code)
        file.flush()
        return ctypes.CDLL(file.name)


@cache
def _load(binary: Binary) -> Any:
    try:
        library = _open(binary, None)
    except OSError:
        library = _open(binary, home())  # some systems forbid running code from the temporary folder
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)((binary.name, library))


def _as_word(number: float) -> int:
    word: int = struct.unpack("q", struct.pack("d", number))[0]
    return word


class BoundCall(NamedTuple):
    function: int  # its address
    words: "array[int]"  # its Arguments


class Caller:
    def __init__(self, binary: Binary, args: Sequence[Any], locate: Callable[[torch.Tensor], tuple[int, int]]) -> None:
        self._name, self._function = binary.name, _load(binary)
        self._words = array(
            "q", [_as_word(v) if isinstance(v, float) else v if isinstance(v, int) else 0 for v in args]
        )
        self._pointers = [(word, *locate(value)) for word, value in enumerate(args) if isinstance(value, torch.Tensor)]
        self._scalars = [(word, value.slot) for word, value in enumerate(args) if isinstance(value, Scalar)]

    def _filled(self, pointers: Sequence[int], scalars: Sequence[float]) -> "array[int]":
        words = self._words[:]  # other threads may call while this one is inside
        for word, slot, offset in self._pointers:
            words[word] = pointers[slot] + offset
        for word, slot in self._scalars:
            if scalars and scalars[slot] != 1:  # a Scalar is packed as 1
                words[word] = _as_word(scalars[slot])
        return words

    def bound(self, pointers: Sequence[int], scalars: Sequence[float]) -> BoundCall:
        return BoundCall(ctypes.cast(self._function, ctypes.c_void_p).value or 0, self._filled(pointers, scalars))

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int = 0) -> None:
        words = self._filled(pointers, scalars)
        if self._function(words.buffer_info()[0], torch.get_num_threads()):
            raise MemoryError(f"{self._name} could not allocate its scratch")


def call(launch: Launch) -> None:
    """Runs a launch that was made from real tensors."""
    Caller(compiled(launch, machine_of("cpu")), launch.args, lambda tensor: (0, tensor.data_ptr()))((0,), ())
