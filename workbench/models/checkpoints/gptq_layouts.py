"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, all with N as the last axis."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from ...core import cdiv
from ...formats import Format, parse
from ...functional import QTensor
from ...functional.checks import FLOATS
from ...gptq import unpack
from .settings import Settings, choice, group_block, matches, refuse_any, section, version_of
from .stored_layers import INDICES, WORDS, Layer, checked_group_index, integer_weight
from .tensor_files import TensorFiles, check_shape

PARTS = ("qweight", "qzeros", "g_idx")
BITS = (2, 3, 4, 8)
EXTRAS = {"is_marlin_format": "the marlin layout", "adapter": "a low-rank adapter", "rotation": "rotated weights"}
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns lies


def _for_layer(settings: Settings, layer: str, fits: Callable[[Settings], bool]) -> Settings:
    """GPTQModel's `dynamic` overrides: the first pattern that matches counts.

    config.json has them sorted, so their order may be lost. Then the first that the layer's tensors fit counts.
    """
    overrides = section(settings, "dynamic")
    matching = [each for each in overrides if matches(each.removeprefix("-:").removeprefix("+:"), layer)]
    options = [{**settings, **section(overrides, each)} for each in matching if not each.startswith("-:")]
    if matching and not options:
        raise ValueError(f"{layer}.qweight is quantized, but dynamic excludes it by {matching[0]!r}")
    return next(filter(fits, options), options[0]) if options else settings


def _is_from_gptqmodel(settings: Settings) -> bool:
    writers = section(settings, "meta").get("quantizer")
    return any(
        str(writer).lower().startswith("gptqmodel:") and version_of(writer) >= (0, 9)
        for writer in (writers if isinstance(writers, list) else [writers])
    )


def _unless_symmetric(zeros: torch.Tensor, bits: int) -> torch.Tensor | None:
    """Where they are all in the middle, the faster symmetric format will do."""
    return None if bool((zeros == 2 ** (bits - 1)).all()) else zeros


def _take_scales(files: TensorFiles, layer: str, form: Format, shape: tuple[int, int]) -> torch.Tensor:
    scales = files.take(f"{layer}.scales", FLOATS)
    because = f"for {form.name} and the {shape[0]}×{shape[1]} codes of qweight "
    check_shape(f"{layer}.scales", scales, form.scale_shape(shape)[::-1], because)
    return scales


