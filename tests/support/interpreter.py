"""Runs a Triton kernel of the catalog on CPU tensors, in Triton's interpreter.

The interpreter is switched on for one launch at a time, so the same process can also compile. It needs
mending for bf16 and for current numpy. All of this leans on Triton's private names, so it stays in the tests.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from workbench.core import Launch, Machine, TensorMap
from workbench.core.kernel import ANYWHERE

# So few SMs that a persistent kernel has to loop.
SMALL_HOPPER = Machine("interpreter", 90, sms=3)

Builder = interpreter.InterpreterBuilder
plain_cast, plain_dot, plain_tensor_patch = Builder.cast_impl, Builder.create_dot, interpreter._patch_lang_tensor


def cast(builder, source, target):
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.tensor(np.array(source.data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return plain_cast(builder, source, target)


def dot(builder, a, b, *rest):
    return plain_dot(builder, cast(builder, a, tl.float32), cast(builder, b, tl.float32), *rest)


def patch_tensor(tensor_class, scope):
    plain_tensor_patch(tensor_class, scope)
    scope.set_attr(tensor_class, "__index__", lambda scalar: scalar.handle.data.item())


def call_device_function(function, *args, **kwargs):
    if function.fn.__globals__.get("core") is not tl.core:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
    scope = interpreter._patch_lang(function.fn)  # Triton's own library reaches the builtins by another module
    try:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
    finally:
        scope.restore()


def interpret(launch, *values):
    args = [
        TensorDescriptor.from_tensor(value, list(given.box)) if isinstance(given, TensorMap) else value
        for given, value in zip(launch.args, values, strict=True)
    ]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, mended in [
            (Builder, "cast_impl", cast),
            (Builder, "create_dot", dot),
            (interpreter, "_patch_lang_tensor", patch_tensor),
            (triton.JITFunction, "__call__", call_device_function),
        ]:
            stack.enter_context(patch.object(owner, name, mended))
        interpreter.InterpretedFunction(launch.function.fn)[launch.grid](
            *args, **{**launch.constants, "OVERLAP": False}
        )


@cache
def interpreted(kernel):
    """The same kernel, for CPU tensors."""

    def build(problem, args, config):
        return [
            Launch(interpret, (), (launch, *(a.tensor if isinstance(a, TensorMap) else a for a in launch.args)))
            for launch in kernel.launches(problem, args._replace(machine=SMALL_HOPPER), config)
        ]

    build.__name__ = f"interpreted_{kernel.name}"
    return replace(kernel, build=build, archs=ANYWHERE, configs=lambda problem, _: kernel.space(problem, SMALL_HOPPER))
