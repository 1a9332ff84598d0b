"""What a long conversion has worked out so far, by name, so that it can go on after an interrupt."""

import hashlib
import io
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...backends.binary import digest
from ...backends.torch_private import tree_map_only
from ...core.files import replace_file
from ...core.home import home
from ...formats import parse
from ...formats.reference import Quantized
from ...functional import QTensor

VERSION = 1


class Journal:
    """This one keeps nothing."""

    def get(self, name: str) -> Any:
        return None

    def put(self, name: str, value: Any) -> None:
        pass


class _Kept(NamedTuple):
    """A QTensor in values that torch loads without running any code."""

    parts: list[Any]
    format: str
    dtype: torch.dtype
    shape: list[int]


def _plain(value: QTensor) -> dict[str, Any]:
    return _Kept(list(value._parts()), value._form.name, value.dtype, list(value.shape))._asdict()


def _revived(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == set(_Kept._fields):
        kept = _Kept(**value)
        return QTensor(Quantized(*kept.parts), parse(kept.format), kept.dtype, torch.Size(kept.shape))
    return type(value)(map(_revived, value)) if isinstance(value, list | tuple) else value


class JournalOnDisk(Journal):
    """It belongs to these very tensors and settings, so no other run can read it."""

    def __init__(self, tensors: Iterable[torch.Tensor], settings: object) -> None:
        key = hashlib.blake2b(repr(settings).encode(), digest_size=16)
        for tensor in tensors:
            key.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        self.folder = home() / f"resume-v{VERSION}" / key.hexdigest()
        self.folder.mkdir(parents=True, exist_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / digest(name)

    def get(self, name: str) -> Any:
        return _revived(torch.load(path, "cpu", weights_only=True)) if (path := self._path(name)).exists() else None

    def put(self, name: str, value: Any) -> None:
        torch.save(tree_map_only(QTensor, _plain, value), stream := io.BytesIO())
        replace_file(self._path(name), stream.getvalue())

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
