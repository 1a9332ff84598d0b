"""What the arguments of wb.op say: tensors' axes, options and numbers. Mistakes in them are named here."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

PLACES = ("m", "n", "k", "batch")  # where a Problem keeps its sizes
RESERVED = ("kernel", "config", "machine", "dtype", "device", "format", "source", "recording")

Axis = tuple[str, int]  # a size's name, and what is added to it


class Parameters(NamedTuple):
    tensors: dict[str, bool]  # whether each may be None
    options: dict[str, Any]  # with their defaults. They are part of a Problem, and kernels are compiled for them
    numbers: dict[str, float]  # likewise. Each call passes its own


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise ValueError(f"{what} is named {name!r}; it must be a letter, and then letters, digits or underscores")
    if name in RESERVED:
        raise ValueError(f"{what} is named {name!r}, which the package uses; choose another name")


def parameters_of(function: Callable[..., Any], choices: Mapping[str, Sequence[Any]]) -> Parameters:
    """Tensors come before the `*`, and options and numbers after it."""
    found = Parameters({}, {}, {})
    for name, each in inspect.signature(function).parameters.items():
        default, has_default = each.default, each.default is not each.empty
        if each.kind == each.POSITIONAL_OR_KEYWORD and (not has_default or default is None):
            found.tensors[name] = has_default
        elif each.kind != each.KEYWORD_ONLY or not has_default:
            raise TypeError(
                f"{function.__name__} has the parameter {each}; "
                "it must take tensors, which may default to None, and then after a * values with defaults"
            )
        elif name in choices and default not in choices[name]:
            raise ValueError(f"choices has {choices[name]!r} for {name}, which lacks its default, {default!r}")
        elif name in choices or isinstance(default, bool) or (isinstance(default, int) and default > 0):
            found.options[name] = default
        elif isinstance(default, float):
            found.numbers[name] = default
        else:
            raise TypeError(f"{name} defaults to {default!r}, which is no flag, count or float; list it in choices")
    return found


def axes_of(sizes: object, tensors: Sequence[str]) -> dict[str, tuple[Axis, ...]]:
    if not isinstance(sizes, Mapping) or set(sizes) != set(tensors):
        example = dict.fromkeys(tensors, "rows cols")
        raise ValueError(f"sizes is {sizes!r}; it must name the axes of each tensor, as in {example}")
    found = {}
    for name in tensors:
        words = [re.fullmatch(r"(\w+)(?:\+(\d+))?", word) for word in str(sizes[name]).replace(",", " ").split()]
        if not isinstance(sizes[name], str) or not all(word and word[1].isidentifier() for word in words):
            raise ValueError(f"sizes has {sizes[name]!r} for {name}; it must be names of axes, such as 'rows cols+1'")
        found[name] = tuple((word[1], int(word[2] or 0)) for word in words if word)
    return found


def sizes_in(axes: Mapping[str, Sequence[Axis]], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Kernels trust that these agree."""
    found: dict[str, Any] = {}
    for name, tensor in tensors.items():
        agrees = tensor.dim() == len(axes[name])
        for (size, more), length in zip(axes[name] if agrees else (), tensor.shape, strict=False):
            agrees = agrees and length >= more and found.setdefault(size, length - more) == length - more
        if not agrees:
            wanted = [size + (f"+{more}" if more else "") for size, more in axes[name]]
            known = "".join(f", with {size} = {found[size]}" for size, _ in axes[name] if size in found)
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be [{', '.join(wanted)}]{known}")
    return found


@cache
def names_in(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def check_asks_for(argument: str, function: object, offered: Sequence[str]) -> None:
    if not callable(function):
        raise TypeError(f"{argument} is {function!r}; it must be a function of any of: {', '.join(offered)}")
    if unknown := [name for name in names_in(function) if name not in offered]:
        raise ValueError(f"{argument} has the parameter {unknown[0]}; it may take any of: {', '.join(offered)}")


def with_what_it_names(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    return function(**{name: values[name] for name in names_in(function)})
