"""wb.save."""

import copy
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ...measure.store import user_store
from ...measure.timer import FINAL
from ...tuning import export_tuned
from ..fusion import problems
from ..quantized_linear import QuantizedLinear
from . import own_record
from .compressed_layout import Scheme
from .compressed_writer import layer_tensors, quantization_config, scheme_of
from .extras import needed
from .own_record import CONV1D_CODES, TUNED
from .settings import CONFIG, GENERATION_CONFIG, SIDE_FILES
from .staging import staged
from .stored_layers import Layer
from .tensor_files import INDEX, TensorFiles, entry_point, write_file, write_shards

SINGLE_FILES = (CONFIG, GENERATION_CONFIG, CONV1D_CODES)


def _replaced_files(folder: Path) -> set[str]:
    """Those of an earlier save. Any other checkpoint may be the only copy of the original model."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; it must be a folder, or not exist")
    own, trouble = set[str](), "wb.save did not write it"
    if weights := [path.name for path in folder.glob("model*.safetensors")]:
        try:
            files = TensorFiles(entry_point(folder))
            own = {*files.names, *SINGLE_FILES} if own_record.read_record(files) else own
        except ValueError as error:
            trouble = str(error)
    for name in (*weights, INDEX, *SINGLE_FILES, *SIDE_FILES):
        if name not in own and os.path.lexists(folder / name):
            raise FileExistsError(f"{folder} already has {name}, and {trouble}; save to another folder, or remove it")
    return own | {TUNED}


def _plain_tensors(model: Any, modules: Mapping[str, QuantizedLinear], tied: Mapping[str, str]) -> dict[str, Any]:
    """All but the quantized weights, and the copies that transformers ties again on loading."""
    tensors = {name: each for name, each in model.state_dict().items() if name.rpartition(".")[0] not in modules}
    tensors |= {f"{name}.bias": module.bias for name, module in modules.items() if module.bias is not None}
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device; an offloaded or empty model cannot be saved")
    return {name: tensor for name, tensor in tensors.items() if name not in tied}


def _intact_ties(model: Any) -> dict[str, str] | None:
    """Each tied copy's source. None if the config asks for a tie that is broken, as by a quantized head."""
    ties: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return ties if all(name in held and held[name] is held.get(source) for name, source in ties.items()) else None


def _write_configs(model: Any, stage: Path, schemes: Mapping[str, Scheme], untie: bool) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if untie:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if schemes:
        modules = model.named_modules(remove_duplicate=False)
        unquantized = [name for name, module in modules if isinstance(module, torch.nn.Linear)]
        config.quantization_config = quantization_config(schemes, unquantized)
    config.to_json_file(stage / CONFIG)
    if model.can_generate():
        model.generation_config.to_json_file(stage / GENERATION_CONFIG)


def _write_tuned(model: torch.nn.Module, folder: Path, stage: Path) -> None:
    """The model's own products, at every M and on every card that the store has a winner for."""
    store = user_store()
    finals = (store.latest(card, FINAL.name, key) for card in store.cards() for key in store.problems(card, FINAL.name))
    sizes = {m for final in finals for trial in final[:1] if (m := getattr(trial.problem, "m", None))}
    if (folder / TUNED).exists():
        shutil.copyfile(folder / TUNED, stage / TUNED)
    export_tuned(stage / TUNED, [problem for m in sizes for problem in problems(model, m)])


def _coded(layers: Mapping[str, Layer], schemes: Mapping[str, Scheme]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, scheme in schemes.items():
        yield from layer_tensors(name, layers[name], scheme)


def _dequantized(layers: Mapping[str, Layer], names: Iterable[str], dtype: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name in names:
        yield f"{name}.weight", layers[name].weight.to("cpu").dequantize(dtype).T


def save(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a transformers model as compressed-tensors, with its tuned configurations in `tuned.json`.

    The folder changes in one step or not at all. An earlier save in it is replaced, and its other files stay.
    """
    whole: Any = getattr(model, "_orig_mod", model)  # within torch.compile's wrapper
    if not isinstance(whole, needed("transformers", "wb.save").PreTrainedModel):
        raise TypeError(f"model is a {type(whole).__name__}; it must be a transformers model. Save its state_dict")
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder is {folder!r}; it must be a path")
    if getattr(whole.config, "quantization_config", None):
        raise ValueError("model was quantized by another library; load its checkpoint with wb.load first")
    named = whole.named_modules(remove_duplicate=False)
    modules = {name: module for name, module in named if isinstance(module, QuantizedLinear)}
    layers = {name: Layer(module.weight, module.x_format, module.x_scale) for name, module in modules.items()}
    schemes = {name: scheme_of(name, layer) for name, layer in layers.items()}
    conv1d = {name: schemes.pop(name) for name, module in modules.items() if module.transposed}
    ties = _intact_ties(whole)
    plain = _plain_tensors(whole, modules, ties or {})
    metadata = own_record.metadata(layers, quantization_config(conv1d, []) if conv1d else None)
    path = Path(folder).expanduser().resolve()
    with staged(path, _replaced_files(path)) as stage:
        if conv1d:
            warnings.warn(
                f"compressed-tensors has no Conv1D, so other loaders get {len(conv1d)} layers dequantized, "
                f"with unquantized inputs. wb.load reads their codes from {CONV1D_CODES}",
                stacklevel=2,
            )
            write_file(stage / CONV1D_CODES, dict(_coded(layers, conv1d)), metadata)
        _write_configs(whole, stage, schemes, untie=ties is None)
        _write_tuned(whole, path, stage)
        tensors = chain(plain.items(), _coded(layers, schemes), _dequantized(layers, conv1d, whole.dtype))
        write_shards(stage, tensors, metadata)
