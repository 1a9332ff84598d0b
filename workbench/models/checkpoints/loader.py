"""wb.load."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...core.errors import naming, needed
from ...functional.checks import FLOATS
from ...workloads.skeletons import config_of, skeleton_of
from ..conversion import replacement
from ..fusion import fuse
from ..quantized_embedding import lookup_format_obstacle, lookup_obstacle
from ..quantized_experts import STACKS
from ..quantized_linear import is_linear, weight_of
from ..recipes import Formats
from ..roles import is_plain_product
from . import split_experts
from .reader import Checkpoint, Source, read_checkpoint
from .settings import CONFIG, GENERATION_CONFIG
from .tensor_files import read_object

Find = Callable[[str], tuple[str | None, Any]]

# Stored tensors that change no result: constants that the model makes anew, and the scales of a quantized cache.
HARMLESS = re.compile(
    r".*\.(inv_freq|masked_bias|(attn|attention)\.bias|causal_mask|(k|v|kv|q|prob)_(scale|zero_point))"
)


class ScaledActivation(nn.Module):
    """Where AWQ cannot fold a layer's scales into the layer before it, it divides the activation by them."""

    def __init__(self, activation: nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = self.act(x) / self.scales
        return scaled


def _key_finder(skeleton: Any) -> Find:
    """For a stored name: its key, and if it is merged there. transformers has renamed many since they were written."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    changes, expected = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings, merges = ([each for each in changes if isinstance(each, k)] for k in (WeightRenaming, WeightConverter))

    def find(name: str) -> tuple[str | None, Any]:
        key, merged = rename_source_key(name, renamings, merges, skeleton.base_model_prefix, expected)
        if key not in expected:
            key, merged = rename_source_key(name, [], [], skeleton.base_model_prefix, expected)
        return key if key in expected else None, merged

    return find


def _experts(skeleton: Any, checkpoint: Checkpoint, find: Find) -> dict[str, tuple[str, split_experts.Gathered]]:
    """Each stored name's module and stacks. Their layers leave the checkpoint, and stand-ins join it."""
    found = {}
    matches = [each for layer in checkpoint.layers if (each := split_experts.PROJECTION.fullmatch(layer))]
    for prefix in dict.fromkeys(each[1] for each in matches):
        if key := find(f"{prefix}.{STACKS[1]}")[0]:
            module = skeleton.get_submodule(place := key.rpartition(".")[0])
            found[prefix] = place, split_experts.gather(prefix, module, checkpoint.layers)
            for name in STACKS:
                shape = module.get_parameter(name).shape
                checkpoint.tensors[f"{prefix}.{name}"] = torch.zeros((), dtype=checkpoint.dtype).expand(shape)
    for layer in (each[0] for each in matches if each[1] in found):
        _drop_zero_bias(checkpoint.tensors, layer)
    return found


def _drop_zero_bias(state: dict[str, torch.Tensor], layer: str) -> None:
    """AutoGPTQ gives every layer a bias, of zeros where the model has none."""
    if (bias := state.pop(f"{layer}.bias", None)) is not None and bias.any():
        raise ValueError(f"{layer}.bias is not 0, but by {CONFIG} that layer has no bias")


def _places(skeleton: Any, checkpoint: Checkpoint, find: Find) -> dict[str, str]:
    """The module of each quantized layer."""
    places = {}
    for layer, (weight, x_format, _) in checkpoint.layers.items():
        key, merged = find(name := f"{layer}.weight")
        if key is None:
            if any(re.search(spare, name) for spare in skeleton._keys_to_ignore_on_load_unexpected or ()):
                continue
            raise ValueError(f"{name} has no place in the {type(skeleton).__name__} of {CONFIG}")
        places[layer] = key.rpartition(".")[0]
        is_table = isinstance(module := skeleton.get_submodule(places[layer]), nn.Embedding)
        if is_table and (why := lookup_obstacle(module) or lookup_format_obstacle(weight._form.name, x_format)):
            raise ValueError(f"{name} is quantized, but {why}; wb.read_weights reads it")
        if merged or not (is_table or is_linear(module)):
            raise ValueError(
                f"{name} is quantized, but transformers holds it in {key}, which is no linear layer of its own; "
                "wb.read_weights reads it"
            )
        if not (is_table or is_plain_product(module)):
            raise ValueError(
                f"{name} is quantized, but {type(module).__name__} is more than a product; wb.read_weights reads it"
            )
        if (due := weight_of(module).shape) != weight.shape:
            raise ValueError(f"{name} has shape {list(weight.shape)}; by {CONFIG} it must be {list(due)}")
    return places


def _untie(skeleton: Any, places: dict[str, str]) -> None:
    """Once either is quantized, the head is no longer the embedding."""
    ties = skeleton.all_tied_weights_keys
    if any(f"{place}.weight" in (*ties, *ties.values()) for place in places.values()):
        skeleton.config.tie_word_embeddings = skeleton.config.get_text_config().tie_word_embeddings = False


def _state(skeleton: Any, checkpoint: Checkpoint, places: dict[str, str]) -> dict[str, torch.Tensor]:
    """For each quantized weight, a stand-in that has its shape and takes no memory."""
    state = dict(checkpoint.tensors)
    split_experts.join(skeleton, state)
    for layer, place in places.items():
        module = skeleton.get_submodule(place)
        state[f"{layer}.weight"] = torch.zeros((), dtype=checkpoint.dtype).expand(module.weight.shape)
        if getattr(module, "bias", None) is None:
            _drop_zero_bias(state, layer)
    return state


def _place_leftover(model: Any, name: str, checkpoint: Checkpoint) -> None:
    """A head or a layer that this architecture lacks may be dropped. A tensor within a layer that runs may not."""
    modules, owner = dict(model.named_modules(remove_duplicate=False)), name
    while owner not in modules:
        owner = owner.rpartition(".")[0]
    is_leaf, tensor = not any(modules[owner].children()), checkpoint.tensors.get(name)
    if name == f"{owner}.scales" and tensor is not None and tensor.dim() == 1 and not modules[owner].state_dict():
        model.set_submodule(owner, ScaledActivation(modules[owner], tensor.to(checkpoint.dtype)))
    elif (is_leaf or re.search(r"\.\d+(\.|$)", owner)) and not HARMLESS.fullmatch(name):
        raise ValueError(
            f"{name} has no place in the {type(model).__name__} of {CONFIG}, which would differ without it"
        )


def _built(checkpoint: Checkpoint) -> Any:
    transformers = needed("transformers", "wb.load")
    if not checkpoint.config:
        raise ValueError(f"it has no {CONFIG}; wb.read_weights reads the tensors without one")
    skeleton = skeleton_of(config_of(checkpoint.config))
    find = _key_finder(skeleton)
    experts = _experts(skeleton, checkpoint, find)
    places = _places(skeleton, checkpoint, find)
    _untie(skeleton, places)
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=_state(skeleton, checkpoint, places),
        dtype=checkpoint.dtype,
        ignore_mismatched_sizes=True,  # reported below, by name
        output_loading_info=True,
    )
    if report["mismatched_keys"]:
        name, found, due = min(report["mismatched_keys"])
        raise ValueError(f"{name} has shape {list(found)}; by {CONFIG} it must be {list(due)}")
    if report["missing_keys"]:
        raise ValueError(f"{min(report['missing_keys'])} is missing")
    for layer, place in places.items():
        module, (weight, x_format, x_scale) = model.get_submodule(place), checkpoint.layers[layer]
        weight = weight._standing_for(module.weight.dtype)
        model.set_submodule(place, replacement(module, Formats(x_format, weight._form.name), weight, x_scale))
    for place, gathered in experts.values():
        gathered.put(model.get_submodule(place))
    for name in sorted(report["unexpected_keys"]):
        _place_leftover(model, name, checkpoint)
    if model.can_generate():
        path = checkpoint.folder / GENERATION_CONFIG
        if path.is_file():
            model.generation_config = transformers.GenerationConfig.from_dict(read_object(path))
    return model


def load(folder: Source, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Any:
    """A transformers model whose quantized layers run on our kernels. `folder` may also be a name on Hugging Face.

    It goes to `device`, by default the CPU. `dtype` is that of its activations and unquantized tensors, by default
    the checkpoint's; codes and scales stay as they are stored.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, torch.bfloat16 or torch.float32")
    try:
        target = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {device!r}; it must be one device, such as 'cpu' or 'cuda:0'") from None
    with naming(folder):
        model = _built(read_checkpoint(folder, dtype))
    model.name_or_path = model.config.name_or_path = str(folder)
    fuse(model.to(target))
    return model.eval()
