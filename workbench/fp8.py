"""TensorRT-LLM's FP8 (e4m3) quantizers, with their names, axes, scale shapes and dtypes.

`weight` has one scale for each *column* of a matrix, `activation` one for each row, and `per_tensor` one in all.
Dynamic scales have the input's dtype and are at least 1 / (448 · 512); given scales are fp32. Unlike the
originals, these take CPU tensors and any strides, and check the shape of a given scale.
"""

import torch

from .formats import Format, ScaleOptions, parse
from .functional.checks import check_tensor
from .functional.qtensor import block_values
from .functional.scaling import dequantize_bytes, quantize_to_stored
from .functional.watched import tied

__all__ = [
    "symmetric_dequantize_activation",
    "symmetric_dequantize_per_tensor",
    "symmetric_dequantize_weight",
    "symmetric_quantize_activation",
    "symmetric_quantize_per_tensor",
    "symmetric_quantize_weight",
    "symmetric_static_quantize_activation",
    "symmetric_static_quantize_per_tensor",
    "symmetric_static_quantize_weight",
]

_FLOOR = 1 / (448 * 512)
_FORMATS = {"weight": parse("e4m3/column"), "activation": parse("e4m3/row"), "input": parse("e4m3/tensor")}
_Pair = tuple[torch.Tensor, torch.Tensor]


def _format_for(argument: str, tensor: torch.Tensor) -> Format:
    if tensor.dim() < 2 or (argument == "weight" and tensor.dim() > 2):
        wanted = "two axes" if argument == "weight" else "two axes or more"
        raise ValueError(f"{argument} has shape {tuple(tensor.shape)}; it must have {wanted}")
    return _FORMATS[argument]


def _dynamic(argument: str, tensor: torch.Tensor) -> _Pair:
    check_tensor(argument, tensor)
    codes, scales, *_ = quantize_to_stored(
        tensor.detach(), _format_for(argument, tensor), None, ScaleOptions(tensor.dtype, _FLOOR)
    )
    return codes, tied(scales, tensor)


def _static(argument: str, tensor: torch.Tensor, scales: torch.Tensor) -> _Pair:
    check_tensor(argument, tensor)
    check_tensor("scales", scales, (torch.float32,), axes=0)
    form = _format_for(argument, tensor)
    shaped = block_values("scales", scales.detach(), form, tensor)
    return quantize_to_stored(tensor.detach(), form, shaped, ScaleOptions(saturate_infinity=True))[0], tied(
        scales, tensor
    )


def _dequantize(argument: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    check_tensor(argument, codes, (torch.float8_e4m3fn,))
    check_tensor("scales", scales, axes=0)
    form = _format_for(argument, codes)
    if tuple(scales.shape) != (shape := form.scale_shape(tuple(codes.shape))):
        raise ValueError(f"scales has shape {tuple(scales.shape)}; it must have shape {shape}")
    return dequantize_bytes(codes, block_values("scales", scales, form, codes), form, scales.dtype)


def symmetric_quantize_weight(weight: torch.Tensor) -> _Pair:
    """A `weight` of two axes, with one scale for each column, as e4m3 codes and their scales."""
    return _dynamic("weight", weight)


def symmetric_quantize_activation(activation: torch.Tensor) -> _Pair:
    """An `activation`, with one scale for each row, as e4m3 codes and their scales."""
    return _dynamic("activation", activation)


def symmetric_quantize_per_tensor(input: torch.Tensor) -> _Pair:
    """An `input`, with one scale in all, as e4m3 codes and their scales."""
    return _dynamic("input", input)


def symmetric_static_quantize_weight(weight: torch.Tensor, scales: torch.Tensor) -> _Pair:
    """A `weight` of two axes, with one scale for each column, as e4m3 codes by the given fp32 `scales`, and those."""
    return _static("weight", weight, scales)


def symmetric_static_quantize_activation(activation: torch.Tensor, scales: torch.Tensor) -> _Pair:
    """An `activation`, with one scale for each row, as e4m3 codes by the given fp32 `scales`, and those."""
    return _static("activation", activation, scales)


def symmetric_static_quantize_per_tensor(input: torch.Tensor, scales: torch.Tensor) -> _Pair:
    """An `input`, with one scale in all, as e4m3 codes by the given fp32 `scales`, and those."""
    return _static("input", input, scales)


def symmetric_dequantize_weight(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A `weight` of two axes, with one scale for each column, from its e4m3 codes and `scales`, in their dtype."""
    return _dequantize("weight", weight, scales)


def symmetric_dequantize_activation(activation: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """An `activation`, with one scale for each row, from its e4m3 codes and `scales`, in their dtype."""
    return _dequantize("activation", activation, scales)


def symmetric_dequantize_per_tensor(input: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """An `input`, with one scale in all, from its e4m3 codes and `scales`, in their dtype."""
    return _dequantize("input", input, scales)
