"""Packs and unpacks codes: natively on the CPU, and by the PyTorch reference elsewhere."""

import torch

from ..formats import packing
from ..formats.packing import Layout
from ..kernels.cpu import codes as native
from .watched import is_plain


def _runs_natively(tensor: torch.Tensor) -> bool:
    return is_plain((tensor,)) and tensor.is_cpu


def pack(codes: torch.Tensor, bits: int, layout: Layout = packing.lanes) -> torch.Tensor:
    return (native.pack if _runs_natively(codes) else packing.pack)(codes, bits, layout)


def unpack(
    packed: torch.Tensor, bits: int, length: int, dtype: torch.dtype, layout: Layout = packing.lanes
) -> torch.Tensor:
    return (native.unpack if _runs_natively(packed) else packing.unpack)(packed, bits, length, dtype, layout)
