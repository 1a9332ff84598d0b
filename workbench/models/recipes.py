"""Which of a model's layers can be converted, and what a recipe asks of each."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from ..formats import parse, parse_narrow
from ..functional import QTensor
from ..functional.checks import FLOATS
from .quantized_embedding import QuantizedEmbedding, lookup_obstacle
from .quantized_layer import QuantizedLayer
from .quantized_linear import QuantizedLinear, is_linear
from .roles import adapters, is_plain_product, output_layers, routers

Spec = str | Sequence[str] | None
NAMES_SHOWN = 4


class Formats(NamedTuple):
    x: str | None
    weight: str

    @property
    def spec(self) -> str | tuple[str, str]:
        return (self.x, self.weight) if self.x else self.weight

    @property
    def label(self) -> str:
        return " × ".join(parse(name).label for name in self if name)

    @property
    def bits(self) -> int:
        return parse(self.weight).bits


def formats_of(given: object, argument: str) -> Formats | None:
    """None leaves a layer alone, and so does an unquantized format."""
    if given is None:
        return None
    pair = (None, given) if isinstance(given, str) else given
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(
            f"{argument} is {given!r}; it must be a format such as 'int4/g128', or a pair of x's and the weight's"
        )
    x, weight = pair[0] and parse_narrow(pair[0], argument), parse_narrow(pair[1], argument)
    x_name = x.name if x and x.quantized else None
    if x_name and not weight.quantized:
        raise ValueError(f"{argument} is {given!r}; with x quantized, the weight must be too")
    return Formats(x_name, weight.name) if weight.quantized else None


def entries_of(text: str) -> list[Any]:
    """Formats with commas between them. A pair is written `x's * the weight's`."""
    pairs = [tuple(re.split("[*×]", entry)) for entry in text.split(",") if entry.strip()]
    return [pair if len(pair) > 1 else pair[0].strip() for pair in pairs]


def check_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as a pipeline's unet")
    return getattr(model, "_orig_mod", model)  # what torch.compile wrapped


def _obstacle(layer: Any, parent: nn.Module) -> str:
    weight = layer._parameters.get("weight")
    if isinstance(layer, QuantizedLayer):
        return ""
    if type(weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if getattr(layer, "bias", None) is not layer._parameters.get("bias"):
        return "its bias is not a plain parameter"
    if "forward" in vars(layer) and not hasattr(layer, "_hf_hook"):
        return "its forward has been replaced"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention uses its weight, and never calls it"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on the {weight.device.type} device"
    if weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}"
    if not weight.numel():
        return "its weight is empty"
    if isinstance(layer, nn.Embedding):
        return lookup_obstacle(layer)
    return "" if is_plain_product(layer) else f"{type(layer).__name__} has a forward of its own"


class Site(NamedTuple):
    """A layer, ours or not, and where it hangs."""

    layer: Any
    places: list[tuple[nn.Module, str]]  # one module may be the child of several
    obstacle: str  # why it cannot be converted
    caution: str  # why it is converted only if asked for by name
    tied: bool

    def put(self, layer: nn.Module) -> None:
        for parent, name in self.places:
            parent._modules[name] = layer


def _sites(model: nn.Module, roles: Mapping[nn.Module, str]) -> dict[str, Site]:
    """Of these layers, by each one's first name."""
    holders = Counter(id(weight) for each in model.modules() for weight in each._parameters.values())
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[nn.Module, tuple[str, Site]] = {}
    for name, layer in modules.items():
        if name and layer in roles:
            path, _, leaf = name.rpartition(".")
            tied = (weight := layer._parameters.get("weight")) is not None and holders[id(weight)] > 1
            caution = roles[layer] or ("its weight is tied" if tied else "")
            site = Site(layer, [], _obstacle(layer, modules[path]), caution, tied)
            found.setdefault(layer, (name, site))[1].places.append((modules[path], leaf))
    return dict(found.values())


def embedding_sites(model: nn.Module) -> dict[str, Site]:
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | QuantizedEmbedding))
    return _sites(model, dict.fromkeys(tables, "it is an embedding"))


def sites_of(model: nn.Module) -> dict[str, Site]:
    """Of the linear layers."""
    layers = [each for each in model.modules() if is_linear(each) or isinstance(each, QuantizedLinear)]
    roles = dict.fromkeys(routers(model), "it is a router") | dict.fromkeys(adapters(model), "it is an adapter's")
    roles |= dict.fromkeys(output_layers(model), "it is the output layer")
    if not (found := _sites(model, {each: roles.get(each, "") for each in layers})):
        is_one = is_linear(model) or isinstance(model, QuantizedLinear)
        advice = "wrap a single layer in nn.Sequential" if is_one else "it must hold an nn.Linear or a Conv1D"
        raise ValueError(f"model is a {type(model).__name__} with no linear layer inside; {advice}")
    return found


def _matches(name: str, pattern: str) -> bool:
    """Any run of a name's dotted parts will do."""
    return name == pattern or fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _pattern_for(name: str, patterns: Sequence[str]) -> str | None:
    def precision(pattern: str) -> tuple[bool, int]:
        return pattern == name, len(pattern.replace("*", ""))

    return name if name in patterns else max((p for p in patterns if _matches(name, p)), key=precision, default=None)


def without_weights(sites: Mapping[str, Site], recipe: object) -> tuple[object, dict[str, QTensor]]:
    """The recipe with a format in the place of each ready QTensor; and those, by their layers' names."""
    if not isinstance(recipe, Mapping):
        return recipe, {}
    plain, ready = {}, {}
    for pattern, spec in recipe.items():
        x, weight = spec if isinstance(spec, tuple | list) and len(spec) == 2 else (None, spec)
        if isinstance(weight, QTensor):
            names = [pattern] if pattern in sites else [name for name in sites if _matches(name, pattern)]
            if len(names) != 1 or not hasattr(sites[names[0]].layer, "weight"):
                raise ValueError(f"recipe[{pattern!r}] is a QTensor, so it must match one linear layer or embedding")
            pattern, spec, ready[names[0]] = names[0], (x, weight._form.name), weight
        plain[pattern] = spec
    return plain, ready


def assign(sites: Mapping[str, Site], recipe: object) -> dict[str, Formats | str]:
    """Each layer's formats, or why it has none."""
    if not isinstance(recipe, Mapping) and not formats_of(recipe, "recipe"):
        raise ValueError(f"recipe is {recipe!r}, which quantizes nothing; give a format such as 'int4/g128'")
    specs = dict(recipe) if isinstance(recipe, Mapping) else {"*": recipe}
    for pattern in specs:
        if not isinstance(pattern, str) or not (pattern in sites or any(_matches(name, pattern) for name in sites)):
            names = ", ".join(list(sites)[:NAMES_SHOWN])
            raise ValueError(
                f"recipe has the pattern {pattern!r}, which matches no linear layer; the first are {names}"
            )
    asked = {key: formats_of(spec, f"recipe[{key!r}]") for key, spec in specs.items()}
    found: dict[str, Formats | str] = {}
    for name, site in sites.items():
        pattern = _pattern_for(name, list(asked))
        if pattern is None or (formats := asked[pattern]) is None:
            found[name] = site.obstacle or site.caution or "the recipe leaves it alone"
        else:
            by_name = pattern.strip("*").endswith(name.rpartition(".")[2])
            found[name] = site.obstacle or ("" if by_name else site.caution) or formats
    return found
