"""The vocabulary that every other layer shares."""

from .errors import CompileError, OutOfResources, Refusal
from .kernel import Candidate, Kernel, kernel
from .launch import CppFunction, CudaFunction, Launch, Scalar, Size, TensorMap, Tiling, cdiv, scratch
from .machine import Machine
from .operands import Epilogue, Operand
from .problem import Key, Problem, Task
from .signature import Signature
from .space import Config, Space
from .trial import Resources, Trial

__all__ = [
    "Candidate",
    "CompileError",
    "Config",
    "CppFunction",
    "CudaFunction",
    "Epilogue",
    "Kernel",
    "Key",
    "Launch",
    "Machine",
    "Operand",
    "OutOfResources",
    "Problem",
    "Refusal",
    "Resources",
    "Scalar",
    "Signature",
    "Size",
    "Space",
    "Task",
    "TensorMap",
    "Tiling",
    "Trial",
    "cdiv",
    "kernel",
    "scratch",
]
