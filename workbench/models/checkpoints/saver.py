"""wb.save."""

import copy
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ...core.errors import needed
from ...functional import quantize
from ...store.tuned_tables import write_table_for
from ...workloads.skeletons import config_of, skeleton_of
from ..expert_conversion import expert_problems
from ..fusion import problems
from ..methods.aims import Aim
from ..quantized_embedding import QuantizedEmbedding
from ..quantized_experts import Stack, weights_of
from ..quantized_layer import QuantizedLayer
from ..quantized_linear import is_linear, weight_of
from ..recipes import Formats
from ..roles import output_layers, stacked_experts
from . import companions, own_record, split_experts
from .compressed_layout import Scheme
from .compressed_writer import layer_tensors, quantization_config, scheme_of
from .other_loaders import (
    VLLM_EMBEDDINGS,
    transformers_experts_trouble,
    transformers_trouble,
    vllm_experts_trouble,
    vllm_trouble,
)
from .own_record import CONV1D_CODES, TUNED
from .settings import CONFIG, GENERATION_CONFIG
from .staging import check_swappable, staged
from .stored_layers import Layer
from .tensor_files import write_file, write_shards

IDLE_OPTIONS = {"max_shard_size", "safe_serialization", "save_original_format", "save_peft_format", "token"}


@dataclass(frozen=True, repr=False)
class Saved:
    folder: Path
    loaders: dict[str, str]  # why each cannot take the folder; empty for one that can

    def __repr__(self) -> str:
        verdicts = (f"  {name}: {f'no; {why}' if why else 'yes'}" for name, why in self.loaders.items())
        return "\n".join([f"Saved in {self.folder}. It loads in", *verdicts])


def _intact_ties(model: Any) -> dict[str, str] | None:
    """Each tied copy's source. None if the config asks for a tie that is broken, as by a quantized head."""
    try:
        ties: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
    except ValueError:  # one end of a tie is no parameter any more
        return None
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return ties if all(name in held and held[name] is held.get(source) for name, source in ties.items()) else None


