"""Runs Triton kernels on CPU tensors, in Triton's interpreter. That says whether they are right, and nothing of speed.

The interpreter is switched on for one call at a time, so the same process can also compile. It needs mending for
bf16, FP8 and current numpy. The mends lean on Triton's private names, so nothing but a check may depend on them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.tools.tensor_descriptor import TensorDescriptor

from ..core import Launch, TensorMap
from .triton_compiler import TYPES

TORCH_TYPES = {name: dtype for dtype, name in TYPES.items()}

Mend = tuple[Any, str, Callable[..., Any]]  # an owner, its attribute, and what is called in place of that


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

    def mend(plain: Any, *args: Any) -> Any:
        if (name := key(*args)) not in found:
            found[name] = plain(*args)
        return found[name]

    return mend


def _shortcuts() -> list[Mend]:
    """They save time, and change no result."""
    return [
        # It repeats each integer operation in 64 bits, for an assertion that the interpreter never makes.
        (TritonSemantic, "binary_op_sanitize_overflow_impl", _skip),
        # Each operation would build the same few types anew.
        (interpreter, "_get_np_dtype", _remembering(lambda kind: kind.name)),
        (tl.block_type, "to_ir", _remembering(lambda kind, _: kind.name)),
        (tl.block_type, "with_element_ty", _remembering(lambda kind, element: (kind.name, element.name))),
    ]


def _over(plain: Any, mend: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: mend(plain, *args, **kwargs)


@contextmanager
def interpreting() -> Iterator[None]:
    """Within it, every Triton launch of this process is interpreted."""
    builder = interpreter.InterpreterBuilder
    mends: list[Mend] = [
        (interpreter, "_convert_float", _convert_float),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (builder, "create_dot", _dot),
        (builder, "cast_impl", _cast),
        *((builder, f"{arity}_op", _arithmetic) for arity in ("unary", "binary", "ternary")),
        (triton.JITFunction, "__call__", _call_device_function),
        (triton.JITFunction, "run", _run),
        *(each for each in _shortcuts() if hasattr(*each[:2])),
    ]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, mend in mends:
            if not hasattr(owner, name):
                raise NotInterpretable(f"the interpreter of Triton {triton.__version__} has no {name} to mend")
            stack.enter_context(patch.object(owner, name, _over(getattr(owner, name), mend)))
        yield


def _interpret(launch: Launch, *values: Any) -> None:
    args = [
        TensorDescriptor.from_tensor(value, list(given.box)) if isinstance(given, TensorMap) else value
        for given, value in zip(launch.args, values, strict=True)
    ]
    with interpreting():
        launch.function[launch.grid](*args, **launch.constants)


def interpreted(launch: Launch) -> Launch:
    """A Triton launch as a plain Python one."""
    values = (each.tensor if isinstance(each, TensorMap) else each for each in launch.args)
    return Launch(_interpret, (), (launch, *values))
