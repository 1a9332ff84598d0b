"""A folder's safetensors, sharded or not. No other kind of weight file is ever opened."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ...core.errors import naming
from ...core.files import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 << 30
MOST_JSON_BYTES = 100 << 20  # safetensors' own limit for a header; an index names the same tensors
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read_object(path: Path) -> dict[str, Any]:
    with naming(path.name):
        found = read_json(path, MOST_JSON_BYTES)
    if not isinstance(found, dict):
        raise ValueError(f"{path.name} holds a {type(found).__name__}; it must hold a JSON object")
    return found


def entry_point(folder: Path) -> Path:
    """The one file of weights, or the index of several. Old GPTQ files have names of their own."""
    for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if path.is_file() and not path.name.startswith("."))
        if len(found) == 1 and "-of-" not in found[0].name:
            return found[0]
        if found:
            raise ValueError(f"it has {', '.join(path.name for path in found[:3])}, but no {SINGLE} or {INDEX}")
    for path in sorted(folder.glob("*")):
        if path.suffix in PICKLES:
            raise ValueError(f"{path.name} is a pickle, which can run code when opened; weights must be safetensors")
        if path.suffix == ".gguf":
            raise ValueError(f"{path.name} is GGUF; weights must be safetensors")
    raise ValueError(f"it has no {SINGLE} or {INDEX}; weights must be safetensors, since pickles are never opened")


def _listed(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    listed = read_object(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise ValueError(f"{index.name} has no weight_map")
    for name, file in listed.items():
        if not isinstance(file, str) or Path(file).name != file or not file.endswith(".safetensors"):
            raise ValueError(f"{index.name} puts {name} in {file!r}; that must be a safetensors file in this folder")
        if not (index.parent / file).is_file():
            raise ValueError(f"{name} is missing: {index.name} puts it in {file}, and there is no such file")
    return listed


def _damage(path: Path) -> str | None:
    """What safetensors does not say when it refuses a file: which tensor is at fault."""
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            return "is a Git LFS pointer; fetch the weights with `git lfs pull`"
        length = int.from_bytes(start, "little")
        held = path.stat().st_size - 8 - length
        if length > MOST_JSON_BYTES:
            return None
        if held < 0:
            return "is truncated, within its list of tensors"
        header = file.read(length)
    try:
        ends = sorted((entry["data_offsets"][1], name) for name, entry in json.loads(header).items() if name[0] != "_")
        return next((f"is truncated, and ends before {name} does" for end, name in ends if end > held), None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path.name} {_damage(path) or f'is no valid safetensors file: {error}'}") from None


class TensorFiles:
    """Each tensor is taken once, so those that remain are the ones that no layout has claimed."""

    def __init__(self, entry: Path) -> None:
        listed = _listed(entry) if entry.suffix == ".json" else {}
        self._files = {name: _opened(entry.parent / name) for name in sorted(set(listed.values())) or [entry.name]}
        self.names = {entry.name, *self._files}
        self.metadata: list[dict[str, str]] = [file.metadata() or {} for file in self._files.values()]
        self.remaining: dict[str, str] = {}
        self._warned: set[str] = set()
        for file_name, file in self._files.items():
            for name in file.keys():  # noqa: SIM118  (it is no dict)
                if self.remaining.setdefault(name, file_name) != file_name:
                    raise ValueError(f"{name} is in both {self.remaining[name]} and {file_name}")
        for name, file_name in listed.items():
            if name not in self.remaining:
                raise ValueError(f"{name} is missing from {file_name}, where {entry.name} puts it")

    def __contains__(self, name: str) -> bool:
        return name in self.remaining

    def layers_with(self, *parts: str) -> list[str]:
        names = (name.rpartition(".") for name in self.remaining)
        return list(dict.fromkeys(layer for layer, _, part in names if part in parts))

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty for a tensor that is missing."""
        return tuple(self._files[self.remaining[name]].get_slice(name).get_shape()) if name in self else ()

    def take(self, name: str, dtypes: Sequence[torch.dtype] = (), shape: Sequence[int | None] = ()) -> torch.Tensor:
        """A copy that owes nothing to the file. None in `shape` is any length but 0."""
        if name not in self.remaining:
            raise ValueError(f"{name} is missing")
        try:
            tensor: torch.Tensor = self._files[self.remaining.pop(name)].get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{name} cannot be read: {error}") from None
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
        if shape:
            check_shape(name, tensor, shape)
        return tensor.clone()

    def warn_once(self, name: str, trouble: str) -> None:
        """A checkpoint's layers tend to share their troubles."""
        if trouble not in self._warned:
            self._warned.add(trouble)
            warnings.warn(f"{name} {trouble}", stacklevel=2)


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int | None], because: str = "") -> None:
    pairs = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or not all(size > 0 if due is None else size == due for size, due in pairs):
        wanted = ", ".join("any" if due is None else str(due) for due in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; {because}it must be [{wanted}]")


def write_file(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(copies, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"{path.name} cannot be written: {error}") from None
    path.chmod(usual_mode)  # safetensors makes its files private


def _shards(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], metadata: dict[str, str]) -> None:
    """One shard at a time, so their count, and with it their names, are known only at the end."""
    sizes: list[dict[str, int]] = []
    for shard in _shards(tensors):
        write_file(folder / f"{len(sizes)}.part", shard, metadata)
        sizes.append({name: tensor.nbytes for name, tensor in shard.items()})
    count = len(sizes)
    files = [SINGLE] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for place, file in enumerate(files):
        (folder / f"{place}.part").rename(folder / file)
    if count > 1:
        listed = {name: file for file, names in zip(files, sizes, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sum(each.values()) for each in sizes)}, "weight_map": listed}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
