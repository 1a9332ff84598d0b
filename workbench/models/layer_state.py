"""What a quantized layer takes from a state_dict. This is a stored format: later releases must go on reading it."""

from collections.abc import Mapping
from typing import Any

import torch

from ..formats import Format, parse
from ..functional.checks import scale_dtypes

STATE_VERSION = 1
PARTS = ("codes", "scales", "zeros", "tensor_scale", "order", "x_scale")
OPTIONAL = ("tensor_scale", "order", "x_scale")


def description(layer: Any) -> str:
    sizes = f"{layer.out_features}x{layer.in_features}"
    return f"version {STATE_VERSION}: {sizes} {layer.format}" + (f", x in {layer.x_format}" if layer.x_format else "")


def is_same(part: torch.Tensor | None, held: torch.Tensor | None) -> bool:
    if part is None or held is None or part.is_meta or held.is_meta:
        return part is held
    first, second = (each.reshape(-1).view(torch.uint8) for each in (part.to(held.device), held))
    return part.dtype == held.dtype and torch.equal(first, second)


def _exactly(saved: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casting a whole state_dict reaches the codes too."""
    if saved.dtype != dtype and not torch.allclose(saved.to(dtype).double(), saved.double(), 0, 0, equal_nan=True):
        raise ValueError(f"has dtype {saved.dtype}, and values that {dtype} does not hold")
    return saved.to(dtype)


def _scales(saved: torch.Tensor, form: Format, held: torch.Tensor | None) -> torch.Tensor:
    if not saved.is_floating_point():
        raise ValueError(f"has dtype {saved.dtype}; it must hold floating-point numbers")
    # Narrow codes have scales of the weight's own dtype. No other format's need lie within fp16's range.
    if (
        saved.dtype == torch.float16
        and form.scale_dtype(saved.dtype) != saved.dtype
        and getattr(held, "dtype", None) != saved.dtype
    ):
        sizes = saved.abs()
        if (sizes.isinf() | (sizes < torch.finfo(saved.dtype).tiny / 64)).any():
            raise ValueError(
                "was cast to float16, which has lost some of its values; cast the model, not its state_dict"
            )
    return (
        saved
        if saved.dtype in (dtypes := scale_dtypes(form))
        else (_exactly(saved, dtypes[0]) if form.rule.dtype else saved.float())
    )


def _part(layer: Any, name: str, saved: Any) -> torch.Tensor:
    held, form = layer._buffers[name], parse(layer.format)
    if not isinstance(saved, torch.Tensor):
        raise ValueError(f"is a {type(saved).__name__}; it must be a tensor")
    if name == "x_scale":
        return _scales(saved, parse("e4m3"), held)
    by_row = (*layer._buffers["codes"].shape[:-1], 1) if saved.dim() and form.block_rows == 1 else ()
    due = {"order": (layer.in_features,), "tensor_scale": by_row}.get(name, getattr(held, "shape", None))
    if saved.shape != due:
        raise ValueError(
            f"has shape {list(saved.shape)}; " + (f"it must be {list(due)}" if due else f"{form.name} has none")
        )
    if name in ("scales", "tensor_scale"):
        return _scales(saved, form, held) if name == "scales" else _scales(saved, parse("e4m3"), held)
    part = _exactly(saved, torch.int32 if name == "order" else held.dtype)
    if name == "order" and not torch.equal(part.sort().values.cpu(), torch.arange(len(part), dtype=torch.int32)):
        raise ValueError("is no permutation")
    if name == "zeros" and part.numel() and not part.is_meta and int(part.max()) >= 2**form.bits:
        raise ValueError(f"holds values beyond {form.bits} bits")
    return part


def checked_parts(layer: Any, state: Mapping[str, Any], prefix: str) -> dict[str, torch.Tensor | None]:
    """The parts to load, in dtypes that the layer can hold, and None for those to drop. Raises before any is loaded."""
    if f"{prefix}weight" in state:
        raise ValueError(
            f"{prefix}weight is unquantized, and this layer is quantized; use wb.restore before loading it"
        )
    described = state.get(f"{prefix}_extra_state")
    text = None if described is None else bytes(described.to(torch.uint8).tolist()).decode(errors="replace")
    if text not in (None, description(layer)):
        raise ValueError(f"{prefix[:-1]} was saved as {text!r}, and here it is {description(layer)!r}")
    parts: dict[str, torch.Tensor | None] = {}
    for name in PARTS:
        if prefix + name in state:
            try:
                parts[name] = _part(layer, name, state[prefix + name])
            except ValueError as error:
                raise ValueError(f"{prefix}{name} {error}") from None
        elif name in OPTIONAL and described is not None and f"{prefix}codes" in state:
            parts[name] = None
    return parts
