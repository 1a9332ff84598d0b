"""The operands of a study: generated, in memory, or in a file. Nothing is ever unpickled."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ..core import Problem
from ..core.machine import machine_of
from ..functional.checks import FLOATS, check_tensor

Source = torch.Tensor | np.ndarray[Any, Any] | str | os.PathLike[str]
Normal = Callable[[], torch.Tensor]

OUTLIER_SPACING, OUTLIER_GAIN = 128, 30
NAMES_SHOWN = 8


def _heavy_tailed(normal: Normal) -> torch.Tensor:
    """Student's t with 3 degrees of freedom."""
    return normal() / ((normal() ** 2 + normal() ** 2 + normal() ** 2) / 3).sqrt()


def _outlier_channels(normal: Normal) -> torch.Tensor:
    values = normal()
    values[:, ::OUTLIER_SPACING] *= OUTLIER_GAIN
    return values


GENERATORS: dict[str, Callable[[Normal], torch.Tensor]] = {
    "gaussian": lambda normal: normal(),
    "heavy_tailed": _heavy_tailed,
    "outlier_channels": _outlier_channels,
    "positive": lambda normal: normal().abs(),
}


def is_generated(given: object) -> bool:
    return isinstance(given, str) and given in GENERATORS


def generate(name: str, rows: int, k: int, generator: torch.Generator) -> torch.Tensor:
    """In bf16, as in a model, and on the CPU, so that a seed means the same values on every machine."""
    return GENERATORS[name](lambda: torch.randn(rows, k, generator=generator)).bfloat16()


def _from_array(argument: str, array: np.ndarray[Any, Any]) -> torch.Tensor:
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise TypeError(f"{argument} has dtype {array.dtype}; it must be float16, float32 or float64")
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _from_safetensors(argument: str, path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        names = sorted(file.keys())
        if name in names or (not name and len(names) == 1):
            return file.get_tensor(name or names[0]).clone()  # so that it outlives a change to the file
    listed = sorted(names, key=lambda each: name not in each)[:NAMES_SHOWN]
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    raise ValueError(
        f"{argument} names {f'the tensor {name!r}' if name else 'no tensor'}, and {path} holds "
        f"{', '.join(listed) or 'none'}{more}; give one as '{path}:NAME'"
    )


def _from_file(argument: str, text: str) -> torch.Tensor:
    stem, named, name = text.partition(".safetensors:")
    path = Path(os.path.expanduser(stem + (".safetensors" if named else "")))
    if path.suffix not in (".safetensors", ".npy"):
        raise ValueError(
            f"{argument} is {text!r}; it must be a tensor, 'FILE.npy', 'FILE.safetensors:NAME', "
            f"or one of {', '.join(GENERATORS)}"
        )
    if not path.is_file():
        raise ValueError(f"{argument} is {text!r}, but there is no file {path}")
    # A mapped array cannot hold pickles, and a header that claims too much allocates nothing.
    failures = (OSError, SafetensorError) if path.suffix == ".safetensors" else (OSError, ValueError, EOFError)
    try:
        if path.suffix == ".safetensors":
            return _from_safetensors(argument, path, name)
        return _from_array(argument, np.lib.format.open_memmap(path, mode="r"))
    except failures as error:
        raise ValueError(
            f"{argument} is {text!r}, which cannot be read ({error}); it must be a whole {path.suffix} file of numbers"
        ) from error


def read(argument: str, given: object) -> torch.Tensor:
    """As a matrix. x's leading axes fold into its rows, and float64 narrows to fp32."""
    if isinstance(given, (str, os.PathLike)):
        given = _from_file(argument, str(os.fspath(given)))
    elif isinstance(given, np.ndarray):
        given = _from_array(argument, given)
    if not isinstance(given, torch.Tensor):
        raise TypeError(
            f"{argument} is a {type(given).__name__}; it must be an unquantized tensor, an array, a file's path, "
            f"or one of {', '.join(GENERATORS)}"
        )
    check_tensor(argument, given, (*FLOATS, torch.float64))
    if given.is_meta:
        raise ValueError(f"{argument} is on the meta device; it must hold values")
    if given.numel() == 0 or (argument == "weight" and given.dim() != 2):
        wanted = "[N, K]" if argument == "weight" else "[..., K]"
        raise ValueError(f"{argument} has shape {tuple(given.shape)}; it must be {wanted}, and not empty")
    matrix = given.detach().reshape(-1, given.shape[-1])
    matrix = matrix.float() if matrix.dtype == torch.float64 else matrix
    if lost := int((~matrix.isfinite()).sum()):
        raise ValueError(f"{argument} has {lost} NaN or infinite values; all must be finite in fp32")
    return matrix


def seeded(seed: object) -> torch.Generator:
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise ValueError(f"seed is {seed!r}; it must be a whole number, 0 or more")
    return torch.Generator().manual_seed(seed)


def device_for(x: object, weight: object, device: str | torch.device | None) -> str:
    """The one asked for, else the tensors' own, else the GPU if there is one."""
    homes = [str(each.device) for each in (x, weight) if isinstance(each, torch.Tensor)]
    if device is None and len(set(homes)) > 1:
        raise ValueError(f"x is on {homes[0]} and weight on {homes[1]}; use one device, or give device=")
    chosen = Problem(1, 1, 1, device=str(device or next(iter(homes), ""))).device
    machine_of(chosen)  # says so if there is no such card
    return chosen


def operands(
    x: Source, weight: Source, sizes: tuple[int, int, int], seed: int, device: str | torch.device | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """x [M, K] and weight [N, K]. A generated operand takes its K from a given one."""
    m, n, k = Problem(*sizes).mnk
    generator, given = seeded(seed), {"x": x, "weight": weight}
    found = {name: read(name, each) for name, each in given.items() if not is_generated(each)}
    device = device_for(x, weight, device)
    k = next((each.shape[1] for each in found.values()), k)
    for name, rows in (("x", m), ("weight", n)):
        if name not in found:
            found[name] = generate(str(given[name]), rows, k, generator)
    if found["x"].shape[1] != found["weight"].shape[1]:
        raise ValueError(f"x has K = {k} and weight has shape {tuple(found['weight'].shape)}; weight must be [N, {k}]")
    return found["x"].to(device).contiguous(), found["weight"].to(device).contiguous()
