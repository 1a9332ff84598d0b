"""A module that holds a QTensor's parts: how they move, and what a state_dict has of them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ..backends.torch_private import is_any_autocast_enabled
from ..formats import parse
from ..formats.reference import Quantized
from ..functional import QTensor
from ..functional.checks import FLOATS
from . import layer_state
from .layer_state import PARTS
from .pretrained import route_save_pretrained


class QuantizedWeight(nn.Module):
    x_scale: torch.Tensor | None
    tensor_scale: torch.Tensor | None
    order: torch.Tensor | None
    _buffers: dict[str, Any]

    def __init__(self, weight: QTensor, x_format: str | None = None, x_scale: torch.Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape[-2:]
        self.format, self.x_format = weight._form.name, x_format and parse(x_format, "x_format").name
        self.dtype, self._kind = weight.dtype, layer_state.description(self)
        parts = weight._stored, weight.scales, weight.zeros, weight.tensor_scale, weight._order, x_scale
        for name, part in zip(PARTS, parts, strict=True):
            self.register_buffer(name, None if part is None else part.detach())
        self._note_x_scale()
        route_save_pretrained()

    def _note_x_scale(self) -> None:
        """On the host, where a fused MLP can compare it in each call."""
        self.static_scale = None if self.x_scale is None or self.x_scale.is_meta else self.x_scale.flatten().tolist()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        route_save_pretrained()

    def _weight(self, kind: type[QTensor] = QTensor) -> Any:
        held = self._buffers
        stored = Quantized(held["codes"], held["scales"], held["zeros"], held["tensor_scale"])
        shape = torch.Size((*held["codes"].shape[:-1], self.in_features))
        return kind(stored, parse(self.format), self.dtype, shape, held["order"])

    @property
    def device(self) -> torch.device:
        device: torch.device = self._buffers["codes"].device
        return device

    def _as_it_is_taken(self, x: torch.Tensor) -> torch.Tensor:
        if is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        # A model that keeps one layer in fp32, as T5 does, widens its input only if the weight is a plain tensor.
        return x.float() if self.dtype is torch.float32 and x.dtype is not torch.float32 and x.dtype in FLOATS else x

    def extra_repr(self) -> str:
        x = f", x={parse(self.x_format).label}" if self.x_format else ""
        return f"in_features={self.in_features}, out_features={self.out_features}, weight={parse(self.format).label}{x}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Parts move as bytes, since `.half()` and its like would round the scales and widen FP8 codes."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        moved = {}
        for name, part in self._buffers.items():
            if part is not None:
                found = fn(part.reshape(-1).view(torch.uint8))
                as_bytes = found.dtype == torch.uint8
                moved[name] = found.view(part.dtype).view(part.shape) if as_bytes else part.to(found.device)
        self._buffers.update(dict.fromkeys(moved))
        super()._apply(fn, recurse)
        self._buffers.update(moved)
        return self

    def get_extra_state(self) -> torch.Tensor:
        """Text, in a tensor so that safetensors can hold it."""
        return torch.tensor(list(self._kind.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """It was checked before any part was loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        try:
            parts = layer_state.checked_parts(self, state, prefix)
        except ValueError as error:
            rest[-1].append(str(error))
            return
        if not all(layer_state.is_same(part, self._buffers[name]) for name, part in parts.items() if name != "x_scale"):
            vars(self)["_original"] = None  # that is another model's weight now
        for name, part in parts.items():
            held = self._buffers[name]
            if part is None:
                self._buffers[name] = None
            else:
                state[prefix + name] = part  # torch's copy of the user's dict
                if held is None or (held.dtype, held.shape) != (part.dtype, part.shape):
                    self._buffers[name] = torch.empty_like(part, device=self.device)
        super()._load_from_state_dict(state, prefix, *rest)
        self._note_x_scale()
