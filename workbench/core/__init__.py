"""The vocabulary that every other layer shares."""

from .errors import CompileError, OutOfResources, Refusal
from .kernel import Candidate, Kernel, kernel
from .launch import CppFunction, CudaFunction, Launch, Scalar, TensorMap, Tiling, cdiv
from .machine import Machine
from .problem import Problem, Task
from .signature import Signature
from .space import Config, Space
from .trial import Resources, Trial

__all__ = [
    "Candidate",
    "CompileError",
    "Config",
    "CppFunction",
    "CudaFunction",
    "Kernel",
    "Launch",
    "Machine",
    "OutOfResources",
    "Problem",
    "Refusal",
    "Resources",
    "Scalar",
    "Signature",
    "Space",
    "Task",
    "TensorMap",
    "Tiling",
    "Trial",
    "cdiv",
    "kernel",
]
