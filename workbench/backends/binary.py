"""Compiled kernels, and their cache on disk."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

from ..core import Machine
from ..core.home import home
from .marks import Mark

CACHE_VERSION = 3


@dataclass(frozen=True)
class Binary:
    code: bytes  # a cubin, or a shared library for the CPU
    name: str
    threads: int = 0
    dynamic_shared_bytes: int = 0
    static_shared_bytes: int = 0
    registers: int = 0
    spill_bytes: int = 0
    parameter_sizes: tuple[int, ...] = ()
    # Triton decides each tensor map's box and swizzle, and may split the box that it was given.
    boxes: tuple[tuple[tuple[int, ...], int], ...] = ()
    members: tuple[tuple[int, int], ...] = ()  # the offset and size of each that a launch's dicts name, in their order
    marks: tuple[Mark, ...] = ()  # of a marked build, by number


@dataclass(frozen=True)
class Listing:
    """A kernel at each stage of its compilation, in its compiler's words, with the places that they came from."""

    stages: dict[str, str]
    files: dict[str, str]  # the text of each, the kernel's own first, by a name that ends as the stages' do
    wrappers: frozenset[str] = frozenset()  # files of single instructions, whose callers say more


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def dump(cubin: bytes, *options: str, by: str = "cuobjdump") -> str:
    """Runs a tool that ships with Triton."""
    from .triton.private import tool_path

    tool = tool_path(by)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, *options, file.name], text=True, env=environment, stderr=subprocess.PIPE)


def disassembled(cubin: bytes, name: str) -> str:
    """One function's SASS, with labels for addresses, and the lines that it was compiled from."""
    whole = dump(cubin, "--print-code", "--print-line-info-inline", by="nvdisasm")
    return whole.partition(f"\n.text.{name}:\n")[2].partition("\n//-----")[0]


def usage(cubin: bytes, name: str, machine: Machine) -> tuple[int, int, int, tuple[int, ...]]:
    """Static shared bytes, registers, bytes of stack (where spills go), and the size of each parameter."""
    report = dump(cubin, "-res-usage", "-elf")
    counts = report.partition(f"Function {name}:")[2]
    registers, stack, shared = (int(re.findall(rf"{label}:(\d+)", counts)[0]) for label in ("REG", "STACK", "SHARED"))
    # From sm_90 on, the reported size includes what the driver reserves.
    shared = max(0, shared - machine.reserved_shared_bytes * (machine.binary_arch >= 90))
    section = report.partition(f"\n.nv.info.{name}\n")[2].partition("\n.")[0]
    found = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", section)
    sizes = {int(ordinal, 16): int(size, 16) for ordinal, size in found}
    return shared, registers, stack, tuple(sizes[ordinal] for ordinal in sorted(sizes))


def _path(key: str) -> Path:
    return home() / f"compiled-v{CACHE_VERSION}" / key


def load(key: str) -> Binary | None:
    """A missing or damaged entry is a miss."""
    try:
        checksum, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != hashlib.sha256(body).hexdigest().encode():
        return None
    header, _, code = body.partition(b"\n")
    facts = json.loads(header)
    facts["boxes"] = tuple((tuple(box), swizzle) for box, swizzle in facts["boxes"])
    facts["parameter_sizes"] = tuple(facts["parameter_sizes"])
    facts["members"] = tuple(map(tuple, facts["members"]))
    facts["marks"] = tuple(Mark(*each) for each in facts["marks"])
    return Binary(code, **facts)


def publish(key: str, binary: Binary) -> None:
    """Writes aside and renames, so that a reader sees a whole entry or none."""
    facts = asdict(binary)
    code = facts.pop("code")
    body = json.dumps(facts).encode() + b"\n" + code
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
            file.write(hashlib.sha256(body).hexdigest().encode() + b"\n" + body)
        os.replace(file.name, path)
    except OSError as error:
        warnings.warn(
            f"Compiled kernels cannot be cached in {path.parent} ({error.strerror}); "
            "set WORKBENCH_HOME to a writable folder.",
            stacklevel=1,
        )
