"""Writes compressed-tensors. Its library makes the config; the tensors are our own codes, never rounded again."""

from collections.abc import Iterator, Mapping, Sequence
from math import gcd
from typing import Any

import torch

from ...core.errors import needed
from ...formats import Format, parse
from ...formats.elements.integers import INT8
from ...formats.elements.minifloats import E4M3
from ...functional.readonly import plain
from ...gptq import pack
from .compressed_layout import PACKED, PRESET_STORAGES, Scheme
from .stored_layers import Layer, reblocked, second_scales

WRITTEN = "wb.save writes only int2, int3, int4, int8 and e4m3 with float scales, and mxfp4, mxfp8 and nvfp4"


def _stored_format(form: Format, shape: Sequence[int]) -> Format:
    """The library takes only groups that divide K, so a ragged row is cut into smaller groups that do."""
    n, k = shape
    if form.is_preset:
        return form
    if form.per_tensor:
        block = "tensor"
    elif form.block_rows != 1:
        block = f"{form.block_rows or n}x{form.block_cols or k}"
    else:
        block = f"g{gcd(form.block_cols, k)}" if 0 < form.block_cols <= k else "row"
    return parse(f"{form.element.name}/{block}" + "/asym" * form.asym)  # the scales' tensor says their type


def scheme_of(name: str, layer: Layer) -> Scheme:
    """Raises a ValueError for a layer that cannot be written."""
    weight, x = layer.weight._form, parse(layer.x_format) if layer.x_format else None
    for part, form in (("weight", weight), ("input", x)):
        if form and not (form.is_preset or form.is_plain_integer or (form.element is E4M3 and form.has_float_scales)):
            raise ValueError(f"{name} has its {part} in {form.label}; {WRITTEN}")
        if form and form.is_preset and (k := layer.weight.shape[1]) % form.block_cols:
            raise ValueError(f"{name} has {k} inputs; in {form.name}, they must be a multiple of {form.block_cols}")
    if weight.is_preset and layer.weight.scales.dtype != weight.rule.dtype:
        raise ValueError(f"{name} has scales in {layer.weight.scales.dtype}; those of {weight.name} must be its own")
    if (second := layer.weight.tensor_scale) is not None and len(second.unique()) > 1:
        raise ValueError(f"{name} has a second scale for each row; compressed-tensors holds one for each layer")
    if layer.weight.group_index is not None:
        raise ValueError(f"{name} has act-order groups, which compressed-tensors cannot hold; groups must be runs of K")
    static = layer.x_scale is not None
    if x and not (x.per_tensor or x.block_rows == 1):
        raise ValueError(f"{name} has its input in {x.name}; compressed-tensors scales inputs by tensor, row or group")
    if x and x.rule.has_tensor_scale and not static:
        raise ValueError(
            f"{name} has its input in nvfp4, whose second scale must be static; convert with a calibration"
        )
    if x and static and not x.rule.has_tensor_scale and (x.asym or not x.per_tensor):
        raise ValueError(f"{name} has a static scale for {x.name}; it must be for a symmetric format, per tensor")
    is_w8a8 = x is not None and weight.element is x.element is INT8
    storage = "int-quantized" if is_w8a8 else PACKED if weight.is_integer else "float-quantized"
    storage = PRESET_STORAGES.get(weight.name, storage)
    x_format = _stored_format(x, layer.weight.shape).name if x else None
    return Scheme(storage, _stored_format(weight, layer.weight.shape), x_format, static, has_order=False)


def _arguments(form: Format, row_strategy: str, dynamic: bool) -> dict[str, Any]:
    blocks: dict[str, Any]
    if form.block_rows > 1:
        blocks = {"strategy": "block", "block_structure": [form.block_rows, form.block_cols]}
    elif form.block_cols:
        blocks = {"strategy": "group", "group_size": form.block_cols}
    else:
        blocks = {"strategy": "tensor" if form.per_tensor else row_strategy}
    if form.rule.has_tensor_scale:
        blocks |= {"strategy": "tensor_group", "dynamic": row_strategy == "token" and "local"}
    if form.is_preset:
        blocks["scale_dtype"] = form.rule.dtype if form.rule.has_tensor_scale else torch.uint8
    kind = "int" if form.is_integer else "float"
    return {"num_bits": form.bits, "type": kind, "symmetric": not form.asym, "dynamic": dynamic, **blocks}


def quantization_config(schemes: Mapping[str, Scheme], unquantized: Sequence[str], by_name: bool) -> dict[str, Any]:
    members: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        members.setdefault(scheme, []).append(name)
    groups = {
        f"group_{place}": {
            "targets": names if by_name or len(members) > 1 else ["Linear"],
            "format": scheme.storage,
            "weights": _arguments(scheme.weight, "channel", dynamic=False),
            "input_activations": scheme.x_format and _arguments(parse(scheme.x_format), "token", not scheme.static),
        }
        for place, (scheme, names) in enumerate(members.items())
    }
    storages = {scheme.storage for scheme in members}
    library = needed("compressed_tensors", "wb.save")
    config = library.QuantizationConfig(
        config_groups=groups,
        format=storages.pop() if len(storages) == 1 else "mixed-precision",
        ignore=list(unquantized),
        quantization_status="compressed",
    )
    return {**config.model_dump(mode="json"), "version": library.__version__}


def _encoded(values: torch.Tensor, bits: int, axis: int | None) -> torch.Tensor:
    """Codes or zero points: unsigned in words along `axis`, or with no axis, signed in bytes."""
    middle = 2 ** (bits - 1)
    unsigned = values.view(torch.uint8) + middle * values.dtype.is_signed
    return (unsigned - middle).view(torch.int8) if axis is None else pack(unsigned, bits, axis)


def layer_tensors(name: str, layer: Layer, scheme: Scheme) -> Iterator[tuple[str, torch.Tensor]]:
    weight, form, packed = layer.weight.to("cpu"), scheme.weight, scheme.storage == PACKED

    def in_stored_blocks(values: torch.Tensor) -> torch.Tensor:
        found = reblocked(values, weight._form, form, tuple(weight.shape))
        return found.reshape(1) if form.per_tensor else found

    codes = plain(weight.codes)
    if packed:
        yield f"{name}.weight_packed", _encoded(codes, form.bits, 1)
        yield f"{name}.weight_shape", torch.tensor(weight.shape)
    elif form.is_preset and form.bits == 4:
        yield f"{name}.weight_packed", codes[:, 0::2] | codes[:, 1::2] << 4
    else:
        yield f"{name}.weight", _encoded(codes, form.bits, None) if form.is_integer else codes
    is_mx = weight.scales.dtype == torch.float8_e8m0fnu
    yield f"{name}.weight_scale", in_stored_blocks(weight.scales.view(torch.uint8) if is_mx else weight.scales)
    if form.rule.has_tensor_scale:
        yield f"{name}.weight_global_scale", 1 / torch.tensor([second_scales(layer)[0] or 1.0], dtype=torch.float32)
    if weight.zeros is not None:
        axis = 0 if packed and form.block_rows == 1 else None
        yield f"{name}.weight_zero_point", _encoded(in_stored_blocks(weight.zeros), form.bits, axis)
    if layer.x_scale is not None and scheme.x_format == "nvfp4":
        yield f"{name}.input_global_scale", 1 / layer.x_scale.reshape(1)
    elif layer.x_scale is not None:
        yield f"{name}.input_scale", layer.x_scale.reshape(1)
