"""All that the package uses of Triton's private API. tests/backends/test_private_api.py holds each to its promise."""

import ast
import inspect
import json
import linecache
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.errors import CompilationError
from triton.language.semantic import TritonSemantic
from triton.runtime import Autotuner, interpreter
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from ...core import CompileError, Machine
from ...formats import STORAGE_NAMES
from ..binary import digest
from ..marks import COMMENT
from ..reach import named_by

TYPES = STORAGE_NAMES | {
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
TORCH_TYPES = {name: dtype for dtype, name in TYPES.items()}
SWIZZLE_BYTES = (0, 32, 64, 128)  # by the driver's code for them
OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
FIXED_OPTIONS = {"enable_fp_fusion": True}  # Triton's own default depends on its version, and it changes last bits
JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
STATUS_OF = {OutOfResources: "out_of_resources", CompilationError: "compile_error", PTXASError: "compile_error"}


# Reading a function


class Parameter(NamedTuple):
    name: str
    is_constant: bool
    specialize: bool
    default: Any


@lru_cache(maxsize=256)
def _parameters(found: tuple[Any, ...]) -> list[Parameter]:
    return [Parameter(each.name, each.is_constexpr, not each.do_not_specialize, each.default) for each in found]


def parameters(function: Any) -> list[Parameter]:
    return _parameters(tuple(function.params))


def wrapped_by(decorated: Any) -> Any:
    return decorated.fn


def is_plain_jit(value: Any) -> bool:
    """And no decorator around one."""
    return inspect.isfunction(value.fn)


def is_autotuned(value: Any) -> bool:
    return isinstance(value, Autotuner)


def is_gluon(function: Any) -> bool:
    return bool(function.is_gluon())


def source_of(function: Any) -> str:
    return str(function.src)


def _jit_again(kind: type, function: FunctionType, text: str, scope: dict[str, Any], options: dict[str, Any]) -> Any:
    """Triton reads a function's text from its file, so the text poses as one."""
    file = f"<{function.__name__} {digest(text)[:8]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    function.__code__ = function.__code__.replace(co_filename=file)
    function.__globals__.update(scope)
    return kind(function, **options)


def reduced(value: Any) -> tuple[Any, ...]:
    """For pickle. A function from a cell goes whole."""
    function, module = value.fn, sys.modules.get(value.fn.__module__)
    if function.__module__ != "__main__" and getattr(module, function.__name__, None) is value:
        return getattr, (module, function.__name__)
    # Triton looks up the names in annotations too, which the bytecode does not mention.
    nodes = [node for arg in ast.walk(value.parse()) if isinstance(arg, ast.arg) for node in ast.walk(arg)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)} & function.__globals__.keys()
    scope = {name: function.__globals__[name] for name in sorted(names)}
    text = "\n" * (value.starting_line_number - 1) + "".join(value.raw_src)
    return _jit_again, (type(value), function, text, scope, {name: getattr(value, name) for name in JIT_OPTIONS})


# Compiling with no GPU


class Request(NamedTuple):
    """What is compiled for one launch."""

    function: Any
    signature: dict[str, Any]
    constants: dict[Any, Any]
    hints: dict[Any, Any]
    options: dict[str, Any]


class Compiled(NamedTuple):
    cubin: bytes
    name: str
    threads: int
    shared_bytes: int
    scratch_bytes: int
    boxes: tuple[tuple[tuple[int, ...], int], ...]  # of each tensor map, with its swizzle
    stages: dict[str, str]


def tool_path(name: str) -> Path:
    return Path(getattr(triton.knobs.nvidia, name).path)


def load_driver() -> None:
    triton.runtime.driver.active.get_current_target()


@cache
def shared_layout(box: tuple[int, ...], dtype: torch.dtype) -> str:
    from triton.experimental.gluon.language import NVMMASharedLayout

    return repr(NVMMASharedLayout.get_default_for(list(box), tl.dtype(TYPES[dtype])))


def _forget_key(function: Any) -> None:
    """Triton works a function's key out once, and would find the old cubin after a helper or constant has changed."""
    function.hash = None
    for each in named_by(function.fn):
        if isinstance(each, triton.JITFunction) and each is not function:
            _forget_key(each)


def _explained(error: BaseException, kernel: Any) -> str:
    """The cause and its line first. Triton ends with them, and wraps them in an error for each caller."""
    chain: list[Any] = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    placed = [each for each in chain if getattr(each, "src", None) and hasattr(each.node, "lineno")]
    if not placed:
        return str(chain[-1]).strip() or repr(chain[-1])
    cause = getattr(chain[-1], "error_message", None) or f"{type(chain[-1]).__name__}: {chain[-1]}"
    cause = re.sub(r"^(\w+)\((['\"])(.*)\2\)$", r"\1: \3", cause.strip())
    inner, number = placed[-1].src, placed[-1].node.lineno
    where = f"line {number} of {inner.partition('(')[0].split()[-1]}"
    if inner == kernel.src:
        decorators = len(kernel.raw_src) - len(inner.splitlines())
        where = f"line {kernel.starting_line_number + decorators + number - 1}"
    first, _, more = cause.partition("\n")
    return f"{first}, on {where}: {inner.splitlines()[number - 1].strip()}\n{more}".strip()


