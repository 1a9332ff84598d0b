"""What else multiplies by integer weights on a CPU. Each converts the weight to its own layout beforehand, untimed.

ONNX Runtime is optional. For int8 x in the weight's groups it runs at accuracy level 4, and is given x's values,
which it quantizes back to the same codes. Otherwise it runs at level 0, in fp32.
"""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from workbench.backends.torch_private import int4pack_mm_for_cpu, to_int4pack_for_cpu
from workbench.core import Config, Launch, Machine, Problem, cdiv, kernel
from workbench.core.kernel import CPU
from workbench.core.problem import PRODUCTS
from workbench.formats import packing, parse
from workbench.formats.names import INTEGERS
from workbench.ops.linear import LinearArgs, x_values

from ..cpu import codes as native_codes
from .integer_weights import Call, dense_product, int4_affine, not_in_groups, unsigned, with_epilogue
from .pytorch import by_definition

TRAITS: dict[str, Any] = {
    "formats": ("fp32", "fp16", "bf16", *INTEGERS),
    "any_integers": True,
    "archs": (CPU,),
    "needs": "the CPU",
    "priority": -10,
    "peer": True,
}


def _dense(problem: Problem, args: LinearArgs) -> Call:
    return dense_product(problem, args, torch.float32)


def _not_integers(problem: Problem, machine: Machine) -> str:
    return "" if parse(problem.weight).is_integer else "it is timed for integer weights"


@kernel(PRODUCTS, declines=_not_integers, bare=_dense, bare_bits=32, **TRAITS)
def torch_fp32(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(by_definition, (), (problem, args))]


def _int4(problem: Problem, args: LinearArgs) -> Call:
    codes, scales, zeros = unsigned(problem, args)
    packed = to_int4pack_for_cpu(codes.int().contiguous(), 1)
    x, group = x_values(problem, args, torch.bfloat16).contiguous(), parse(problem.weight).block_cols
    affine = int4_affine(scales, zeros)
    return lambda: int4pack_mm_for_cpu(x, packed, group, affine)


def _whole_int4(problem: Problem, args: LinearArgs) -> None:
    with_epilogue(_int4, problem, args)


def _int4_declines(problem: Problem, machine: Machine) -> str:
    fits = problem.x == problem.out == "bf16" and problem.n % 16 == 0
    return not_in_groups(problem, (4,)) or ("" if fits else "it is timed in bf16, for N in multiples of 16")


@kernel("linear", declines=_int4_declines, bare=_int4, **TRAITS)
def torch_int4(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_int4, (), (problem, args))]


@cache
def _runtime() -> Any:
    """With one pool of threads: each session's own would spin while the next one works."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a measurement should report to no one
    import onnxruntime

    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    return onnxruntime


def _as_stream(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes
    return native_codes.pack(codes, bits, packing.stream)[:, : cdiv(codes.shape[1] * bits, 8)]


def matmul_nbits(problem: Problem, args: LinearArgs) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function of fp32 x."""
    from onnx import TensorProto, helper, numpy_helper

    form, (codes, scales, zeros) = parse(problem.weight), unsigned(problem, args)
    blocks = _as_stream(codes, form.bits).unflatten(1, (scales.shape[1], -1))
    constants = {"weight": blocks, "scales": scales} | ({"zeros": _as_stream(zeros, form.bits)} if form.asym else {})
    level = 4 if parse(problem.x).block_cols == form.block_cols else 0
    sizes = {"K": problem.k, "N": problem.n, "bits": form.bits, "block_size": form.block_cols, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    held = [numpy_helper.from_array(tensor.contiguous().numpy(), name) for name, tensor in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "linear", [x], [y], held), opset_imports=opsets, ir_version=10)
    options = _runtime().SessionOptions()
    options.use_per_session_threads = False
    session = _runtime().InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda values: torch.from_numpy(session.run(None, {"x": values.numpy()})[0])


def _nbits(problem: Problem, args: LinearArgs) -> Call:
    multiply, x = matmul_nbits(problem, args), x_values(problem, args, torch.float32).contiguous()
    return lambda: multiply(x)


def _whole_nbits(problem: Problem, args: LinearArgs) -> None:
    with_epilogue(_nbits, problem, args)


def _nbits_declines(problem: Problem, machine: Machine) -> str:
    installed = find_spec("onnx") and find_spec("onnxruntime")
    return not_in_groups(problem, (2, 4, 8)) if installed else "onnx and onnxruntime are not installed"


@kernel("linear", declines=_nbits_declines, bare=_nbits, own_threads=True, **TRAITS)
def onnxruntime(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return [Launch(_whole_nbits, (), (problem, args))]
