"""What wb.save keeps beyond compressed-tensors, so that wb.load gives back the very layers that were saved.

The record lies in each safetensors file's metadata, so it goes when another tool writes the weights anew.
This is a stored format: later releases must go on reading every version of it.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from ...core.errors import naming
from ...core.files import parse_json
from ...formats import parse
from ...functional import QTensor
from .compressed_layout import CompressedTensors
from .settings import Settings, section
from .stored_layers import Layer, reblocked, second_scales
from .tensor_files import TensorFiles

KEY, FORMAT_VERSION = "gemm_workbench", 1
CONV1D_CODES = "conv1d.codes"  # safetensors, under a name that loaders of *.safetensors pass over
TUNED = "tuned.json"


def _described(layer: Layer) -> Settings:
    """compressed-tensors holds the reciprocal of a second scale, which can lose its last bit."""
    exact = {"second_scales": found} if any(found := second_scales(layer)) else {}
    return {"weight": layer.weight._form.name, "x": layer.x_format, **exact}


def metadata(layers: Mapping[str, Layer], conv1d_config: Settings | None, files: Mapping[str, str]) -> dict[str, str]:
    """`files` are digests of the other files that this save wrote. A record may lack them."""
    formats = {name: _described(layer) for name, layer in layers.items()}
    record = {"format_version": FORMAT_VERSION, "layers": formats, "conv1d_config": conv1d_config, "files": files}
    return {KEY: json.dumps(record)}


def read_record(files: TensorFiles) -> Settings:
    """Empty if another tool wrote these files."""
    said = {each.get(KEY) for each in files.metadata}
    if len(said) > 1:
        raise ValueError("its shards come from different saves; they must all come from one")
    if (text := said.pop()) is None:
        return {}
    record = section({KEY: parse_json(text)}, KEY)
    if (version := record.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"wb.save wrote it in format {version!r}, and this release reads {FORMAT_VERSION}; upgrade gemm-workbench"
        )
    return record


def _conv1d_layers(record: Settings, files: TensorFiles, folder: Path) -> dict[str, Layer]:
    if not (config := section(record, "conv1d_config")):
        return {}
    if not (folder / CONV1D_CODES).is_file():
        raise ValueError(f"{CONV1D_CODES} is missing; it holds the codes of the Conv1D layers")
    codes = TensorFiles(folder / CONV1D_CODES)
    if read_record(codes) != record:
        raise ValueError(f"{CONV1D_CODES} comes from another save than the weights beside it")
    layers = dict(CompressedTensors(config).layers(codes))
    for name in layers:
        files.take(f"{name}.weight")  # the dequantized copy, for other loaders
    return layers


def _in_own_blocks(weight: QTensor, format: object) -> QTensor:
    """Undoes the repeating of scales that made the groups divide K."""
    stored, own, shape = weight._form, parse(format), tuple(weight.shape)
    if own == stored:
        return weight
    if (own.element, own.asym) != (stored.element, stored.asym):
        raise ValueError(f"config.json makes it {stored.name}, but it was saved as {own.name}")

    def coarser(values: torch.Tensor) -> torch.Tensor:
        found = reblocked(values, stored, own, shape)
        if not torch.equal(reblocked(found, own, stored, shape).nan_to_num(), values.nan_to_num()):
            raise ValueError(f"it was saved as {own.name}, but its scales or zero points differ within a block")
        return found

    zeros = None if weight.zeros is None else coarser(weight.zeros)
    return QTensor.from_codes(weight.codes, coarser(weight.scales), own.name, zeros)


def _exactly(read: torch.Tensor | None, recorded: float | None) -> torch.Tensor | None:
    if read is None or recorded is None:
        return read
    return exact if 1 / (1 / (exact := read.new_tensor(recorded))) == read else read


def restore(layers: dict[str, Layer], record: Settings, files: TensorFiles, folder: Path) -> None:
    """Makes `layers`, as compressed-tensors gave them, into those that were saved."""
    layers |= _conv1d_layers(record, files, folder)
    saved = section(record, "layers")
    for name in saved:
        with naming(f"{name}.weight"):
            formats = section(saved, name)
            if name not in layers:
                raise ValueError("it was saved quantized, but is missing, or config.json does not quantize it")
            weight = _in_own_blocks(layers[name].weight, formats.get("weight"))
            x_format, x_scale = parse(formats["x"]).name if formats.get("x") else None, layers[name].x_scale
            second, of_x = formats.get("second_scales") or (None, None)
            parts = weight._parts()._replace(tensor_scale=_exactly(weight.tensor_scale, second))
            weight = QTensor(parts, weight._form, weight.dtype, weight.shape, weight._order)
            layers[name] = Layer(weight, x_format, _exactly(x_scale, of_x))
