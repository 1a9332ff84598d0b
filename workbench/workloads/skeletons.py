"""The model that a config.json describes, as transformers builds it on the meta device. None of its own code is run."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..core.files import keyword, number

Settings = Mapping[str, Any]

# These would hand the layers to another library, or name code or files for transformers to fetch.
DROPPED_KEYS = {
    *("quantization_config", "compression_config", "auto_map", "configuration_files", "transformers_weights"),
    *(f"{mark}{part}_implementation" for mark in ("", "_") for part in ("attn", "experts")),
}
KEYWORDS = ("model_type", "hidden_act", "hidden_activation", "activation_function", "dtype", "torch_dtype")
MOST_LAYERS = 4096


def _cleaned(settings: Settings) -> dict[str, Any]:
    """Also with numbers and keywords as transformers' strict checks want them."""
    from transformers import CONFIG_MAPPING

    kind = keyword(str(settings.get("model_type")))
    declared = getattr(CONFIG_MAPPING[kind], "__dataclass_fields__", {}) if kind in CONFIG_MAPPING else {}

    def typed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return value if key in ("id2label", "label2id") else _cleaned(value)
        if isinstance(value, list):
            return [typed(key, each) for each in value]
        if key in KEYWORDS and isinstance(value, str):
            return kind if key == "model_type" and kind in CONFIG_MAPPING else keyword(value).rstrip(".")
        if key == "rope_theta" and not isinstance(number(value), int | float):  # transformers' checks miss this one
            raise ValueError(f"rope_theta is {value!r}; it must be a number")
        wanted, whole = str(getattr(declared.get(key), "type", "")), number(value)
        if "str" in wanted or re.search("version|name|path", key) or not isinstance(whole, int | float):
            return value
        if "float" in wanted:
            return float(whole) if isinstance(value, str) else value
        return whole if wanted or isinstance(value, str) else value

    found = {key: typed(key, value) for key, value in settings.items() if key not in DROPPED_KEYS}
    for key, value in found.items():
        if re.fullmatch(r"(num|n)_\w*layers?|\w+coder_layers", key) and isinstance(value, int) and value > MOST_LAYERS:
            raise ValueError(f"{key} is {value:,}; it must be {MOST_LAYERS:,} at most")
    return found


@contextmanager
def building() -> Iterator[None]:
    try:
        with torch.device("meta"):
            yield
    except ImportError:
        raise
    except Exception as error:  # each model checks its config in its own way
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"config.json describes no model that transformers can build: {cause}") from error


def config_of(settings: Settings) -> Any:
    import transformers

    cleaned = _cleaned(settings)
    if (kind := str(cleaned.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"model_type is {kind!r}, which transformers lacks, and a checkpoint's own code is never run")
    with building(), tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(cleaned), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def named_class(settings: Settings) -> Any:
    """The first of its `architectures` that transformers has; else None."""
    import transformers

    names = settings.get("architectures")
    named = (getattr(transformers, str(name), None) for name in (names if isinstance(names, list) else ()))
    return next(
        (each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)), None
    )


def skeleton_of(config: Any) -> Any:
    """Of the class that it names, or else the causal language model, or else the bare one."""
    import transformers

    kind = named_class({"architectures": config.architectures})
    with building():
        if kind is not None and isinstance(config, kind.config_class):
            return kind(config)
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if type(config) in transformers.MODEL_MAPPING:
            return transformers.AutoModel.from_config(config, trust_remote_code=False)
        return getattr(transformers, type(config).__name__.replace("Config", "Model"))(config)
