"""wb.convert, wb.restore and wb.layers."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from ..core.problem import check_one_of
from ..formats import parse
from ..functional import QTensor, quantize
from ..functional.quantized_operands import emulation
from ..workloads.experts import experts_in
from .aims import aims_of
from .calibration import batches_of, device_of
from .expert_conversion import (
    convert_experts,
    converted_experts,
    converted_twin,
    expert_sites,
    format_obstacle,
    nearest,
    restore_experts,
    stacks_in,
)
from .fusion import fuse, fused_pairs
from .gptq import quantize_by_gptq
from .plans import Plan
from .quantized_experts import STACKS, QuantizedExperts
from .quantized_linear import QuantizedLinear, is_conv1d, is_linear, original_of, weight_of
from .quantized_weight import QuantizedWeight
from .recipes import NAMES_SHOWN, Formats, Site, Spec, assign, check_model, sites_of

if TYPE_CHECKING:
    import pandas as pd

Model = TypeVar("Model", bound=nn.Module)

METHODS = ("rtn", "gptq")
HOOKS = [name for name in vars(nn.Module()) if "hook" in name and "state_dict" not in name]

log = logging.getLogger("workbench")


def replacement(layer: Any, formats: Formats, weight: QTensor | None = None) -> nn.Module:
    """Of a linear layer, or of experts. It shares their bias and hooks."""
    if experts_in(layer):
        return converted_twin(layer, formats)
    weight = quantize(weight_of(layer), formats.weight) if weight is None else weight
    made = QuantizedLinear(weight, layer.bias, formats.x, transposed=is_conv1d(layer))
    vars(made).update({name: vars(layer)[name] for name in HOOKS})
    return made.train(layer.training)


@contextmanager
def swapped(sites: Mapping[str, Site], others: Mapping[str, nn.Module]) -> Iterator[None]:
    try:
        for name, other in others.items():
            sites[name].put(other)
        yield
    finally:
        for name in others:
            sites[name].put(sites[name].layer)


def _report(what: str, reasons: Mapping[str, str], total: int) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    lines = [
        ", ".join(names[:NAMES_SHOWN])
        + (f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else "")
        + f": {why}"
        for why, names in by_reason.items()
    ]
    if reasons:
        log.warning(f"{what}; wb.layers lists each.\n  %s", len(reasons), total, "\n  ".join(lines))


def _emulation(held: QuantizedWeight) -> str:
    return emulation(held.x_format, held.format, held.device.type == "cpu")


def _format_of(layer: nn.Module) -> str | None:
    """None unless it is ours."""
    held = layer.down_proj if isinstance(layer, QuantizedExperts) else layer
    return held.format if isinstance(held, QuantizedWeight) else None


def _assigned(sites: Mapping[str, Site], recipe: object) -> dict[str, Formats | str]:
    assigned = assign(sites, recipe.recipe if isinstance(recipe, Plan) else recipe)
    for name, formats in assigned.items():
        if isinstance(formats, Formats):
            if format := _format_of(layer := sites[name].layer):
                raise ValueError(f"{name} is already {format}; call wb.restore first, or leave it out of the recipe")
            assigned[name] = (not is_linear(layer) and format_obstacle(layer, formats.weight)) or formats
    return assigned


def convert(
    model: Model,
    recipe: Spec | Mapping[str, Spec] | Plan,
    *,
    method: str | None = None,
    calibration: Any = None,
    keep_originals: bool = True,
) -> Model:
    """Quantizes the model's linear layers and experts, in place, and returns it. If it fails, nothing has changed.

    `recipe` is a weight format, a pair of x's format and the weight's, a dict from name patterns to those, or a Plan.
    `method` is "rtn", to round to nearest, or "gptq", which needs `calibration`: token ids [windows, length], or a list
    of the model's inputs. By default it is "gptq" just where there is a calibration. The original weights wait on the
    CPU for `restore`, unless `keep_originals` is False.
    """
    inner = check_model(model)
    method = METHODS[calibration is not None] if method is None else method
    check_one_of("method", method, METHODS)
    if method == "rtn" and calibration is not None:
        raise ValueError("calibration is given, but method='rtn' has no use for it; leave it out, or use method='gptq'")
    if method == "gptq" and calibration is None:
        raise ValueError("calibration is None; method='gptq' needs token ids [windows, length], or a list of inputs")
    sites = sites_of(inner) | (experts := expert_sites(inner))
    assigned = _assigned(sites, recipe)
    targets = {name: formats for name, formats in assigned.items() if isinstance(formats, Formats)}
    aims = aims_of({name: each.weight for name, each in targets.items()}, sites)
    weights: Iterator[tuple[str, Any]] = (
        (name, None if name in experts else aim.nearest(weight_of(sites[name].layer))) for name, aim in aims.items()
    )
    if method == "gptq":
        weights = quantize_by_gptq(inner, aims, batches_of(inner, calibration))
    homes = {name: sites[name].layer.weight.device for name in targets if name not in experts}
    stacked = [experts[name].layer for name in targets if name in experts]
    try:
        for name, weight in weights:
            site = sites[name]
            if name in experts:
                convert_experts(site.layer, weight or nearest(site.layer, targets[name].weight), targets[name].x)
                continue
            made = replacement(site.layer, targets[name], weight)
            vars(made)["_original"] = site.layer if keep_originals else None
            site.put(made)
            if not site.tied:
                site.layer.weight.data = site.layer.weight.data.cpu()
        fuse(inner)
    except BaseException:
        made = weight = None  # type: ignore[assignment]  # their memory may be needed
        getattr(weights, "close", bool)()
        for module in stacked:
            if isinstance(module, QuantizedExperts):
                restore_experts(module)
        for name, home in homes.items():
            sites[name].put(sites[name].layer)
            sites[name].layer.weight.data = sites[name].layer.weight.data.to(home)
        fuse(inner)
        raise
    for stack in () if keep_originals else (each for module in stacked for each in stacks_in(module)):
        vars(stack)["_original"] = None
    left = {name: why for name, why in assigned.items() if isinstance(why, str) and not _format_of(sites[name].layer)}
    _report("Left %d of %d linear layers alone", left, len(sites))
    ours: dict[str, Any] = {
        name: inner.get_submodule(f"{name}.{STACKS[1]}" if name in experts else name) for name in targets
    }
    slow = {name: why for name, each in ours.items() if (why := _emulation(each))}
    _report("%d of %d converted layers are emulated on this device", slow, len(ours))
    if device_of(inner).type == "cuda" or any(home.type == "cuda" for home in homes.values()):
        torch.cuda.empty_cache()
    return model


def converted_sites(model: nn.Module) -> dict[str, Site]:
    """Those whose layers are ours. Each must still have its original, and so must the experts."""
    sites = {name: site for name, site in sites_of(model).items() if isinstance(site.layer, QuantizedLinear)}
    held = [(name, site.layer) for name, site in sites.items()]
    held += [(name, each) for name, module in converted_experts(model).items() for each in stacks_in(module)]
    for name, layer in held:
        if original_of(layer) is None:
            raise ValueError(
                f"{name} has no original: it was loaded quantized, converted with keep_originals=False, "
                "or given other weights by load_state_dict"
            )
    return sites


def recalled(layer: QuantizedLinear) -> nn.Module:
    """Its original, as the model's moves and casts since would have left it."""
    original = original_of(layer)
    original.weight.data = original.weight.data.to(layer.device, layer.dtype)
    original.bias = layer.bias
    recalled: nn.Module = original.train(layer.training)
    return recalled