def _outline(model: torch.nn.Module, ours: Iterable[str]) -> dict[str, object]:
    """Each module's class and each tensor's shape, but for the layers that are quantized."""
    modules = model.named_modules(remove_duplicate=False)
    found: dict[str, object] = {name: type(each).__name__ for name, each in modules if name}
    found |= {name: list(each.shape) for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    skipped = set(ours)
    return {name: each for name, each in found.items() if not {name, name.rpartition(".")[0]} & skipped}


class _Checkpoint:
    """All that is written of a model, worked out and checked before any file is."""

    def __init__(self, model: Any) -> None:
        if getattr(model.config, "quantization_config", None):
            raise ValueError("model was quantized by another library; load its checkpoint with wb.load first")
        named = dict(model.named_modules(remove_duplicate=False))
        self._model = model
        self._modules = {name: each for name, each in named.items() if isinstance(each, QuantizedLayer)}
        tables = [name for name, each in named.items() if isinstance(each, QuantizedEmbedding)]
        self._stacks = {name: each for name, each in named.items() if isinstance(each, Stack)}
        self.layers = {name: Layer(each.weight, each.x_format, each.x_scale) for name, each in self._modules.items()}
        self.layers |= (experts := dict(split_experts.layers_of(model)))
        self.schemes = {name: scheme_of(name, layer) for name, layer in self.layers.items()}
        self.conv1d = {name: self.schemes.pop(name) for name, each in self._modules.items() if each.transposed}
        ties = _intact_ties(model)
        self._plain = self._plain_tensors(ties or {})
        self.config = config = copy.deepcopy(model.config)
        theirs = (each for each in type(model).__mro__ if each.__module__.startswith("transformers.models."))
        own_class = next(theirs, type(model))
        config.architectures, config.dtype = [own_class.__name__], model.dtype
        if ties is None:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        skeleton = self._checked_skeleton()
        unquantized = [name for name, each in named.items() if isinstance(each, torch.nn.Linear)]
        dense = {name: each for name, each in self.schemes.items() if name not in experts}
        routed = {name: self.schemes[name] for name in experts}
        self.loaders = {
            "wb.load": "",
            "transformers": transformers_experts_trouble(model, routed) or transformers_trouble(skeleton, dense),
            "vLLM": vllm_trouble(self.schemes, self.layers, unquantized)
            or vllm_experts_trouble(model, routed)
            or VLLM_EMBEDDINGS * bool(tables),
        }
        if self.schemes:
            # To vLLM, "Linear" takes in experts and their routers, and leaves out a head.
            has_head = not set(output_layers(model)).isdisjoint(self._modules.values())
            targets = dense | {split_experts.pattern(name): each for name, each in routed.items()}
            by_name = bool(routed or stacked_experts(model) or tables) or has_head
            config.quantization_config = quantization_config(targets, unquantized, by_name)
            split_experts.split(model, self._plain)

    def _plain_tensors(self, tied: Mapping[str, str]) -> dict[str, torch.Tensor]:
        """All but the quantized weights, and the copies that transformers ties again on loading."""
        state = self._model.state_dict()
        ours = self._modules | self._stacks
        tensors = {name: each for name, each in state.items() if name.rpartition(".")[0] not in ours}
        tensors |= {f"{name}.bias": each.bias for name, each in self._modules.items() if each.bias is not None}
        for name, tensor in (tensors | {f"{name}.weight": each.codes for name, each in ours.items()}).items():
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; an offloaded or empty model cannot be saved")
        return {name: tensor for name, tensor in tensors.items() if name not in tied}

    def _checked_skeleton(self) -> Any:
        """A loader builds the model from its config, so it must still be what that describes."""
        skeleton = skeleton_of(config_of(self.config.to_diff_dict()))
        held, built = (_outline(each, self._modules | self._stacks) for each in (self._model, skeleton))
        rebuilt = dict(skeleton.named_modules(remove_duplicate=False))
        for name, layer in self._modules.items():
            held[name] = [*layer.weight.shape[:: -1 if layer.transposed else 1], layer.bias is not None]
            if hasattr(other := rebuilt.get(name), "weight"):
                built[name] = [*other.weight.shape, getattr(other, "bias", None) is not None]  # type: ignore[union-attr]
        for name, stack in self._stacks.items():
            owner, _, leaf = name.rpartition(".")
            held[name] = list(stack.weight.shape)
            if leaf in getattr(rebuilt.get(owner), "_parameters", ()):
                built[name] = list(weights_of(rebuilt[owner], leaf).shape)
        for name in held | built:
            if held.get(name) != built.get(name):
                raise ValueError(
                    f"{name} is {held.get(name, 'absent')} in the model, and {built.get(name, 'absent')} by its "
                    "config, so nothing could load it; merge or remove what was added, as an adapter, "
                    "or save its state_dict"
                )
        return skeleton

    def _coded(self, schemes: Mapping[str, Scheme]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, scheme in schemes.items():
            yield from layer_tensors(name, self.layers[name], scheme)

    def write(self, stage: Path, files: Mapping[str, str]) -> None:
        conv1d_config = quantization_config(self.conv1d, [], False) if self.conv1d else None
        metadata = own_record.metadata(self.layers, conv1d_config, files)
        if self.conv1d:
            write_file(stage / CONV1D_CODES, dict(self._coded(self.conv1d)), metadata)
        self.config.to_json_file(stage / CONFIG)
        if self._model.can_generate():
            self._model.generation_config.to_json_file(stage / GENERATION_CONFIG)
        weights = ((name, self.layers[name].weight.to("cpu")) for name in self.conv1d)
        dequantized = ((f"{name}.weight", weight.dequantize(self._model.dtype).T) for name, weight in weights)
        write_shards(stage, chain(self._plain.items(), self._coded(self.schemes), dequantized), metadata)


def _write(model: Any, checkpoint: _Checkpoint, folder: Path, tokenizer: Any) -> None:
    with staged(folder, lambda path: companions.earlier_save(path).names | {TUNED}) as (stage, replaced):
        earlier, written = companions.earlier_save(folder), set[str]()
        if tokenizer is not None:
            written, in_the_way = companions.write_tokenizer(tokenizer, folder, stage, earlier)
            replaced |= in_the_way
        elif (source := getattr(model, "name_or_path", "")) and Path(source).expanduser().resolve() == folder:
            written = earlier.companions - {TUNED}  # the model came from here, so this is its own tokenizer
            for name in written:
                companions.copy(folder / name, stage / name)
        is_ours = TUNED in earlier.companions or not (folder / TUNED).exists()
        write_table_for(
            lambda m: problems(model, m) + expert_problems(model, m),
            stage / TUNED,
            folder / TUNED,
            keep_others=not is_ours,
        )
        checkpoint.write(
            stage, {name: companions.digest(stage / name) for name in written | ({TUNED} if is_ours else set())}
        )


def loaders_of(model: Any) -> dict[str, str]:
    return _Checkpoint(model).loaders


def check_folder(folder: Path) -> None:
    """Raises as a save there would."""
    needed("compressed_tensors", "wb.save")
    companions.earlier_save(path := folder.expanduser().resolve())
    check_swappable(path)
    tempfile.TemporaryFile(dir=next(each for each in path.parents if each.exists())).close()


def check_formats(layers: Mapping[str, torch.nn.Module], formats: Formats) -> None:
    """Raises as a save would, with these layers converted by a calibration."""
    x_scale = torch.ones(()) if Aim(formats.weight, formats.x).has_static_scale else None
    for k, name in {weight_of(each).shape[1]: name for name, each in layers.items() if is_linear(each)}.items():
        scheme_of(name, Layer(quantize(torch.ones(1, k), formats.weight), formats.x, x_scale))


def _save(model: Any, folder: Any, tokenizer: Any, needed_loader: str = "wb.load") -> Saved:
    whole: Any = getattr(model, "_orig_mod", model)  # within torch.compile's wrapper
    if not isinstance(whole, needed("transformers", "wb.save").PreTrainedModel):
        raise TypeError(f"model is a {type(whole).__name__}; wb.save takes a transformers model. Save its state_dict")
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder is {folder!r}; it must be a path")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; it must be a tokenizer or a processor")
    checkpoint, path = _Checkpoint(whole), Path(folder).expanduser().resolve()
    if why := checkpoint.loaders[needed_loader]:
        raise ValueError(f"{needed_loader} could not load this model back: {why}. Use wb.save, and then wb.load")
    if checkpoint.conv1d:
        warnings.warn(
            f"compressed-tensors has no Conv1D, so other loaders get {len(checkpoint.conv1d)} layers dequantized, "
            f"with unquantized inputs. wb.load reads their codes from {CONV1D_CODES}",
            stacklevel=3,
        )
    for loader, why in checkpoint.loaders.items():
        if why:
            warnings.warn(f"{loader} cannot load this folder: {why}", stacklevel=3)
    _write(whole, checkpoint, path, tokenizer)
    return Saved(path, checkpoint.loaders)


def save(model: torch.nn.Module, folder: str | os.PathLike[str], tokenizer: Any = None) -> Saved:
    """Writes a transformers model as compressed-tensors, with its `tokenizer`, and its winners in `tuned.json`.

    The folder changes in one step or not at all. An earlier save in it is replaced, and the user's own files stay.
    The result's `loaders` say whether transformers and vLLM can take it, and a warning says so where one cannot.
    """
    return _save(model, folder, tokenizer)


def save_as_asked(
    model: Any, folder: Any, is_main_process: bool = True, state_dict: Any = None, **options: Any
) -> None:
    """In the place of `save_pretrained`, for a model that holds quantized layers."""
    for name, value in {"state_dict": state_dict, **options}.items():
        if value and name not in IDLE_OPTIONS:
            raise ValueError(f"this model holds quantized layers, so wb.save writes it, and that takes no {name}")
    if is_main_process:
        _save(model, folder, None, "transformers")
