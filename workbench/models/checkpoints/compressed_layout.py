"""Reads compressed-tensors, without that package."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...core import cdiv
from ...core.errors import naming
from ...formats import Format, parse
from ...functional import QTensor
from ...functional.checks import FLOATS
from ...gptq import unpack
from .settings import Settings, choice, group_block, matches, refuse_any, section, texts, tile_block, version_of
from .stored_layers import (
    BYTES,
    INDICES,
    WORDS,
    Layer,
    checked_group_index,
    fp4_weight,
    in_blocks,
    integer_weight,
    take_scale,
)
from .tensor_files import TensorFiles, check_shape

PACKED = "pack-quantized"
PRESET_STORAGES = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
STORAGES = (PACKED, "int-quantized", "float-quantized", "naive-quantized", *PRESET_STORAGES.values())
PARTS = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale")
SCHEME_KEYS = {"targets", "format", "weights", "input_activations"}
ARGUMENT_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
}
STREAM_SINCE = (0, 20)  # a release known to let 3-bit codes cross words


class Scheme(NamedTuple):
    storage: str
    weight: Format
    x_format: str | None
    static: bool
    has_order: bool


def _refuse_unknown(settings: Settings, known: set[str]) -> None:
    refuse_any(settings, {key: key.replace("_", " ") for key in settings if key not in known})


def _format(arguments: Settings, strategies: tuple[str, ...]) -> Format:
    _refuse_unknown(arguments, ARGUMENT_KEYS)
    is_float = choice(arguments, "type", ("int", "float"), "int") == "float"
    bits = choice(arguments, "num_bits", (4, 8) if is_float else (2, 3, 4, 8), 8)
    symmetric = choice(arguments, "symmetric", (True,) if is_float else (True, False), True)
    if is_float and (bits == 4 or arguments.get("scale_dtype") == "torch.uint8"):
        is_nvfp4 = choice(arguments, "group_size", (16, 32) if bits == 4 else (32,)) == 16
        choice(arguments, "strategy", ("tensor_group" if is_nvfp4 else "group",))
        return parse("nvfp4" if is_nvfp4 else f"mxfp{bits}")
    implied = "tensor" if arguments.get("group_size") is None else "group"
    strategy = choice(arguments, "strategy", strategies, implied)
    if strategy == "block":
        block = tile_block(arguments, "block_structure")
    else:
        block = group_block(arguments) if strategy == "group" else "tensor" if strategy == "tensor" else "row"
    return parse(f"{'e4m3' if is_float else f'int{bits}'}/{block}" + ("/asym" if not symmetric else ""))


def _scheme(group: Settings, storage: str | None) -> Scheme:
    if storage == "mixed-precision" or group.get("format"):
        storage = choice(group, "format", STORAGES)
    _refuse_unknown(group, SCHEME_KEYS)
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    if not weights:
        raise ValueError("weights is not set; quantizing activations or attention alone is not supported")
    if "Embedding" in texts(group, "targets"):
        raise ValueError("targets has 'Embedding'; an embedding must be targeted by its name, or by a pattern")
    choice(weights, "dynamic", (False,), False)
    form = _format(weights, ("tensor", "channel", "group", "block"))
    if storage == PACKED and not form.is_integer:
        raise ValueError(f"type is 'float'; for {PACKED} it must be 'int'")
    if PRESET_STORAGES.get(form.name) != (storage if storage in PRESET_STORAGES.values() else None):
        raise ValueError(f"format is {storage!r}, which does not hold weights in {form.name}")
    dynamic = choice(inputs, "dynamic", (True, False, "local"), False)
    static = bool(inputs) and dynamic is not True
    x_form = _format(inputs, ("tensor",) if static else ("tensor", "token", "group")) if inputs else None
    if x_form and (x_form.is_preset or dynamic == "local"):  # "local" is dynamic in the blocks, under a static scale
        choice(inputs, "dynamic", ("local" if x_form.rule.has_tensor_scale else True,), False)
    if static and x_form and x_form.asym:
        raise ValueError("input_activations is static and asymmetric; a static scale must be symmetric")
    has_order = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    return Scheme(str(storage), form, x_form.name if x_form else None, static, has_order)


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        choice(section(settings, "sparsity_config"), "format", ("dense",), "dense")
        storage = choice(settings, "format", (*STORAGES, "mixed-precision"))
        refuse_any(settings, {"transform_config": "transforms or rotations", "moe_sparsity_config": "pruned experts"})
        self._ignored = texts(settings, "ignore")
        self._surely_streams = version_of(settings.get("version")) >= STREAM_SINCE
        self._schemes: dict[str, Scheme] = {}
        groups = section(settings, "config_groups")
        for name in groups:
            with naming(f"config_groups, {name}"):
                group = section(groups, name)
                self._schemes |= dict.fromkeys(texts(group, "targets"), _scheme(group, storage))
        self._patterns = sorted(target for target in self._schemes if target.startswith("re:"))
        if settings.get("kv_cache_scheme"):
            warnings.warn("kv_cache_scheme is not applied: the cache keeps the model's dtype", stacklevel=2)

    def _scheme_of(self, layer: str) -> Scheme:
        """In the library's order: the layer's name, then patterns alphabetically, then its class."""
        ignored = any(matches(each[3:], layer) if each.startswith("re:") else each == layer for each in self._ignored)
        targets = (layer, *(pattern for pattern in self._patterns if matches(pattern[3:], layer)), "Linear")
        found = next((self._schemes[target] for target in targets if target in self._schemes), None)
        if ignored or found is None:
            cause = "ignore lists it" if ignored else "none of config_groups targets it"
            raise ValueError(f"{layer}.weight is stored quantized, but {cause}")
        return found

    def layers(self, files: TensorFiles) -> Iterator[tuple[str, Layer]]:
        for layer in files.layers_with(*PARTS):
            scheme = self._scheme_of(layer)
            weight = self._weight(files, layer, scheme)
            _drop_symmetric_zeros(files, f"{layer}.input_zero_point")
            yield layer, Layer(weight, scheme.x_format, _x_scale(files, layer, scheme))

    def _weight(self, files: TensorFiles, layer: str, scheme: Scheme) -> QTensor:
        form, zeros_name = scheme.weight, f"{layer}.weight_zero_point"
        if form.is_preset:
            _drop_symmetric_zeros(files, zeros_name)
            return _preset_weight(files, layer, form)
        if scheme.storage == PACKED:
            codes = self._packed_codes(files, layer, form.bits)
        else:
            codes = files.take(f"{layer}.weight", (torch.int8 if form.is_integer else form.dtype,), (None, None))
            codes = _unsigned(f"{layer}.weight", codes, form.bits) if form.is_integer else codes
        shape = tuple(codes.shape)
        scales = in_blocks(f"{layer}.weight_scale", files.take(f"{layer}.weight_scale", FLOATS), form, shape)
        if form.asym:
            zeros = self._zeros(files, zeros_name, form, shape)
        else:
            zeros = None
            _drop_symmetric_zeros(files, zeros_name)
        index = _group_index(files, f"{layer}.weight_g_idx", scheme, shape[1])
        if form.is_integer:
            return integer_weight(layer, codes, scales, zeros, form, index)
        if index is not None:
            raise ValueError(f"{layer}.weight_g_idx gives an act-order, which only integer weights can have")
        return QTensor.from_codes(codes, scales, form.name)

    def _packed_codes(self, files: TensorFiles, layer: str, bits: int) -> torch.Tensor:
        words = files.take(f"{layer}.weight_packed", WORDS, (None, None))
        n, k = files.take(f"{layer}.weight_shape", INDICES, (2,)).tolist()
        return self._unpacked(f"{layer}.weight_packed", words, bits, (n, k), 1)

    def _zeros(self, files: TensorFiles, name: str, form: Format, shape: tuple[int, ...]) -> torch.Tensor:
        zeros = files.take(name, (torch.int32, torch.int8))
        if zeros.dtype == torch.int8:
            return in_blocks(name, _unsigned(name, zeros, form.bits), form, shape)
        return self._unpacked(name, zeros, form.bits, form.scale_shape(shape), 0)

    def _unpacked(self, name: str, words: torch.Tensor, bits: int, shape: tuple[int, ...], axis: int) -> torch.Tensor:
        length = shape[axis]

        def packed_shape(count: int) -> tuple[int, ...]:
            return (count, shape[1]) if axis == 0 else (shape[0], count)

        streamed = packed_shape(cdiv(length * bits, 32))
        # Older releases put ten 3-bit codes in a word. For some short rows that makes as many words as a stream does.
        if bits == 3 and words.shape == packed_shape(cdiv(length, 10)):  # noqa: SIM102
            if words.shape != streamed or not (self._surely_streams or (words >> 30).any()):
                codes = words.movedim(axis, -1)[..., None] >> torch.arange(0, 30, 3, dtype=torch.int32) & 7
                return codes.flatten(-2)[..., :length].movedim(-1, axis).to(torch.uint8)
        check_shape(name, words, streamed, f"for {list(shape)} codes of {bits} bits ")
        return unpack(words, bits, axis, length)


def _x_scale(files: TensorFiles, layer: str, scheme: Scheme) -> torch.Tensor | None:
    if scheme.static and scheme.x_format == "nvfp4":
        return 1 / take_scale(files, f"{layer}.input_global_scale")
    return take_scale(files, f"{layer}.input_scale") if scheme.static else None


def _preset_weight(files: TensorFiles, layer: str, form: Format) -> QTensor:
    name, has_two = f"{layer}.weight_scale", form.rule.has_tensor_scale
    scales = files.take(name, (torch.float8_e4m3fn,) if has_two else BYTES)
    if form.is_fp8:
        codes = files.take(f"{layer}.weight", (form.dtype,), (None, None))
        return QTensor.from_codes(codes, in_blocks(name, scales, form, tuple(codes.shape)), form.name)
    second = 1 / take_scale(files, f"{layer}.weight_global_scale") if has_two else None
    return fp4_weight(name, files.take(f"{layer}.weight_packed", BYTES, (None, None)), scales, form, second)


def _unsigned(name: str, signed: torch.Tensor, bits: int) -> torch.Tensor:
    middle = 2 ** (bits - 1)
    raised = signed.view(torch.uint8) + middle
    if bits < 8 and bool((raised >= 2 * middle).any()):
        raise ValueError(f"{name} holds values beyond {bits} bits; they must lie from {-middle} to {middle - 1}")
    return raised


def _drop_symmetric_zeros(files: TensorFiles, name: str) -> None:
    if name in files and files.take(name).float().any():
        raise ValueError(f"{name} is not 0; for a symmetric scheme it must be")


def _group_index(files: TensorFiles, name: str, scheme: Scheme, length: int) -> torch.Tensor | None:
    if name not in files and not scheme.has_order:
        return None
    index = files.take(name, INDICES, (length,))
    return None if bool((index == -1).all()) else checked_group_index(name, index, scheme.weight)  # -1: never set