def compile_for(request: Request, arch: int) -> Compiled:
    _forget_key(request.function)
    if gluon := is_gluon(request.function):
        from triton.experimental.gluon._runtime import GluonASTSource
    source = (GluonASTSource if gluon else ASTSource)(*request[:4])
    try:
        made = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=FIXED_OPTIONS | request.options)
    except Exception as error:
        raise CompileError(_explained(error, request.function)) from error
    facts = made.metadata
    boxes = tuple((tuple(box["block_size"]), SWIZZLE_BYTES[box["swizzle"]]) for box in facts.tensordesc_meta or ())
    sizes, stages = (32 * facts.num_warps, facts.shared, facts.global_scratch_size), ("ttgir", "ptx")
    return Compiled(made.asm["cubin"], facts.name, *sizes, boxes, {stage: made.asm[stage] for stage in stages})


@contextmanager
def afresh() -> Iterator[None]:
    """Apart from Triton's cache, whose entry may name another file that once had the same text."""
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


def assembled(ptx: str, options: dict[str, Any], arch: int) -> bytes:
    """By Triton's own ptxas, with its options."""
    backend = triton.compiler.make_backend(GPUTarget("cuda", arch, 32))
    try:
        return bytes(backend.make_cubin(ptx, {}, backend.parse_options(FIXED_OPTIONS | options), arch))
    except PTXASError as error:
        raise CompileError(str(error)) from error


# Marks

_is_marking = ContextVar("is_marking", default=False)


def mark(phase: str, role: str = "", _semantic: Any = None) -> None:
    """In a Triton kernel: for `wb.timeline`, this warp is in `phase` from here on. In any other build it is nothing.

    `role` names the warp's track, and need be given only once.
    """
    if _semantic is not None and _is_marking.get():
        words = json.dumps([getattr(each, "value", each) for each in (phase, role)])[1:-1]
        builder = _semantic.builder
        builder.create_inline_asm(COMMENT + words.replace("$", "$$"), "=r", [], [builder.get_int32_ty()], False, 1)


def add_by_tma(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    """In Gluon: as `tma.async_copy_shared_to_global`, but it adds to what is there."""
    places = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, places, source.handle)