class Gptq:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._checked(settings)

    @staticmethod
    def _checked(settings: Settings) -> tuple[int, str, bool]:
        """The bits, the block, and whether it is v1, which stores each zero point less one."""
        refuse_any(settings, EXTRAS)
        choice(settings, "pack_dtype", ("int32", "torch.int32"), "int32")
        v1 = choice(settings, "format", ("gptq", "gptq_v2"), "gptq") == "gptq"
        return choice(settings, "bits", BITS, 4), group_block(settings), v1

    def layers(self, files: TensorFiles) -> Iterator[tuple[str, Layer]]:
        for layer in files.layers_with(*PARTS):
            settings = _for_layer(self._settings, layer, partial(self._fits, files, layer))
            yield layer, Layer(self._weight(files, layer, settings))

    def _fits(self, files: TensorFiles, layer: str, settings: Settings) -> bool:
        bits, block, _ = self._checked(settings)
        words, zeros = files.shape(f"{layer}.qweight"), files.shape(f"{layer}.qzeros")
        if len(words) != 2:
            return False
        groups = parse(f"int{bits}/{block}").scale_shape((words[1], words[0] * 32 // bits))[1]
        return zeros == (groups, cdiv(words[1] * bits, 32))

    def _weight(self, files: TensorFiles, layer: str, settings: Settings) -> QTensor:
        bits, block, _ = self._checked(settings)
        form, index_name = parse(f"int{bits}/{block}"), f"{layer}.g_idx"
        words = files.take(f"{layer}.qweight", WORDS, (None, None))
        index = files.take(index_name, INDICES, (None,)) if index_name in files else None
        n, k = words.shape[1], len(words) * 32 // bits if index is None else len(index)
        check_shape(f"{layer}.qweight", words, (cdiv(k * bits, 32), n), f"for {bits} bits and the {k} of {index_name} ")
        scales = _take_scales(files, layer, form, (n, k))
        groups = len(scales)
        zeros = self._zeros(files, f"{layer}.qzeros", (groups, n), settings)
        if index is not None and index.any():  # old writers left it all zeros
            index = checked_group_index(index_name, index, form)
        else:
            index = None
            if groups > 1 and settings.get("desc_act") and not settings.get("static_groups"):
                raise ValueError(
                    f"{index_name} is missing or all zeros despite desc_act, so its groups cannot be known"
                )
        return integer_weight(
            layer, unpack(words.T, bits, 1, k), scales.T, _unless_symmetric(zeros.T, bits), form, index
        )

    def _zeros(self, files: TensorFiles, name: str, shape: tuple[int, int], settings: Settings) -> torch.Tensor:
        bits, _, v1 = self._checked(settings)
        words = files.take(name, WORDS, (shape[0], cdiv(shape[1] * bits, 32)))
        stored, middle, top = unpack(words, bits, 1, shape[1]), 2 ** (bits - 1), 2**bits - 1
        if choice(settings, "sym", (True, False), True) and bool((stored == (middle if v1 else middle - 1)).all()):
            held, label = ("v2", "v1") if v1 else ("v1", "v2")
            files.warn_once(name, f"holds the symmetric zero points of GPTQ {held}, not {label}, and is read as {held}")
            return torch.full_like(stored, middle)
        if v1 and bool((stored == top).any()):  # a zero point of 0 has underflowed
            if not _is_from_gptqmodel(settings):
                # It may have spoiled those above it in its word. The last in a word has none.
                is_last = (torch.arange(1, shape[1] + 1) * bits % 32 == 0) | (torch.arange(shape[1]) == shape[1] - 1)
                if bool(((stored == top) & ~is_last).any()):
                    raise ValueError(
                        f"{name} has zero points of 0, which writers of GPTQ v1 store in different ways, and the "
                        'config names none. If it was GPTQModel, add "meta": {"quantizer": "gptqmodel:0.9"} to it'
                    )
            elif bits != 3:  # it subtracts from whole words
                return unpack(words + (2**32 - 1) // top, bits, 1, shape[1])
        return (stored + 1) & top if v1 else stored


def _awq_columns(words: torch.Tensor) -> torch.Tensor:
    """Unpacked, and transposed so that N comes first."""
    return unpack(words, 4, 1).unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1).T


class Awq:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._block(settings)

    @staticmethod
    def _block(settings: Settings) -> str:
        refuse_any(settings, EXTRAS)
        for key in ("version", "format"):
            choice(settings, key, ("gemm",), "gemm")
        if str(settings.get("backend")).lower().replace("_", "-") == "llm-awq":
            raise ValueError("backend is 'llm-awq', which has a layout of its own; it must be AutoAWQ's gemm")
        choice(settings, "bits", (4,), 4)
        return group_block({"group_size": 128, **settings})

    def _fits(self, files: TensorFiles, layer: str, settings: Settings) -> bool:
        groups = parse(f"int4/{self._block(settings)}").scale_shape((1, *files.shape(f"{layer}.qweight")[:1]))[-1]
        return files.shape(f"{layer}.scales")[:1] == (groups,)

    def layers(self, files: TensorFiles) -> Iterator[tuple[str, Layer]]:
        for layer in files.layers_with(*PARTS):
            form = parse(f"int4/{self._block(_for_layer(self._settings, layer, partial(self._fits, files, layer)))}")
            words = files.take(f"{layer}.qweight", WORDS, (None, None))
            scales = _take_scales(files, layer, form, (8 * words.shape[1], len(words)))
            groups, n = scales.shape
            zeros = _unless_symmetric(_awq_columns(files.take(f"{layer}.qzeros", WORDS, (groups, n // 8))), 4)
            yield layer, Layer(integer_weight(layer, _awq_columns(words), scales.T, zeros, form))
