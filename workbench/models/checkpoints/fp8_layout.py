"""`quant_method` "fp8": DeepSeek's blocks, and the same tensors with one scale for each row or for all."""

import warnings
from collections.abc import Iterator

import torch

from ...formats import parse
from ...functional import QTensor
from ...functional.checks import FLOATS
from .settings import Settings, choice, tile_block
from .stored_layers import Layer, in_blocks, take_scale
from .tensor_files import TensorFiles

ELEMENTS = {"e4m3": "e4m3", "float8_e4m3fn": "e4m3", "fp8": "e4m3", "e5m2": "e5m2", "float8_e5m2": "e5m2"}
SCALES = ("weight_scale_inv", "weight_scale", "scale")
X_SCALES = ("input_scale", "activation_scale")


def _first_present(files: TensorFiles, layer: str, parts: tuple[str, ...]) -> str:
    names = [f"{layer}.{part}" for part in parts]
    return next((name for name in names if name in files), names[0])


class Fp8:
    def __init__(self, settings: Settings) -> None:
        self._element = ELEMENTS[choice(settings, "fmt" if "fmt" in settings else "format", tuple(ELEMENTS), "e4m3")]
        self._block = tile_block(settings, "weight_block_size") if settings.get("weight_block_size") else None
        # GPTQModel's writer uses DeepSeek's names for divisors, and leaves activations alone.
        self._divides = "weight_scale_semantics" in settings or "weight_scale_method" in settings
        choice(settings, "weight_scale_semantics", ("inverse",), "inverse")
        usual = "none" if self._divides else "dynamic"
        self._activations = choice(settings, "activation_scheme", ("dynamic", "static", "none"), usual)
        if choice(settings, "scale_fmt", ("float", "ue8m0"), "float") == "ue8m0":
            warnings.warn(
                "scale_fmt is 'ue8m0': the weights are read exactly, but our activation scales are not rounded up "
                "to powers of two",
                stacklevel=2,
            )

    def layers(self, files: TensorFiles) -> Iterator[tuple[str, Layer]]:
        # Other things than weights have a `scale`.
        short_named = [layer for layer in files.layers_with("scale") if f"{layer}.weight" in files]
        for layer in dict.fromkeys(files.layers_with("weight_scale_inv", "weight_scale") + short_named):
            weight = self._weight(files, layer)
            form = parse(weight.format)
            if self._activations == "static":
                yield layer, Layer(weight, "e4m3/tensor", take_scale(files, _first_present(files, layer, X_SCALES)))
            else:
                block = f"g{form.block_cols}" if form.block_cols else "tensor" if form.per_tensor else "row"
                yield layer, Layer(weight, f"e4m3/{block}" if self._activations == "dynamic" else None)

    def _weight(self, files: TensorFiles, layer: str) -> QTensor:
        codes = files.take(f"{layer}.weight", (parse(self._element).dtype,), (None, None))
        name = _first_present(files, layer, SCALES)
        scales = files.take(name, (*FLOATS, torch.float8_e8m0fnu)).float()
        form = parse(f"{self._element}/{self._block or ('tensor' if scales.numel() == 1 else 'row')}")
        scales = in_blocks(name, scales, form, tuple(codes.shape))
        if self._divides and not scales.all():
            raise ValueError(f"{name} holds a 0; as the weight's divisors, none may be")
        return QTensor.from_codes(codes, 1 / scales if self._divides else scales, form.name)
