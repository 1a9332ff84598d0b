"""wb.read_weights."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...core.errors import naming
from ...functional import QTensor
from ...functional.checks import FLOATS
from ...workloads.reader import MODEL_NAME
from . import compressed_layout, fp4_layouts, gptq_layouts, own_record
from .fp8_layout import Fp8
from .settings import CONFIG, GENERATION_CONFIG, MODELOPT_FILE, SIDE_FILES, Settings, read_settings, section
from .stored_layers import Layer
from .tensor_files import TensorFiles, entry_point, read_object

Source = str | os.PathLike[str]

LAYOUTS: dict[str, Any] = {
    "gptq": gptq_layouts.Gptq,
    "awq": gptq_layouts.Awq,
    "compressed-tensors": compressed_layout.CompressedTensors,
    "fp8": Fp8,
    "mxfp4": fp4_layouts.GptOss,
    "modelopt": fp4_layouts.ModelOpt,
}
QUANTIZED_PARTS = (*gptq_layouts.PARTS, *compressed_layout.PARTS, *fp4_layouts.PARTS, "weight_scale_inv")
HUB_SETTINGS = [CONFIG, GENERATION_CONFIG, *SIDE_FILES, MODELOPT_FILE]
HUB_WEIGHTS = ["model*.safetensors*", "gptq_model*.safetensors*", own_record.CONV1D_CODES]


class Checkpoint(NamedTuple):
    folder: Path
    config: Settings
    layers: dict[str, Layer]
    tensors: dict[str, torch.Tensor]  # all the others
    dtype: torch.dtype


def located(source: Source, files: list[str]) -> Path:
    """A model on the Hub has just these files fetched."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"folder is {source!r}; it must be a path, or a model's name")
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds the checkpoint")
    if not (isinstance(source, str) and MODEL_NAME.fullmatch(source)):
        raise FileNotFoundError(f"there is no folder {path}")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=files))
    except Exception as error:  # each HTTP client has its own
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{source!r} is no folder, and the Hub gave no model of that name: {cause}") from error


def _unclaimed(files: TensorFiles, settings: Settings) -> dict[str, torch.Tensor]:
    """None may be a piece of a quantized weight: on its own it would pass for the weight, or be dropped."""
    said = f"quant_method is {settings['quant_method']!r}" if settings else "no file has a quantization_config"
    for name in files.remaining:
        if name.rpartition(".")[2] in QUANTIZED_PARTS:
            raise ValueError(f"{name} is part of a quantized weight that cannot be decoded, since {said}")
    tensors = {name: files.take(name) for name in list(files.remaining)}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            scale = f"{name}_scale" + ("_inv" if settings.get("quant_method") == "fp8" else "")
            raise ValueError(f"{name} has dtype {tensor.dtype}, but {f'{scale} is missing' if settings else said}")
    return tensors


def _dtype(config: Settings, tensors: dict[str, torch.Tensor]) -> torch.dtype:
    said = [holder.get(key) for holder in (config, section(config, "text_config")) for key in ("dtype", "torch_dtype")]
    named = [dtype for name in said for dtype in FLOATS if str(dtype) in (name, f"torch.{name}")]
    return next(iter(named + [tensor.dtype for tensor in tensors.values() if tensor.dtype in FLOATS]), torch.float32)


def read_checkpoint(source: Source, dtype: torch.dtype | None = None) -> Checkpoint:
    folder = located(source, HUB_SETTINGS)
    config = read_object(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    settings = read_settings(folder, config)
    layout = LAYOUTS[settings["quant_method"]](settings) if settings else None  # refuses before any large download
    folder = located(source, HUB_SETTINGS + HUB_WEIGHTS)
    files = TensorFiles(entry_point(folder))
    record = own_record.read_record(files)
    layers: dict[str, Layer] = dict(layout.layers(files)) if layout else {}
    own_record.restore(layers, record, files, folder)
    tensors = _unclaimed(files, settings)
    if settings and not layers:
        raise ValueError(f"quant_method is {settings['quant_method']!r}, but no tensor is stored in that layout")
    dtype = dtype or _dtype(config, tensors)
    for name, layer in layers.items():
        if f"{name}.weight" in tensors:
            raise ValueError(f"{name}.weight is stored twice, quantized and not")
        layers[name] = layer._replace(weight=layer.weight._standing_for(dtype))
    return Checkpoint(folder, config, layers, tensors, dtype)


def read_weights(folder: Source) -> dict[str, QTensor | torch.Tensor]:
    """A checkpoint's tensors by name, on the CPU. `folder` may also be a model's name on Hugging Face.

    Each quantized layer has one QTensor of shape [N, K], `<layer>.weight`, and a static scale for its activations
    is `<layer>.input_scale`. All other tensors are as they are stored.
    """
    with naming(folder):
        checkpoint = read_checkpoint(folder)
    found: dict[str, QTensor | torch.Tensor] = {**checkpoint.tensors}
    for name, layer in checkpoint.layers.items():
        found[f"{name}.weight"] = layer.weight
        if layer.x_scale is not None:
            found[f"{name}.input_scale"] = layer.x_scale
    return dict(sorted(found.items()))
