"""Codes of fewer than 8 bits as a little-endian bit stream along the last axis, padded to whole bytes of 8 codes."""

import torch
import torch.nn.functional as F


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Signed codes are kept as two's complement."""
    eights = F.pad(codes.view(torch.uint8) & (2**bits - 1), (0, -codes.shape[-1] % 8)).unflatten(
        -1, (-(-codes.shape[-1] // 8), 8)
    )
    packed = eights.new_zeros((*eights.shape[:-1], bits))
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        packed[..., byte] |= eights[..., place] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= eights[..., place] >> (8 - shift)
    return packed.flatten(-2)


def unpack(packed: torch.Tensor, bits: int, length: int, dtype: torch.dtype) -> torch.Tensor:
    groups = packed.unflatten(-1, (packed.shape[-1] // bits, bits))
    fields = []
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        field = groups[..., byte] >> shift
        fields.append(field | groups[..., byte + 1] << (8 - shift) if shift + bits > 8 else field)
    # Up to the top of the byte and back, which drops the neighbours' bits and extends a sign.
    return (torch.stack(fields, -1).flatten(-2)[..., :length] << (8 - bits)).view(dtype) >> (8 - bits)
