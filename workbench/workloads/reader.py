"""wb.read_shapes."""

import os
import re
from pathlib import Path
from typing import Any

from ..core.errors import naming
from ..core.files import decoded, parse_json, read_bytes
from ..core.problem import check_size
from .models import read_model
from .other_tuners import is_vllm_table, read_vllm_table
from .tables import read_table, read_workbook
from .workload import Workload

MODEL_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".md", ".xlsx", ".xlsm", ".xls", ".ods")
ZIP, ARCHIVES = b"PK\x03\x04", (b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
JSON_START = re.compile(r"\s*(```\w*\s*)?\{")


def _downloaded(name: str) -> Path:
    from huggingface_hub import hf_hub_download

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


def _read(path: Path, has_m: bool, tensor_parallel: int, fused: bool, lm_head: bool) -> Workload:
    data = read_bytes(path)
    if data.startswith(ARCHIVES):
        raise ValueError("it is an archive, or a workbook in an old format; save it as .xlsx, CSV or JSON")
    text = "" if data.startswith(ZIP) else decoded(data)
    given = parse_json(text) if path.suffix.lower() == ".json" or JSON_START.match(text) else None
    if not isinstance(given, dict | None):
        raise ValueError("its JSON is no object, as a model's configuration is")
    if given is not None and not is_vllm_table(given):
        return read_model(given, tensor_parallel, fused, lm_head)
    if (tensor_parallel, fused, lm_head) != (1, True, True):
        raise ValueError("it lists shapes, and tensor_parallel, fused and lm_head go with a model's configuration")
    if given is not None:
        return read_vllm_table(path.name, given)
    return read_workbook(data, not has_m) if data.startswith(ZIP) else read_table(text, not has_m)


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
    """The distinct problems of a model, a table or workbook of shapes, or a TunableOp file, as a list.

    A model is a `config.json`, its folder, or its name on Hugging Face. `m`, `x`, `weight` and `device` replace what
    the source says. `m` is a number, a list, or a range, of which the ends and the powers of two are taken. Of a model
    it takes one of `tensor_parallel` parts, with q, k and v as one product if `fused`, and with its `lm_head` or not.
    """
    path, parts = _located(source), check_size("tensor_parallel", tensor_parallel)
    with naming(source):
        if not (found := _read(path, m is not None, parts, fused, lm_head)):
            raise ValueError("it holds no shapes")
    changes = {"x": x, "weight": weight, "device": device}
    return found.varied(m, **{name: value for name, value in changes.items() if value is not None})
