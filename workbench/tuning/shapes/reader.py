"""wb.read_shapes."""

import os
import re
from pathlib import Path
from typing import Any

from ...core import Problem
from ...core.errors import naming
from ...core.problem import check_size
from ..text_files import parse_json, read_text
from . import cells
from .models import read_model
from .tables import read_table
from .workload import Workload

MODEL_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".md")


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ImportError(f"{name!r} is no file, and a model's name needs: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # each HTTP client has its own
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{name!r} is no file, and the Hub gave no model of that name: {cause}") from error


def _located(source: object) -> Path:
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"source is {source!r}; it must be a path, or a model's name")
    path = Path(source).expanduser()
    named = isinstance(source, str) and MODEL_NAME.fullmatch(source) and path.suffix.lower() not in FILE_SUFFIXES
    if named and not path.exists():
        return _downloaded(str(source))
    return path / "config.json" if path.is_dir() else path


def _read_vllm_table(name: str, table: dict[str, Any]) -> Workload:
    """Its keys are M, and its name has the rest. Its configurations are for vLLM's own kernel, and are not used."""
    if not (sizes := re.match(r"N=(\d+),K=(\d+),", name)):
        raise ValueError("its keys look like M in one of vLLM's tables, but its name does not start with N=...,K=...,")
    element, blocks = "int8" if "int8" in name else "e4m3", re.search(r"block_shape=\[(\d+), ?(\d+)\]", name)
    formats = (f"{element}/g{blocks[2]}", f"{element}/{blocks[1]}x{blocks[2]}") if blocks else (f"{element}/row",)
    return Workload(Problem(cells.size("M", key), int(sizes[1]), int(sizes[2]), *formats) for key in table)


def _read(path: Path, has_m: bool, tensor_parallel: int, fused: bool, lm_head: bool) -> Workload:
    text = read_text(path)
    given = parse_json(text) if text.lstrip().startswith("{") or path.suffix.lower() == ".json" else None
    if not isinstance(given, dict | None):
        raise ValueError("its JSON is no object, as a model's configuration is")
    if given is not None and not (given and all(key.isdigit() for key in given)):
        return read_model(given, tensor_parallel, fused, lm_head)
    if (tensor_parallel, fused, lm_head) != (1, True, True):
        raise ValueError("it lists shapes, and tensor_parallel, fused and lm_head go with a model's configuration")
    return read_table(text, not has_m) if given is None else _read_vllm_table(path.name, given)


def read_shapes(
    source: str | os.PathLike[str],
    *,
    m: Any = None,
    x: str | None = None,
    weight: str | None = None,
    device: str | None = None,
    tensor_parallel: int = 1,
    fused: bool = True,
    lm_head: bool = True,
) -> Workload:
    """The distinct problems of a model, a table of shapes or a TunableOp file, as a list.

    A model is a `config.json`, its folder, or its name on Hugging Face. `m`, `x`, `weight` and `device` replace what
    the source says. `m` is a number, a list, or a range, of which the ends and the powers of two are taken.
    """
    path, parts = _located(source), check_size("tensor_parallel", tensor_parallel)
    with naming(source):
        if not (found := _read(path, m is not None, parts, fused, lm_head)):
            raise ValueError("it holds no shapes")
    changes = {"x": x, "weight": weight, "device": device}
    return found.varied(m, **{name: value for name, value in changes.items() if value is not None})
