"""Whether other programs can take a folder that wb.save writes, by rules from transformers 5.17 and vLLM 0.26."""

from collections.abc import Mapping
from math import gcd
from typing import Any

import torch

from ...formats import parse
from ..quantized_experts import is_llama4
from ..roles import fused_sets, stacked_experts
from .compressed_layout import PACKED, Scheme
from .split_experts import NUMBERED, merged_from
from .stored_layers import Layer, second_scales

MARLIN_GROUPS = (0, 32, 64, 128)
VLLM_EMBEDDINGS = "only a few of its families read a quantized embedding by its name"


def transformers_trouble(skeleton: Any, schemes: Mapping[str, Scheme]) -> str:
    """It initializes every model that it loads, and some reach for a `weight` that a packed layer lacks.

    This spoils the skeleton.
    """
    for name, scheme in schemes.items():
        layer = skeleton.get_submodule(name)
        if PACKED in scheme.storage:
            del layer.weight
    try:
        with torch.device("meta"):
            for module in skeleton.modules():
                vars(module).pop("_is_hf_initialized", None)
            skeleton.initialize_weights()
    except AttributeError:
        return (
            f"{type(skeleton).__name__} initializes layers by their weight, which packed integers lack; e4m3 would load"
        )
    return ""


def transformers_experts_trouble(model: Any, schemes: Mapping[str, Scheme]) -> str:
    """transformers dequantizes experts as it merges them, all by one scheme. It leaves Llama 4's apart."""
    if not schemes or any(map(is_llama4, model.modules())):
        return ""
    if not merged_from(model):
        return f"it reads no quantized experts for {type(model).__name__}"
    if len({*schemes.values()}) > 1 or stacked_experts(model):
        return "it takes one format for all experts, and groups that divide their K"
    scheme = next(iter(schemes.values()))
    form = scheme.weight
    fits = (
        scheme.storage == PACKED and not form.asym if form.is_integer else form.block_rows <= 1 and not form.block_cols
    )
    return (
        ""
        if fits and not scheme.x_format
        else "it takes experts in symmetric integers or in e4m3 by row, with unquantized x"
    )


def vllm_experts_trouble(model: Any, schemes: Mapping[str, Scheme]) -> str:
    if (schemes or stacked_experts(model)) and merged_from(model) == NUMBERED:
        return "it knows these experts by their older name, block_sparse_moe"
    if schemes and model.config.model_type == "gpt_oss":
        return "it reads gpt-oss's quantized experts only from other layouts"
    by_module: dict[str, set[Scheme]] = {}
    for name, scheme in schemes.items():
        by_module.setdefault(name.rsplit(".", 2)[0], set()).add(scheme)
    for name, (scheme, *others) in by_module.items():
        if others:
            return f"it takes one format for all of {name}, and groups that divide their K"
        form = scheme.weight
        if form.is_integer and (form.bits < 4 or form.asym or form.per_tensor):
            return "it takes integer experts with 4 or 8 bits, symmetric, and by row or group"
    return ""


def _scheme_trouble(scheme: Scheme, shape: torch.Size) -> str:
    weight, x = scheme.weight, parse(scheme.x_format) if scheme.x_format else None
    by_row, in_groups = (
        weight.block_rows == 1 and is_grouped == bool(weight.block_cols) for is_grouped in (False, True)
    )
    if weight.is_preset or (x and x.is_preset):
        is_taken = weight.is_preset and (x == weight or (x is None and weight.bits == 4))
        return "" if is_taken else "it takes MX and NVFP4 with x in the same format, or for 4 bits, unquantized"
    if not weight.is_integer:
        is_tiled = (weight.block_rows, weight.block_cols) == (128, 128) and not scheme.static
        return "" if weight.per_tensor or by_row or is_tiled else "it takes FP8 scaled by tensor, row or 128x128 block"
    if scheme.storage != PACKED:
        fits = (weight.per_tensor or by_row) and not weight.asym and x and not x.block_cols
        same_kind = x and x.per_tensor == scheme.static
        return (
            "" if fits and same_kind else "it takes int8 by int8 with symmetric weights, by row or tensor, and x by row"
        )
    if not (by_row or in_groups):
        return "it takes integer weights scaled by row or group"
    if weight.asym and (weight.bits < 4 or x):
        return "it takes zero points only with 4 or 8 bits, and unquantized x"
    if x and (
        scheme.static or x.asym or x.per_tensor or x.bits not in (4, 8) or not (x.is_integer or weight.bits == 4)
    ):
        return "with packed weights, it takes x only symmetric and by row or group, in int8, int4, or for int4 e4m3"
    if (
        x
        and x.bits == 8
        and weight.bits == 4
        and not x.block_cols
        and (weight.block_cols != 128 or gcd(*shape, 128) < 128)
    ):
        return "on an H100, its int4 by 8-bit kernel needs groups of 128, and sizes that are multiples of that"
    if weight.block_cols not in MARLIN_GROUPS:
        return f"its kernels take groups of 32, 64 or 128, which must divide its K of {shape[1]}"
    if weight.bits < 4 or (x and x.is_integer):
        return "it runs 2 and 3 bits, and integer x beside packed weights, only with humming-kernels installed"
    return ""


def _stored_alike(first: Scheme, other: Scheme) -> bool:
    """Whether the other's tensors would fit the first's places, and so load with no complaint."""
    a, b = first.weight, other.weight
    same_codes = (first.storage == PACKED, a.bits) == (other.storage == PACKED, b.bits)
    same_scales = (a.block_rows, a.block_cols) == (b.block_rows, b.block_cols)
    return same_codes and same_scales and a.asym >= b.asym and first.static >= other.static


def vllm_trouble(schemes: Mapping[str, Scheme], layers: Mapping[str, Layer], unquantized: list[str]) -> str:
    """Why it would refuse the folder. Raises a ValueError where it would load it, and wrongly."""
    troubles, shapes = [], {name: layer.weight.shape for name, layer in layers.items()}
    for members in fused_sets({*schemes, *unquantized}):
        first, *others = (schemes.get(name) for name in members)
        if any(other != first for other in others):
            why = f"{', '.join(members)} differ in format, and it runs them as one layer"
            if first and all(other and _stored_alike(first, other) for other in others):
                raise ValueError(f"vLLM would misread this model: {why}; give them one format")
            troubles.append(why)
        elif first and len({second_scales(layers[name])[0] for name in members}) > 1:
            why = f"{', '.join(members)} differ in their second scales, and it runs them as one layer"
            raise ValueError(f"vLLM would misread this model: {why}; convert them in one call")
        elif first and first.weight.block_rows > 1 and any(shapes[name][0] % 128 for name in members[:-1]):
            troubles.append(f"it runs {', '.join(members)} as one layer, so their sizes must be whole blocks")
    for name, scheme in schemes.items():
        if why := _scheme_trouble(scheme, shapes[name]):
            troubles.append(f"{name} is stored as {scheme.weight.name}, but {why}")
    return next(iter(troubles), "")
