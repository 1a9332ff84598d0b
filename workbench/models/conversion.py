"""wb.convert, wb.restore and wb.layers."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from ..core.machine import check_device
from ..formats import parse
from ..functional import QTensor, quantize
from ..functional.quantized_operands import emulation
from ..workloads.experts import experts_in
from .calibration import Batch, batches_of
from .expert_conversion import (
    convert_experts,
    converted_experts,
    converted_twin,
    expert_sites,
    format_obstacle,
    restore_experts,
    stacks_in,
)
from .fusion import fuse, fused_pairs
from .lora import ADAPTED
from .methods.aims import Aim
from .methods.blockwise import Fitted, Fitting
from .methods.composition import check_calibration, methods_of
from .methods.folds import forget_folds, has_folds, is_folded, snapshot, unfold, unfold_parameter
from .methods.journal import Journal
from .methods.method import checked_weight
from .plans import Plan
from .quantized_embedding import QuantizedEmbedding, lookup_format_obstacle
from .quantized_experts import STACKS, QuantizedExperts
from .quantized_layer import QuantizedLayer, original_of
from .quantized_linear import QuantizedLinear, is_conv1d, is_linear, weight_of
from .quantized_weight import QuantizedWeight
from .recipes import NAMES_SHOWN, Formats, Site, Spec, assign, check_model, embedding_sites, sites_of, without_weights
from .texts import inputs_in

if TYPE_CHECKING:
    import pandas as pd

Model = TypeVar("Model", bound=nn.Module)

HOOKS = [name for name in vars(nn.Module()) if "hook" in name and "state_dict" not in name]

log = logging.getLogger("workbench")


def replacement(
    layer: Any, formats: Formats, weight: QTensor | None = None, x_scale: torch.Tensor | None = None
) -> nn.Module:
    """Of a linear layer, an embedding or experts. It shares their bias and hooks."""
    if experts_in(layer):
        return converted_twin(layer, formats)
    weight = quantize(weight_of(layer), formats.weight) if weight is None else weight
    made = (
        QuantizedEmbedding(weight, layer)
        if isinstance(layer, nn.Embedding)
        else QuantizedLinear(weight, layer.bias, formats.x, x_scale, transposed=is_conv1d(layer))
    )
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
    if isinstance(held, QuantizedEmbedding):
        return ""
    return emulation(held.x_format, held.format, held.device.type == "cpu")


def _format_of(layer: nn.Module) -> str | None:
    """None unless it is ours."""
    held = layer.down_proj if isinstance(layer, QuantizedExperts) else layer
    return held.format if isinstance(held, QuantizedWeight) else None


def _assigned(sites: Mapping[str, Site], recipe: object) -> dict[str, Aim | str]:
    """Each layer's aim, or why it has none."""
    recipe, ready = without_weights(sites, recipe.recipe if isinstance(recipe, Plan) else recipe)
    found: dict[str, Aim | str] = {}
    for name, formats in assign(sites, recipe).items():
        if isinstance(formats, str):
            found[name] = formats
        elif format := _format_of(layer := sites[name].layer):
            raise ValueError(f"{name} is already {format}; call wb.restore first, or leave it out of the recipe")
        elif isinstance(layer, nn.Embedding) and (why := lookup_format_obstacle(formats.weight, formats.x)):
            raise ValueError(f"{name} cannot take {formats.label}: {why}")
        elif name in ready:
            weight = checked_weight(f"recipe[{name!r}]", ready[name], weight_of(layer), formats.weight)
            found[name] = Aim(formats.weight, formats.x, weight)
        else:
            why = format_obstacle(layer, formats.weight) if experts_in(layer) else ""
            found[name] = why or Aim(formats.weight, formats.x)
    return found


def _put(site: Site, aim: Aim, fitted: Fitted) -> None:
    if experts_in(site.layer):
        return convert_experts(site.layer, fitted.weight, aim.x_format)
    made = replacement(site.layer, Formats(aim.x_format, aim.format), *fitted)
    vars(made)["_original"] = site.layer
    site.put(made)
    if not site.tied or is_folded(site.layer):
        site.layer.weight.data = site.layer.weight.data.cpu()
        unfold_parameter(site.layer, "weight")


def _put_all(model: nn.Module, sites: Mapping[str, Site], fitting: Fitting, on_progress: Any) -> None:
    """Or none."""
    go_back, results = snapshot(model), fitting.run(on_progress)
    try:
        for name, fitted in results:
            _put(sites[name], fitting.aims[name], fitted)
    except BaseException:
        fitted = None  # its memory may be needed
        results.close()
        for site in map(sites.__getitem__, fitting.aims):
            site.put(site.layer)
            if isinstance(site.layer, QuantizedExperts):
                restore_experts(site.layer)
        go_back()
        raise
    finally:
        fuse(model)


def all_sites(model: nn.Module) -> dict[str, Site]:
    return sites_of(model) | expert_sites(model) | embedding_sites(model)


