"""The shapes in other tuners' files: PyTorch's TunableOp, and the tables of vLLM and SGLang."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from ..core import Problem
from ..core.errors import naming
from ..core.files import keyword
from . import cells
from .rows import Row
from .workload import Workload

TUNABLE_OP = re.compile(r"(\w+?)TunableOp_(\S+)_[ntc]{2}", re.IGNORECASE)
SIGNATURE = re.compile(r"([ntc])([ntc])_(\d+)_(\d+)_(\d+)(?:_b_(\d+))?(_\S*)?", re.IGNORECASE)
TUNABLE_TYPES = re.compile(r"float8_e[45]m[23](?:fn)?(?:uz)?|[^_]+")
# The elements of x and of the weight.
VLLM_DTYPES = {
    "fp8_w8a8": ("e4m3", "e4m3"),
    "int8_w8a8": ("int8", "int8"),
    "fp8_w8a16": ("bf16", "e4m3"),
    "int8_w8a16": ("bf16", "int8"),
    "int4_w4a16": ("bf16", "int4"),
}


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def tunable_op_place(row: Row) -> int | None:
    return next((place for place, cell in enumerate(_filled(row)[:-1][:2]) if TUNABLE_OP.fullmatch(cell)), None)


def _tunable_problem(op: str, signature: str) -> Problem | None:
    """None for a dtype that has no format here. BLAS is column-major, so the weight comes first throughout."""
    named, sizes = TUNABLE_OP.fullmatch(op), SIGNATURE.fullmatch(signature)
    if not named or not sizes:
        raise ValueError(f"{op[:60]!r} and {signature[:60]!r} are no TunableOp, such as GemmTunableOp_Half_TN,tn_8_4_2")
    types = [cells.SPELLINGS.get(name, name) for name in TUNABLE_TYPES.findall(named[2].lower())]
    if not all(name in (*cells.DTYPES, "tf32") for name in types):
        return None
    rest = (sizes[7] or "").lower()
    weight, x, out = types if len(types) == 3 else (types[0], types[0], "")
    if len(types) == 3 and "_rw_1" not in rest:
        weight, x = (name.replace("/row", "/tensor") for name in (weight, x))
    n, m, k, batch = (int(size or 1) for size in sizes.groups()[2:6])
    bias = "bias" in named[1].lower() or ("_bias_" in rest and "_bias_none" not in rest)
    out = out if out in ("bf16", "fp16", "fp32") else ""
    return Problem(m, n, k, x, weight, batch=batch, out=out, layout=(sizes[2] + sizes[1]).lower(), bias=bias)


def read_tunable_ops(rows: Iterable[Row], place: int) -> Workload:
    """`rows` are all of the file's. Those before the first op are its title and its validators."""
    found, skipped = Workload(), list[str]()
    for row in rows:
        op, signature = [*_filled(row), "", "", ""][place : place + 2]
        is_title = not (found or skipped or SIGNATURE.fullmatch(signature)) and "tunableop_" not in op.lower()
        if is_title or row.is_remark or "validator" in map(keyword, _filled(row)[:2]):
            continue
        with naming(row.place):
            if problem := _tunable_problem(op, signature):
                found.add(problem)
            else:
                skipped.append(f"{row.place}, {op}")
    if skipped:
        warnings.warn(f"{len(skipped)} lines are left out, for a dtype with no format: {skipped[0]}", stacklevel=5)
    return found


def is_vllm_table(table: dict[str, Any]) -> bool:
    return "model_type" not in table and any(key.isdigit() for key in table)


def _vllm_formats(dtype: str, blocks: re.Match[str] | None) -> tuple[str, str]:
    if dtype not in VLLM_DTYPES:
        return (name := cells.number_format("the dtype in its name", dtype)), name
    x, weight = VLLM_DTYPES[dtype]
    rows, cols = map(int, blocks.groups()) if blocks else (0, 0)
    if x != "bf16":
        x += f"/g{cols}" if cols else "/row"
    return x, weight + (f"/{rows or 1}x{cols}" if cols else "/row")


def read_vllm_table(name: str, table: dict[str, Any]) -> Workload:
    """Its keys are M, and its name has the rest. Its configurations are for another kernel, and are not used."""
    if re.search(r"\bE=\d+,", name):
        raise ValueError("it is a table for fused experts, whose name gives no K; read the model's config.json instead")
    sizes, dtype = re.search(r"\bN=(\d+),K=(\d+),", name), re.search(r"dtype=(?:torch\.)?(\w+)", name)
    if not (sizes and dtype):
        raise ValueError("its keys look like M in one of vLLM's tables, but its name lacks N=...,K=..., or dtype=...")
    formats = _vllm_formats(dtype[1], re.search(r"block_shape=\[(\d+), ?(\d+)\]", name))
    counts = (cells.size("M", key) for key, config in table.items() if isinstance(config, dict))
    return Workload(Problem(m, int(sizes[1]), int(sizes[2]), *formats) for m in counts)
