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
from .. import marks
from ..binary import Binary, Listing, digest, disassembled, usage

PROBE = b"""
template <int Place, class Kernel> struct Parameter;
template <class First, class... Rest> struct Parameter<0, void(First, Rest...)> { using Type = First; };
template <int Place, class First, class... Rest>
struct Parameter<Place, void(First, Rest...)> : Parameter<Place - 1, void(Rest...)> {};
template <int...> __global__ void layout_probe() {}
"""
PTX_VERSION = "8.7"  # the first that knows sm_120
MARK = re.compile(r'(?<=[;{}])\s*WB_MARK\((?:"[^"\\]*",?\s*)+\);')  # as a statement of its own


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
def _code_digest(function: CudaFunction, marked: bool) -> str:
    # Rewording a comment, or adding a mark, should not make a kernel's measurements stale.
    strings_or_comments = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*')
    code = [strings_or_comments.sub(r"\1", text) for text in _sources(function).values()]
    return digest(
        function.name, [(text if marked else MARK.sub("", text)).split() for text in code], *[marked] * marked
    )


def _options(launch: Launch, machine: Machine) -> list[str]:
    macros = [
        f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in launch.constants.items()
    ]
    return ["-std=c++17", f"-arch=sm_{machine.arch}{'a' * (machine.arch == 90)}", *macros]


def _toolkit_headers(function: CudaFunction) -> list[str]:
    """For such as <cuda_bf16.h>, which the package's own kernels do without."""
    return [f"-I{folder}"] if function.text and (folder := find_nvidia_header_directory("cudart")) else []


def _paths(struct: dict[str, Any]) -> list[str]:
    return [
        path
        for name, member in struct.items()
        for path in ([f"{name}.{inner}" for inner in _paths(member)] if isinstance(member, dict) else [name])
    ]


def _members(launch: Launch) -> list[tuple[int, str]]:
    """Those that its dicts name, each after the place of its parameter."""
    return [(place, path) for place, each in enumerate(launch.args) if isinstance(each, dict) for path in _paths(each)]


def _layout_probe(launch: Launch) -> bytes:
    """A name whose mangled form lists the members' offsets and sizes. So the compiler matches them, not a person."""
    found = [
        f"((Parameter<{place}, decltype({launch.function.name})>::Type*)0)->{path}" for place, path in _members(launch)
    ]
    return f"layout_probe<{', '.join(f'int(__INTADDR__(&{each})), int(sizeof({each}))' for each in found)}>".encode()


def identity(launch: Launch, machine: Machine) -> str:
    code = _code_digest(launch.function, launch.marked), _options(launch, machine)
    return digest(*code, launch.threads, launch.shared_bytes, *_members(launch))


@cache
def version() -> str:
    return "NVRTC {}.{}".format(*_checked(nvrtc.nvrtcVersion()))


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _output(program: Any, size_of: Any, fetch: Any) -> bytes:
    output = bytearray(*_checked(size_of(program)))
    _checked(fetch(program, output))
    return bytes(output)


def _compile(launch: Launch, machine: Machine, *more: str) -> tuple[bytes, str, list[int]]:
    """The cubin, the PTX, and the offset and size of each member."""
    function: CudaFunction = launch.function
    names, texts = zip(*((name.encode(), text.encode()) for name, text in _sources(function).items()), strict=True)
    probe, members = _layout_probe(launch) if _members(launch) else b"", []
    main = texts[0] + PROBE if probe else texts[0]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(main, names[0], len(names) - 1, texts[1:], names[1:]))
    try:
        if probe:
            _checked(nvrtc.nvrtcAddNameExpression(program, probe))
        mark = "-DWB_MARK(...)=" + (f'asm volatile("{marks.COMMENT}" #__VA_ARGS__)' if launch.marked else "")
        options = [each.encode() for each in (*_options(launch, machine), *_toolkit_headers(function), mark, *more)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(log.decode(errors="replace").strip("\0\n"))
        cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(errors="replace").rstrip("\0")
        if probe:
            members = [*map(int, re.findall(rb"Li(\d+)E", *_checked(nvrtc.nvrtcGetLoweredName(program, probe))))]
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if b".text.%b\0" % function.name.encode() not in cubin:
        raise CompileError(f'there is no kernel named {function.name}; declare it extern "C" __global__')
    return cubin, ptx, members


def assembled(ptx: str, machine: Machine) -> bytes:
    """NVRTC takes no PTX, and nvJitLink ignores `setmaxnreg`. So this is by Triton's ptxas, which may be older."""
    from ..triton import private

    older = re.sub(r"^\.version .*", f".version {PTX_VERSION}", ptx, count=1, flags=re.MULTILINE)
    return private.assembled(older, {}, machine.binary_arch)


def build(launch: Launch, machine: Machine) -> Binary:
    (cubin, ptx, members), name = _compile(launch, machine), launch.function.name
    ptx, found = marks.instrumented(ptx, name) if launch.marked else (ptx, ())
    cubin = assembled(ptx, machine) if found or machine.card_arch else cubin
    threads, used = math.prod(launch.block), usage(cubin, name, machine)
    return Binary(
        cubin,
        name,
        threads,
        launch.shared_bytes,
        *used,
        members=tuple(zip(members[::2], members[1::2], strict=True)),
        marks=found,
    )


def listing(launch: Launch, machine: Machine) -> Listing:
    function: CudaFunction = launch.function
    cubin, ptx, _ = _compile(launch, machine, "-lineinfo")
    wrappers = {path.name for folder in function.include if folder.name == "ptx" for path in folder.iterdir()}
    stages = {"ptx": ptx, "sass": disassembled(cubin, function.name)}
    return Listing(stages, _sources(function), frozenset({*wrappers, *dict(function.generated)}))


def driver_args(launch: Launch, binary: Binary) -> list[Any]:
    return list(launch.args)
