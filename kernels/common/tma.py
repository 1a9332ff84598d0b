"""Which tensors TMA can address."""

import torch

from workbench.core import Refusal
from workbench.ops.linear import LinearArgs

from .operands import without_broadcast

ALIGNMENT = 16
MAX_STRIDE_BYTES = 2**40
MAX_EXTENT = 2**31 - 2**16  # coordinates are 32-bit, and a tile may start past the end


def check_extents(args: LinearArgs) -> None:
    if (longest := max(*args.x.shape, *args.weight.shape)) > MAX_EXTENT:
        raise Refusal(f"an axis has {longest:,} entries, and TMA reaches {MAX_EXTENT:,}")


def addressable(tensor: torch.Tensor) -> torch.Tensor | None:
    """The view to make a tensor map of, or None unless rows are contiguous and start on 16 bytes."""
    tensor = without_broadcast(tensor)
    *sizes, length = tensor.shape
    width = tensor.element_size()
    if tensor.data_ptr() % ALIGNMENT or (length > 1 and tensor.stride(-1) != 1):
        return None
    # The stride of an axis of one entry is never used, but the driver checks it all the same.
    spare = length + -length % (ALIGNMENT // width)
    strides = [stride if size > 1 else spare for size, stride in zip(sizes, tensor.stride(), strict=False)]
    if any(stride * width % ALIGNMENT or stride * width >= MAX_STRIDE_BYTES or stride < length for stride in strides):
        return None
    return tensor.as_strided(tensor.shape, (*strides, 1))


def storable(tensor: torch.Tensor) -> torch.Tensor | None:
    """As `addressable`, with rows that also end on 16 bytes: a store may write the whole of a last piece."""
    return None if tensor.shape[-1] * tensor.element_size() % ALIGNMENT else addressable(tensor)
