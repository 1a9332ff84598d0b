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

from workbench.backends.triton_compiler import TYPES
from workbench.core import Launch, Machine, TensorMap
from workbench.core.kernel import ANYWHERE

# So few SMs that a persistent kernel has to loop.
SMALL_HOPPER = Machine("interpreter", 90, sms=3)

Builder = interpreter.InterpreterBuilder
plain_dot, plain_tensor_patch = Builder.create_dot, interpreter._patch_lang_tensor
TORCH_TYPES = {name: dtype for dtype, name in TYPES.items()}


def convert_float(data, source, target, rounding):
    """As the card does it: to the nearest even, and FP8 saturates."""
    values = torch.tensor(np.array(data).reshape(-1).view(np.uint8)).view(TORCH_TYPES[source.name]).float()
    largest = torch.finfo(TORCH_TYPES[target.name]).max if target.is_fp8() else torch.inf
    converted = values.clamp(-largest, largest).to(TORCH_TYPES[target.name])
    return converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))


def dot(builder, a, b, *rest):
    if not a.dtype.scalar.is_int():
        a, b = (builder.create_fp_to_fp(value, tl.float32, None) for value in (a, b))
    return plain_dot(builder, a, b, *rest)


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
            (interpreter, "_convert_float", convert_float),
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
    return replace(
        kernel,
        build=build,
        archs=ANYWHERE,
        configs=lambda problem, _: kernel.space(problem, SMALL_HOPPER),
        declines=lambda problem, _: kernel.refusal(problem, SMALL_HOPPER),
    )
