"""Finds what a checkpoint says of its quantization, in whichever file and under whichever names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.files import keyword, number
from ...core.problem import check_one_of
from .tensor_files import read_object

Settings = Mapping[str, Any]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
KEYS = ("quantization_config", "compression_config")
SIDE_FILES = ("quantize_config.json", "quant_config.json")
MODELOPT_FILE = "hf_quant_config.json"
ALIASES = {
    "quant_method": ("method",),
    "format": ("checkpoint_format",),
    "bits": ("w_bit", "wbits"),
    "group_size": ("q_group_size",),
}
METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "mxfp4", "modelopt")


def _sources(folder: Path, config: Settings) -> list[tuple[str, Settings]]:
    holders = (config, section(config, "text_config"))
    inside = [(CONFIG, section(holder, key)) for holder in holders for key in KEYS]
    beside: list[tuple[str, Settings]]
    beside = [(name, read_object(folder / name)) for name in SIDE_FILES if (folder / name).is_file()]
    if (folder / MODELOPT_FILE).is_file():
        beside.append((MODELOPT_FILE, section(read_object(folder / MODELOPT_FILE), "quantization")))
    return [(file, settings) for file, settings in inside + beside if settings]


def _agreed(sources: list[tuple[str, Settings]], key: str) -> dict[str, Any]:
    said = [
        (f"{name} is {value!r} in {file}", number(keyword(value) if isinstance(value, str) else value))
        for file, settings in sources
        for name in (key, *ALIASES[key])
        if (value := settings.get(name)) is not None
    ]
    for where, value in said:
        if value != said[0][1]:
            raise ValueError(f"{said[0][0]}, but {where}; they must agree")
    return {key: said[0][1]} if said else {}


def _implied_method(folder: Path, config: Settings, settings: Settings) -> str | None:
    """Old files, and some tools, name none."""
    if (folder / MODELOPT_FILE).is_file() or "quant_algo" in settings:
        return "modelopt"
    if isinstance(config.get("quantization"), dict):
        return "mlx"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in settings:
        return "compressed-tensors"
    return "awq" if "zero_point" in settings else "gptq" if settings else None


def read_settings(folder: Path, config: Settings) -> Settings:
    """Empty if nothing is quantized. Otherwise `quant_method` is one that we read."""
    sources, settings = _sources(folder, config), dict[str, Any]()
    for _, each in reversed(sources):
        settings |= {key: value for key, value in each.items() if value is not None}
    for key in ALIASES:
        settings |= _agreed(sources, key)
    settings |= {"desc_act": True} if any(each.get("desc_act") for _, each in sources) else {}
    # A file of their own keeps the overrides' order.
    settings |= next(({"dynamic": each["dynamic"]} for _, each in reversed(sources) if each.get("dynamic")), {})
    if method := settings.get("quant_method") or _implied_method(folder, config, settings):
        check_one_of("quant_method", method, METHODS)
        settings["quant_method"] = method
    return settings


def section(settings: Settings, key: str) -> Settings:
    found = settings.get(key) or {}
    if not isinstance(found, dict):
        raise ValueError(f"{key} is {found!r}; it must be a JSON object")
    return found


def texts(settings: Settings, key: str) -> list[str]:
    found = settings.get(key) or []
    if not isinstance(found, list) or not all(isinstance(each, str) for each in found):
        raise ValueError(f"{key} is {found!r}; it must be a list of strings")
    return found


def choice(settings: Settings, key: str, valid: Sequence[Any], default: Any = None) -> Any:
    found = number(default if settings.get(key) is None else settings[key])
    found = keyword(found) if isinstance(found, str) else found
    check_one_of(key, found, valid)
    return valid[valid.index(found)]  # so 4.0 becomes 4


def _is_length(given: object) -> bool:
    return type(given) is int and 0 < given < 2**31


def group_block(settings: Settings) -> str:
    """The block of a format, from a `group_size`."""
    size = number(settings.get("group_size"))
    if size is None or size == -1:
        return "row"
    if not _is_length(size):
        raise ValueError(f"group_size is {size!r}; it must be a positive whole number, or -1")
    return f"g{size}"


def tile_block(settings: Settings, key: str) -> str:
    given = settings.get(key)
    sizes = [int(size) for size in given.split("x") if size.isdecimal()] if isinstance(given, str) else given
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(map(_is_length, sizes)):
        raise ValueError(f"{key} is {given!r}; it must be two positive whole numbers")
    return f"{sizes[0]}x{sizes[1]}"


def refuse_any(settings: Settings, meanings: Mapping[str, str]) -> None:
    """For settings that change the mathematics in ways that we do not follow."""
    for key, meaning in meanings.items():
        if settings.get(key):
            raise ValueError(f"{key} is set; checkpoints with {meaning} are not supported")


def matches(pattern: str, layer: str) -> bool:
    try:
        return re.match(pattern, layer) is not None
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is no regular expression: {error}") from None


def version_of(text: object) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,9}", str(text))[:3])
