"""The layer that takes a linear layer's place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..core import Problem
from ..formats import STORAGE_NAMES, parse
from ..formats.reference import Quantized
from ..functional import QTensor, gated_linear, linear, quantize
from ..functional.checks import FLOATS
from ..functional.shortcut import Shortcut

STATE_VERSION = 1
PARTS = ("codes", "scales", "zeros", "tensor_scale", "order", "x_scale")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def weight_of(module: Any) -> torch.Tensor:
    """As [N, K]."""
    weight: torch.Tensor = module.weight.detach()
    return weight.T if is_conv1d(module) else weight


class LayerWeight(QTensor):
    """For code that uses a layer's weight instead of calling the layer: it gets the values, dequantized anew."""

    transposed = False

    def _values(self) -> torch.Tensor:
        return self.dequantize().T if self.transposed else self.dequantize()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LayerWeight, LayerWeight._values, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A change in place would be lost.
        if name.startswith("_") or name.endswith("_") or name == "data" or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a quantized layer's weight has no {name!r}; to change it, use wb.restore first")
        return getattr(self._values(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._values()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._values() @ other


def _as_autocast_wants(x: torch.Tensor) -> torch.Tensor:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


class QuantizedLinear(nn.Module):
    """With an `x_format`, it quantizes its input in each call, by `x_scale` if that is given."""

    x_scale: torch.Tensor | None
    _buffers: dict[str, Any]

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        x_format: str | None = None,
        x_scale: torch.Tensor | None = None,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.format, self.x_format = weight.format, x_format and parse(x_format, "x_format").name
        self.dtype, self.transposed = weight.dtype, transposed
        self._shortcut, self._kind = Shortcut(), self._description()
        parts = weight._stored, weight.scales, weight.zeros, weight.tensor_scale, weight._order, x_scale
        for name, part in zip(PARTS, parts, strict=True):
            self.register_buffer(name, None if part is None else part.detach())
        is_parameter = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_parameter else nn.Parameter(bias, requires_grad=False))  # type: ignore[arg-type]
        self.bias: nn.Parameter | None

    def _weight(self, kind: type[QTensor] = QTensor) -> Any:
        held = self._buffers
        stored = Quantized(held["codes"], held["scales"], held["zeros"], held["tensor_scale"])
        weight = kind(stored, parse(self.format), self.dtype, torch.Size((self.out_features, self.in_features)))
        weight._order = held["order"]
        return weight

    @property
    def weight(self) -> QTensor:
        """[N, K], also in a Conv1D's place."""
        weight: LayerWeight = self._weight(LayerWeight)
        weight.transposed = self.transposed
        return weight

    @property
    def device(self) -> torch.device:
        device: torch.device = self._buffers["codes"].device
        return device

    def _operand(self, x: torch.Tensor) -> torch.Tensor | QTensor:
        return quantize(x, self.x_format, self._buffers["x_scale"]) if self.x_format else x

    def _linear(self, x: torch.Tensor) -> torch.Tensor:
        return linear(self._operand(x), self._weight(), self._parameters["bias"])

    def _gated(self, x: torch.Tensor, up: "QuantizedLinear", activation: str) -> Any:
        biases: dict[str, Any] = {"gate_bias": self._parameters["bias"], "up_bias": up._parameters["bias"]}
        return gated_linear(self._operand(x), self._weight(), up._weight(), activation=activation, **biases)

    def _run(self, x: torch.Tensor, fixed: tuple[Any, ...], activation: str | None, *whole_call: Any) -> Any:
        """`fixed` are the operands after x, as in `checks.FIELDS`."""
        if self.x_format is None:
            if not torch.compiler.is_compiling():
                present = [each for each in fixed if each is not None]
                return self._shortcut.run((self._kind, activation), x, present, *whole_call)
            # Tracing the public call's checks would triple a model's compile time, and add guards to every step.
            fits = x.shape[-1] == self.in_features and x.dtype in FLOATS
            if fits and self.format.startswith("int") and not torch.is_grad_enabled():
                operands = [x, *fixed], f" {self.format}", activation, x.dtype
                return torch.ops.workbench.fused_product(*operands, "accurate", None, None, None)
        return whole_call[0](*whole_call[1:])

    def _fields(self, up: "QuantizedLinear | None" = None) -> tuple[Any, ...]:
        held = self._buffers
        own = held["codes"], self._parameters["bias"], None, None, None, held["scales"]
        if up is None:
            return *own, None, None, None, None, held["zeros"], None, held["order"]
        ups = up._buffers
        return *own, ups["codes"], ups["scales"], up._parameters["bias"], None, held["zeros"], ups["zeros"], None

    def forward(self, input: torch.Tensor) -> Any:
        x = _as_autocast_wants(input)
        return self._run(x, self._fields(), None, self._linear, x)

    def gated(self, x: torch.Tensor, up: "QuantizedLinear", activation: str) -> Any:
        """activation(self(x)) * up(x), in one kernel. The two have one format and shape, and no act-order."""
        x = _as_autocast_wants(x)
        return self._run(x, self._fields(up), activation, self._gated, x, up, activation)

    def problem(self, m: int) -> Problem:
        dense, sizes = STORAGE_NAMES[self.dtype], (m, self.out_features, self.in_features)
        x = self.x_format or dense
        return Problem(*sizes, x, self.format, out=dense, bias=self.bias is not None, device=self.device.type)

    def extra_repr(self) -> str:
        x = f", x={self.x_format}" * bool(self.x_format)
        return f"in_features={self.in_features}, out_features={self.out_features}, weight={self.format}{x}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantizedLinear":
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
        self._shortcut = Shortcut()
        return self

    def _description(self) -> str:
        sizes = f"{self.out_features}x{self.in_features}"
        return f"version {STATE_VERSION}: {sizes} {self.format}" + f", x in {self.x_format}" * bool(self.x_format)

    def get_extra_state(self) -> torch.Tensor:
        """Text, in a tensor so that safetensors can hold it."""
        return torch.tensor(list(self._description().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """It was checked before any part was loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (described := state.get(f"{prefix}_extra_state")) is not None:
            if (text := bytes(described.tolist()).decode(errors="replace")) != self._description():
                rest[-1].append(f"{prefix[:-1]} was saved as {text!r}, and here it is {self._description()!r}")
                return
            self._shortcut = Shortcut()
            for name in PARTS:
                saved, held = state.get(prefix + name), self._buffers[name]
                if saved is None and name in ("order", "x_scale"):
                    self._buffers[name] = None
                elif saved is not None and (held is None or held.dtype != saved.dtype):
                    self._buffers[name] = torch.empty_like(saved if held is None else held).to(self.device, saved.dtype)
        super()._load_from_state_dict(state, prefix, *rest)
