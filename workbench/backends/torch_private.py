"""All that the package uses of torch's private API. tests/backends/test_private_api.py holds each to its promise."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

_C: Any = torch._C
aten = torch.ops.aten

LIBRARY_FILE: str = _C.__file__
is_alias_of = _C._is_alias_of
is_any_autocast_enabled = _C._is_any_autocast_enabled
set_deterministic_algorithms = _C._set_deterministic_algorithms  # the public call imports all of Inductor

# What the public calls wrap, at a fraction of their host time. A build without CUDA has none of them.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
raw_alloc: Any = getattr(_C, "_cuda_cudaCachingAllocator_raw_alloc", None)
raw_delete: Any = getattr(_C, "_cuda_cudaCachingAllocator_raw_delete", None)
empty_on_current_gpu: Any = _C._dynamo.guards._empty_strided_cuda  # (shape, strides, dtype), as Inductor allocates

# The products that have no public name.
addmm_activation, int_mm, scaled_mm, grouped_mm = (
    aten._addmm_activation,
    aten._int_mm,
    aten._scaled_mm,
    aten._grouped_mm,
)
to_int4pack, int4pack_mm = aten._convert_weight_to_int4pack, aten._weight_int4pack_mm
to_int4pack_for_cpu, int4pack_mm_for_cpu = aten._convert_weight_to_int4pack_for_cpu, aten._weight_int4pack_mm_for_cpu


def is_intercepted() -> bool:
    """Whether a dispatch mode, a functorch transform, a tracer or forward-mode autograd wants to see every op."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def version_of(tensor: torch.Tensor) -> int:
    """Counts its changes in place."""
    return tensor._version


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Those that run before or after its forward, with the ones registered for all modules."""
    every = torch.nn.modules.module
    kinds = (
        module._forward_hooks,
        module._forward_pre_hooks,
        every._global_forward_hooks,
        every._global_forward_pre_hooks,
    )
    return [hook for kind in kinds for hook in kind.values()]