def target_arch(_semantic: Any = None) -> tl.constexpr:
    """In a kernel: the chip that it is compiled for, or 0 in the interpreter. `tl.target_info` gives the card's."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) if _semantic else 0)


for _builtin in (mark, add_by_tma, target_arch):
    vars(_builtin)[tl.core.TRITON_BUILTIN] = True


@contextmanager
def marking() -> Iterator[None]:
    token = _is_marking.set(True)
    try:
        with afresh():  # Triton's key would be that of the plain build
            yield
    finally:
        _is_marking.reset(token)


# Steering the launches that someone else's Python makes. These go through Triton's own JIT, as their author's would


def knobs_of(reached: Sequence[Any]) -> set[str]:
    """Those that can be forced on the Triton functions among these."""
    functions = [each for each in reached if isinstance(each, triton.JITFunction)]
    constants = {param.name for function in functions for param in function.params if param.is_constexpr}
    tuned = {knob for configs in autotuned_among(reached) for config in configs for knob in config}
    return constants | tuned | set(OPTIONS if functions else ())


def autotuned_among(reached: Sequence[Any]) -> list[list[dict[str, Any]]]:
    """The configurations of each `triton.autotune`."""
    return [[config.all_kwargs() for config in each.configs] for each in reached if isinstance(each, Autotuner)]


@contextmanager
def forcing(knobs: Mapping[str, int]) -> Iterator[None]:
    """Every launch that has one of these knobs gets this value, and `triton.autotune` times nothing."""
    plain_run = triton.JITFunction.run

    def those_of(function: Any) -> dict[str, int]:
        return {knob: value for knob, value in knobs.items() if knob in function.arg_names or knob in OPTIONS}

    def run_tuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        forced = those_of(tuner)
        closest = max(tuner.configs, key=lambda each: sum(each.all_kwargs().get(k) == v for k, v in forced.items()))
        kwargs |= closest.all_kwargs() | forced
        if closest.pre_hook:
            closest.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
        return tuner.fn.run(*args, **kwargs)

    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        forced = those_of(function)
        args = tuple(forced.pop(name, value) for name, value in zip(function.arg_names, args, strict=False))
        return plain_run(function, *args, **kwargs | forced)

    with patch.object(Autotuner, "run", run_tuned), patch.object(triton.JITFunction, "run", run):
        yield


def absent_card(arch: int) -> Any:
    """A driver that is enough to compile with."""
    target = GPUTarget("cuda", arch, 32)
    return SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )


def requests_of(call: Callable[[], object], absent: Machine | None) -> list[Request]:
    """Runs the call with its Triton launches noted and left out. `absent` stands in for a card."""
    requests: list[Request] = []
    plain_run = triton.JITFunction.run

    def note(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        options = json.loads(compile["specialization_data"])["options"]
        facts = compile["signature"], compile["constants"], compile["configs"][0]
        requests.append(Request(fn.jit_function, *facts, {name: _tupled(value) for name, value in options.items()}))
        return True  # neither compile nor launch

    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        with patch.object(function, "device_caches", defaultdict(function.create_binder)):  # as if for the first time
            return plain_run(function, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "run", run))
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.jit_cache_hook = note
        if absent:
            stack.enter_context(patch.object(triton.runtime.driver, "_active", absent_card(absent.arch)))
        call()
    return requests


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


# The interpreter, which needs patches for bf16, FP8 and current numpy

Patch = tuple[Any, str, Callable[..., Any]]  # an owner, its attribute, and what is called in place of that


class NotInterpretable(Exception):
    """The interpreter lacks something that the kernel uses, such as inline assembly."""


def _convert_float(_plain: Any, data: Any, source: Any, target: Any, rounding: Any) -> Any:
    """As the card does it: to the nearest even, and FP8 saturates."""
    values = torch.tensor(np.array(data).reshape(-1).view(np.uint8)).view(TORCH_TYPES[source.name]).float()
    largest = torch.finfo(TORCH_TYPES[target.name]).max if target.is_fp8() else torch.inf
    converted = values.clamp(-largest, largest).to(TORCH_TYPES[target.name])
    return converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))


def _dot(plain: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    if not (a.dtype.scalar.is_int() or a.dtype.scalar.is_fp64()):
        a, b = (builder.create_fp_to_fp(value, tl.float32, None) for value in (a, b))
    return plain(builder, a, b, *rest)


def _cast(plain: Any, builder: Any, value: Any, target: Any) -> Any:
    """numpy holds bf16 as integers, and only the way through fp32 knows that."""
    kinds = value.dtype.scalar, target.scalar
    through_fp32 = tl.bfloat16 in kinds and tl.float32 not in kinds
    return plain(builder, plain(builder, value, tl.float32) if through_fp32 else value, target)


def _arithmetic(plain: Any, builder: Any, *operands_and_op: Any) -> Any:
    *operands, op = operands_and_op
    if op is np.where or operands[0].dtype.scalar != tl.bfloat16:
        return plain(builder, *operands, op)
    result = plain(builder, *(builder.cast_impl(each, tl.float32) for each in operands), op)
    return result if result.data.dtype == bool else builder.cast_impl(result, tl.bfloat16)


def _argument(plain: Any, value: Any) -> Any:
    """A kernel's float is fp32. Left as Python's, it would take the type of whatever it meets."""
    if not isinstance(value, float):
        return plain(value)
    return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)


def _patch_tensor(plain: Any, tensor_class: Any, scope: Any) -> None:
    plain(tensor_class, scope)
    scope.set_attr(tensor_class, "__index__", lambda scalar: scalar.handle.data.item())


def _call_device_function(_plain: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _run(_plain: Any, function: Any, *args: Any, **kwargs: Any) -> None:
    library = interpreter._patch_lang(tl.cdiv.fn)  # Triton's own functions reach the builtins by another module
    try:
        interpreter.InterpretedFunction(function.fn).run(*args, **kwargs)
    except InterpreterError as error:
        raise NotInterpretable(str(error)) from error
    finally:
        library.restore()


def _skip(*_: Any) -> None:
    pass


def _remembering(key: Callable[..., Any]) -> Callable[..., Any]:
    found: dict[Any, Any] = {}

    def replacement(plain: Any, *args: Any) -> Any:
        if (name := key(*args)) not in found:
            found[name] = plain(*args)
        return found[name]

    return replacement


def _speed_ups() -> list[Patch]:
    """They save time, and change no result."""
    return [
        # It repeats each integer operation in 64 bits, for an assertion that the interpreter never makes.
        (TritonSemantic, "binary_op_sanitize_overflow_impl", _skip),
        # Each operation would build the same few types anew.
        (interpreter, "_get_np_dtype", _remembering(lambda kind: kind.name)),
        (tl.block_type, "to_ir", _remembering(lambda kind, _: kind.name)),
        (tl.block_type, "with_element_ty", _remembering(lambda kind, element: (kind.name, element.name))),
    ]


def _over(plain: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: replacement(plain, *args, **kwargs)


@contextmanager
def interpreting() -> Iterator[None]:
    """Within it, every Triton launch of this process is interpreted."""
    builder = interpreter.InterpreterBuilder
    patches: list[Patch] = [
        (interpreter, "_convert_float", _convert_float),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (interpreter, "_implicit_cvt", _argument),
        (builder, "create_dot", _dot),
        (builder, "cast_impl", _cast),
        *((builder, f"{arity}_op", _arithmetic) for arity in ("unary", "binary", "ternary")),
        (triton.JITFunction, "__call__", _call_device_function),
        (triton.JITFunction, "run", _run),
        *(each for each in _speed_ups() if hasattr(*each[:2])),
    ]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, replacement in patches:
            if not hasattr(owner, name):
                raise NotInterpretable(f"the interpreter of Triton {triton.__version__} has no {name} to patch")
            stack.enter_context(patch.object(owner, name, _over(getattr(owner, name), replacement)))
        yield
