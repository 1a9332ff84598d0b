"""CUDA source to cubin, with NVRTC. It needs no GPU.

RawKernel's own compile step is not used: it targets sm_90, which lacks wgmma, and flushes denormals.
"""

import math
import re
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from ...core import CompileError, CudaFunction, Launch, Machine
from ..binary import Binary, digest, usage


@cache
def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@cache
def _sources(function: CudaFunction) -> dict[str, str]:
    """The text of the kernel's file and of all that it includes, by name."""
    found = {function.path.name: function.text or _read(function.path), **dict(function.generated)}
    pending = list(found.values())
    for text in pending:
        for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
            paths = [folder / name for folder in (function.path.parent, *function.include) if (folder / name).exists()]
            if name not in found and paths:
                found[name] = _read(paths[0])
                pending.append(found[name])
    return found


@cache
def _code_digest(function: CudaFunction) -> str:
    # Rewording a comment should not make a kernel's measurements stale.
    strings_or_comments = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*')
    code = [strings_or_comments.sub(r"\1", text).split() for text in _sources(function).values()]
    return digest(function.name, code)


def _options(launch: Launch, machine: Machine) -> list[str]:
    macros = [
        f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in launch.constants.items()
    ]
    return ["-std=c++17", f"-arch=sm_{machine.arch}{'a' * (machine.arch == 90)}", *macros]


def _toolkit_headers(function: CudaFunction) -> list[str]:
    """For such as <cuda_bf16.h>, which the package's own kernels do without."""
    return [f"-I{folder}"] if function.text and (folder := find_nvidia_header_directory("cudart")) else []


def identity(launch: Launch, machine: Machine) -> str:
    return digest(_code_digest(launch.function), _options(launch, machine), launch.threads, launch.shared_bytes)


@cache
def version() -> str:
    return "NVRTC {}.{}".format(*_checked(nvrtc.nvrtcVersion()))


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def build(launch: Launch, machine: Machine) -> Binary:
    function: CudaFunction = launch.function
    names, texts = zip(*((name.encode(), text.encode()) for name, text in _sources(function).items()), strict=True)
    (program,) = _checked(nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:]))
    try:
        options = [option.encode() for option in (*_options(launch, machine), *_toolkit_headers(function))]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise CompileError(log.decode(errors="replace").strip("\0\n"))
        output = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, output))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cubin = bytes(output)
    if b".text.%b\0" % function.name.encode() not in cubin:
        raise CompileError(f'there is no kernel named {function.name}; declare it extern "C" __global__')
    threads = math.prod(launch.block)
    return Binary(cubin, function.name, threads, launch.shared_bytes, *usage(cubin, function.name, machine))


def driver_args(launch: Launch, binary: Binary) -> list[Any]:
    return list(launch.args)
