"""wb.convert, wb.restore and wb.layers."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from ..core.problem import check_one_of
from ..functional import QTensor, quantize
from .calibration import batches_of
from .fusion import fuse, fused_pairs
from .gptq import quantize_by_gptq
from .plans import Plan
from .quantized_linear import QuantizedLinear, is_conv1d, original_of, weight_of
from .recipes import NAMES_SHOWN, Formats, Site, Spec, assign, check_model, sites_of
from .roles import stacked_experts

if TYPE_CHECKING:
    import pandas as pd

Model = TypeVar("Model", bound=nn.Module)

METHODS = ("rtn", "gptq")
HOOKS = [name for name in vars(nn.Module()) if "hook" in name and "state_dict" not in name]

STACKED = "experts that are held as one tensor cannot be converted"

log = logging.getLogger("workbench")


def replacement(layer: Any, formats: Formats, weight: QTensor | None = None) -> QuantizedLinear:
    """It shares the layer's bias and hooks."""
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


def _report(reasons: Mapping[str, str], total: int) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    lines = [
        ", ".join(names[:NAMES_SHOWN])
        + (f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else "")
        + f": {why}"
        for why, names in by_reason.items()
    ]
    log.warning(
        "Left %d of %d linear layers alone; wb.layers lists each.\n  %s", len(reasons), total, "\n  ".join(lines)
    )


def _targets(sites: Mapping[str, Site], assigned: Mapping[str, Formats | str]) -> dict[str, Formats]:
    targets = {name: formats for name, formats in assigned.items() if isinstance(formats, Formats)}
    for name in targets:
        if isinstance(layer := sites[name].layer, QuantizedLinear):
            raise ValueError(f"{name} is already {layer.format}; call wb.restore first, or leave it out of the recipe")
    return targets


def convert(
    model: Model,
    recipe: Spec | Mapping[str, Spec] | Plan,
    *,
    method: str | None = None,
    calibration: Any = None,
    keep_originals: bool = True,
) -> Model:
    """Swaps the model's linear layers for quantized ones, in place, and returns it. If it fails, nothing has changed.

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
    sites = sites_of(inner)
    assigned = assign(sites, recipe.recipe if isinstance(recipe, Plan) else recipe)
    targets = _targets(sites, assigned)
    weights: Iterator[tuple[str, QTensor | None]] = iter(dict.fromkeys(targets).items())
    if method == "gptq":
        formats = {name: each.weight for name, each in targets.items()}
        weights = quantize_by_gptq(inner, formats, batches_of(inner, calibration))
    homes = {name: sites[name].layer.weight.device for name in targets}
    try:
        for name, weight in weights:
            site = sites[name]
            made = replacement(site.layer, targets[name], weight)
            vars(made)["_original"] = site.layer if keep_originals else None
            site.put(made)
            if not site.tied:
                site.layer.weight.data = site.layer.weight.data.cpu()
        fuse(inner)
    except BaseException:
        made = weight = None  # type: ignore[assignment]  # their memory may be needed
        getattr(weights, "close", bool)()
        for name, home in homes.items():
            sites[name].put(sites[name].layer)
            sites[name].layer.weight.data = sites[name].layer.weight.data.to(home)
        fuse(inner)
        raise
    reasons = {
        name: why
        for name, why in assigned.items()
        if isinstance(why, str) and not isinstance(sites[name].layer, QuantizedLinear)
    }
    experts = dict.fromkeys(stacked_experts(inner), STACKED)
    if reasons or experts:
        _report(reasons | experts, len(sites) + len(experts))
    if any(home.type == "cuda" for home in homes.values()):
        torch.cuda.empty_cache()
    return model


def converted_sites(model: nn.Module) -> dict[str, Site]:
    """Those whose layers are ours. Each must still have its original."""
    sites = {name: site for name, site in sites_of(model).items() if isinstance(site.layer, QuantizedLinear)}
    for name, site in sites.items():
        if original_of(site.layer) is None:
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
        while sites:  # one at a time, so that each quantized weight is freed before the next original comes
            site = sites.popitem()[1]
            site.put(recalled(site.layer))
    finally:
        fuse(inner)
    return model


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def layers(model: nn.Module) -> "pd.DataFrame":
    """A row for each linear layer and stack of experts: its formats, its bytes, and if it is not converted, why."""
    import pandas as pd

    inner, rows = check_model(model), []
    fused = {each for gate, (up, _) in fused_pairs(inner).items() for each in (gate, up)}
    for name, site in sites_of(inner).items():
        layer = site.layer
        if isinstance(layer, QuantizedLinear):
            rows.append(
                (name, *layer.weight.shape, layer.format, layer.x_format or "", layer in fused, layer.weight.nbytes, "")
            )
        else:
            lazy = isinstance(layer.weight, nn.UninitializedParameter)
            weight = torch.empty(0, 0) if lazy else weight_of(layer)
            why = site.obstacle or site.caution or "no recipe has asked for it"
            rows.append((name, *weight.shape, _dtype_name(weight), "", False, weight.nbytes, why))
    for name, experts in stacked_experts(inner).items():
        rows.append((name, experts.n, experts.k, _dtype_name(experts.weights), "", False, experts.nbytes, STACKED))
    return pd.DataFrame(rows, columns=["layer", "n", "k", "weight", "x", "fused", "bytes", "skipped"])