def restore(model: Model) -> Model:
    """Puts the original layers back, in place, and returns the model."""
    inner = check_model(model)
    sites = converted_sites(inner)
    try:
        for module in converted_experts(inner).values():
            restore_experts(module)
        while sites:  # one at a time, so that each quantized weight is freed before the next original comes
            site = sites.popitem()[1]
            site.put(recalled(site.layer))
    finally:
        fuse(inner)
    return model


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _converted_row(name: str, held: Any, fused: bool, more_bytes: int = 0) -> tuple[Any, ...]:
    weight, x = held.weight, parse(held.x_format).label if held.x_format else ""
    return name, *weight.shape[-2:], weight.format, x, fused, weight.nbytes + more_bytes, "", _emulation(held)


def layers(model: nn.Module) -> "pd.DataFrame":
    """A row for each linear layer and stack of experts: its formats and bytes, and why it is skipped or emulated."""
    import pandas as pd

    inner, rows = check_model(model), []
    fused = {each for gate, (up, _) in fused_pairs(inner).items() for each in (gate, up)}
    for name, site in sites_of(inner).items():
        layer = site.layer
        if isinstance(layer, QuantizedLinear):
            rows.append(_converted_row(name, layer, layer in fused))
        else:
            lazy = isinstance(layer.weight, nn.UninitializedParameter)
            weight = torch.empty(0, 0) if lazy else weight_of(layer)
            why = site.obstacle or site.caution or "no recipe has asked for it"
            rows.append((name, *weight.shape, _dtype_name(weight), "", False, weight.nbytes, why, ""))
    for name, site in expert_sites(inner).items():
        why = site.obstacle or "no recipe has asked for them"
        for part, each in experts_in(site.layer).items():
            rows.append((f"{name}.{part}", each.n, each.k, _dtype_name(each.weights), "", False, each.nbytes, why, ""))
        for part in STACKS if isinstance(site.layer, QuantizedExperts) else ():
            bias = getattr(site.layer, f"{part}_bias", torch.empty(0))
            rows.append(_converted_row(f"{name}.{part}", getattr(site.layer, part), True, bias.nbytes))
    return pd.DataFrame(rows, columns=["layer", "n", "k", "weight", "x", "fused", "bytes", "skipped", "emulated"])
