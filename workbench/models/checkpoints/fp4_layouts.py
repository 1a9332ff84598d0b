"""gpt-oss's MXFP4 experts, and NVIDIA ModelOpt's NVFP4 and FP8."""

import warnings
from collections.abc import Iterator

import torch

from ...formats import parse
from ...functional import QTensor
from ...functional.checks import FLOATS
from .settings import Settings, choice, section
from .split_experts import PROJECTIONS
from .stored_layers import BYTES, Layer, fp4_weight, in_blocks, take_scale
from .tensor_files import TensorFiles

PARTS = ("gate_up_proj_blocks", "down_proj_blocks", "weight_scale_2")
# ModelOpt's name for each scheme: the weight's format, and x's.
ALGORITHMS = {
    "fp8": ("e4m3/tensor", "e4m3/tensor"),
    "fp8_per_channel_per_token": ("e4m3/row", "e4m3/row"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "w4a16_nvfp4": ("nvfp4", None),
}


class GptOss:
    def __init__(self, settings: Settings) -> None:
        pass

    def layers(self, files: TensorFiles) -> Iterator[tuple[str, Layer]]:
        """Each expert as three layers. In the file, the rows of gate and up alternate."""
        for module in files.layers_with(*PARTS[:2]):
            for stack, projections in (("gate_up_proj", PROJECTIONS[:2]), ("down_proj", PROJECTIONS[2:])):
                blocks = files.take(name := f"{module}.{stack}_blocks", BYTES, (None, None, None, 16))
                scales = files.take(f"{module}.{stack}_scales", BYTES, blocks.shape[:3])
                if blocks.shape[1] % len(projections):
                    raise ValueError(f"{name} has {blocks.shape[1]} rows; gate and up must have as many each")
                for expert in range(len(blocks)):
                    for first, projection in enumerate(projections):
                        rows = expert, slice(first, None, len(projections))
                        weight = fp4_weight(name, blocks[rows].flatten(1), scales[rows], parse("mxfp4"))
                        yield f"{module}.{expert}.{projection}", Layer(weight)


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        self._algorithm = choice(settings, "quant_algo", (*ALGORITHMS, "mixed_precision"))
        self._by_layer = section(settings, "quantized_layers")
        if settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"):
            warnings.warn("its cache's scheme is not applied: the cache keeps the model's dtype", stacklevel=2)

    def _algorithm_of(self, layer: str) -> str:
        """A mixed checkpoint may name all of a module's experts at once."""
        if self._algorithm in ALGORITHMS:
            return str(self._algorithm)
        owners = (name for name in self._by_layer if f"{layer}.".startswith(f"{name}."))
        if (owner := max(owners, key=len, default=None)) is None:
            raise ValueError(f"{layer}.weight is stored quantized, but quantized_layers does not list it")
        return str(choice(section(self._by_layer, owner), "quant_algo", tuple(ALGORITHMS)))

    def layers(self, files: TensorFiles) -> Iterator[tuple[str, Layer]]:
        for layer in files.layers_with("weight_scale", "weight_scale_2"):
            format, x_format = ALGORITHMS[self._algorithm_of(layer)]
            form, name = parse(format), f"{layer}.weight_scale"
            codes = files.take(f"{layer}.weight", (form.dtype,), (None, None))
            if form.is_fp8:
                scales = in_blocks(name, files.take(name, FLOATS), form, tuple(codes.shape))
                weight = QTensor.from_codes(codes, scales, format)
            else:
                scales, second = files.take(name, (torch.float8_e4m3fn,)), take_scale(files, f"{name}_2")
                weight = fp4_weight(name, codes, scales, form, second)
            is_static = x_format is not None and x_format != "e4m3/row"
            yield layer, Layer(weight, x_format, take_scale(files, f"{layer}.input_scale") if is_static else None)
