"""C++ source to a shared library, with the machine's own compiler."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
import warnings
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ...core import CompileError, CppFunction, Launch, Machine
from ...core.errors import gist
from .. import binary
from ..binary import Binary, Listing, digest

OPTIONS: tuple[str, ...] = ("-std=c++17", "-O3", "-fPIC", "-shared", "-fopenmp", "-fno-exceptions", "-fno-math-errno")
# The second lets loops with a choice in them vectorize; neither changes a result.
OPTIONS += ("-fno-strict-aliasing", "-fno-trapping-math")
PROBE = '#include <omp.h>\nextern "C" int probe() { return omp_get_num_procs(); }\n'
PROBE_AGAIN_SECONDS = 2.0  # after a failure, whose cause may pass, as a full disk does
ADVICE = (
    "Install g++ 9 or later (`apt install g++`, `dnf install gcc-c++` or `conda install -c conda-forge cxx-compiler`), "
    "or name one in CXX. Until then, PyTorch does the work, more slowly."
)


def _command() -> tuple[str, ...]:
    """g++ first: it uses torch's own OpenMP runtime, and so its threads."""
    return tuple(shlex.split(os.environ.get("CXX", ""))) or (shutil.which("g++") or "c++",)


def _run(command: tuple[str, ...], *arguments: str, text: str = "") -> str:
    try:
        done = subprocess.run([*command, *arguments], input=text, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"{command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(done.stderr.strip() or f"{command[0]} exited with code {done.returncode}")
    return done.stdout


def _library(command: tuple[str, ...], source: str, flags: tuple[str, ...]) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.so"
            _run(command, *OPTIONS, *flags, "-x", "c++", "-", "-o", str(path), text=source)
            return path.read_bytes()
    except OSError as error:
        raise CompileError(f"its output cannot be written: {error}") from None


@cache
def _version(command: tuple[str, ...]) -> str:
    return _run(command, "--version").partition("\n")[0]


def _probe(command: tuple[str, ...]) -> str:
    try:
        if not binary.load(key := digest(PROBE, command, _version(command))):
            binary.publish(key, Binary(_library(command, PROBE, ()), "probe"))
    except CompileError as error:
        return f"The CPU kernels need a C++ compiler with OpenMP ({gist(str(error))}). {ADVICE}"
    return ""


_lacks: dict[tuple[str, ...], tuple[str, float]] = {}  # with the time of each probe


def lack() -> str:
    """Why nothing can be compiled here; empty if it can. The reason is also a warning, once."""
    before, probed_at = _lacks.get(command := _command(), (None, 0.0))
    if before is None or (before and time.monotonic() > probed_at + PROBE_AGAIN_SECONDS):
        _lacks[command] = _probe(command), time.monotonic()
        if _lacks[command][0] and not before:
            warnings.warn(_lacks[command][0], stacklevel=1)
    return _lacks[command][0]


@lru_cache(maxsize=1024)
def _code_digest(function: CppFunction) -> str:
    return digest(function, OPTIONS)


def identity(launch: Launch, machine: Machine) -> str:
    return digest(_code_digest(launch.function), machine.name, machine.extensions)


def version() -> str:
    return f"{_command()} {_version(_command())}"


def build(launch: Launch, machine: Machine) -> Binary:
    function: CppFunction = launch.function
    is_clang = "clang" in _version(_command())  # it rejects the switches for GCC's passes
    flags = tuple(flag for flag in function.flags if not (is_clang and flag.startswith("-fno-tree-")))
    return Binary(_library(_command(), function.source, flags), function.name)


def listing(launch: Launch, machine: Machine) -> Listing:
    return Listing({}, {f"{launch.function.name}.cpp": launch.function.source})


def driver_args(launch: Launch, binary: Binary) -> list[Any]:
    return list(launch.args)