def apply_recipe(
    model: nn.Module,
    recipe: object,
    method: object,
    batches: Sequence[Batch],
    device: torch.device | None,
    journal: Journal,
    on_progress: Callable[[int, int], object] | None = None,
) -> None:
    """`on_progress` is told the layers done, and their total, in the place of a bar."""
    aims = aims_of(sites := all_sites(model), recipe)
    methods = methods_of(method, aims.values())
    batches = batches if methods.have_use_for_calibration(aims.values()) else []
    _put_all(model, sites, Fitting(model, aims, methods, batches, device, journal), on_progress)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def aims_of(sites: Mapping[str, Site], recipe: object) -> dict[str, Aim]:
    return {name: aim for name, aim in _assigned(sites, recipe).items() if isinstance(aim, Aim)}


def _log_outcome(model: nn.Module, assigned: Mapping[str, Aim | str]) -> None:
    linear = {name: model.get_submodule(name) for name in assigned.keys() - embedding_sites(model)}
    left = {name: why for name, why in assigned.items() if isinstance(why, str) and name in linear}
    _report(
        "Left %d of %d linear layers alone", {k: v for k, v in left.items() if not _format_of(linear[k])}, len(linear)
    )
    done = [name for name, aim in assigned.items() if isinstance(aim, Aim)]
    slow = {name: why for name in done if (why := _emulation(held_in(model.get_submodule(name))[-1]))}
    _report("%d of %d converted layers are emulated on this device", slow, len(done))


def held_in(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, QuantizedWeight)]


def convert(
    model: Model,
    recipe: Spec | Mapping[str, Any] | Plan,
    *,
    method: Any = None,
    calibration: Any = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    keep_originals: bool = True,
) -> Model:
    """Quantizes the model's linear layers and experts, in place, and returns it. If it fails, nothing has changed.

    `recipe` is a weight format, a pair of x's format and the weight's, a dict from name patterns to those or to ready
    QTensors, or a Plan. `method` is "rtn", "clip", "gptq", "awq", "smooth", "rotate", "best" or a function, or a list
    of those. By default it is "gptq" where there is a `calibration`, and else "rtn". That is text, a text file's Path,
    token ids [windows, length], or a list of the model's inputs. With a `device`, each block is calibrated there in its
    turn. The original weights wait on the CPU for `restore`, unless `keep_originals` is False. Text is read by
    `tokenizer`, or else by the one that the model's name finds.
    """
    inner, device = check_model(model), None if device is None else check_device(device)
    earlier, assigned = set(held_in(inner)), _assigned(all_sites(inner), recipe)
    aims = [aim for aim in assigned.values() if isinstance(aim, Aim)]
    method = ("rtn" if calibration is None else "gptq") if method is None else method
    check_calibration(methods_of(method, aims), aims, calibration is not None)
    batches = [] if calibration is None else batches_of(inner, inputs_in(inner, calibration, tokenizer))
    apply_recipe(inner, recipe, method, batches, device, Journal())
    _log_outcome(inner, assigned)
    if not keep_originals:
        forget_folds(inner)
        for each in set(held_in(inner)) - earlier:
            vars(each)["_original"] = None
    return model


def converted_sites(model: nn.Module) -> dict[str, Site]:
    """Those whose layers are ours. Each must still have its original, and so must the experts."""
    found = sites_of(model) | embedding_sites(model)
    sites = {name: site for name, site in found.items() if isinstance(site.layer, QuantizedLayer)}
    if has_folds(model) and any(ADAPTED in vars(each) for each in model.modules()):
        raise ValueError("model has an adapter that was fitted to its folded weights, and would not fit the originals")
    held = [(name, site.layer) for name, site in sites.items()]
    held += [(name, each) for name, module in converted_experts(model).items() for each in stacks_in(module)]
    for name, layer in held:
        if original_of(layer) is None:
            raise ValueError(
                f"{name} has no original: it was loaded quantized, converted with keep_originals=False, "
                "or given other weights by load_state_dict"
            )
    return sites


def recalled(layer: QuantizedLayer) -> nn.Module:
    """Its original, as the model's moves and casts since would have left it."""
    original = original_of(layer)
    original.weight.data = original.weight.data.to(layer.device, layer.dtype)
    if is_linear(original):
        original.bias = layer.bias
    recalled: nn.Module = original.train(layer.training)
    return recalled


def restore(model: Model) -> Model:
    """Puts the original layers back, in place, and returns the model.

    They are the same to the bit, also after a method has folded scales or rotations into them.
    """
    inner = check_model(model)
    sites = converted_sites(inner)
    try:
        for module in converted_experts(inner).values():
            restore_experts(module)
        while sites:  # one at a time, so that each quantized weight is freed before the next original comes
            site = sites.popitem()[1]
            site.put(recalled(site.layer))
        unfold(inner)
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
    for name, site in embedding_sites(inner).items():
        rows += [_converted_row(name, site.layer, False)] if isinstance(site.layer, QuantizedEmbedding) else []
    for name, site in expert_sites(inner).items():
        why = site.obstacle or "no recipe has asked for them"
        for part, each in experts_in(site.layer).items():
            rows.append((f"{name}.{part}", each.n, each.k, _dtype_name(each.weights), "", False, each.nbytes, why, ""))
        for part in STACKS if isinstance(site.layer, QuantizedExperts) else ():
            bias = getattr(site.layer, f"{part}_bias", torch.empty(0))
            rows.append(_converted_row(f"{name}.{part}", getattr(site.layer, part), True, bias.nbytes))
    return pd.DataFrame(rows, columns=["layer", "n", "k", "weight", "x", "fused", "bytes", "skipped", "emulated"])
