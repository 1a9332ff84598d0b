"""Keeps `save_pretrained` from writing our layers' state_dict, which would load as a model with random weights.

It is the libraries' own method that is wrapped: a model cannot tell when one of its parts has been converted.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",  # it would have written half of its parts by then
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}


def _holds_ours(model: Any) -> bool:
    from .quantized_weight import QuantizedWeight

    parts = [model] if hasattr(model, "modules") else getattr(model, "components", {}).values()
    return any(isinstance(each, QuantizedWeight) for part in parts for each in getattr(part, "modules", tuple)())


def _routed(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        if not _holds_ours(self):
            return original(self, save_directory, *args, **options)
        from .checkpoints.saver import save_as_asked

        return save_as_asked(self, save_directory, *args, **options)

    vars(save_pretrained)["routed"] = True
    return save_pretrained


def route_save_pretrained() -> None:
    for module, name in SAVERS.items():
        kind: Any = getattr(sys.modules.get(module), name, None)
        if kind and not hasattr(kind.save_pretrained, "routed"):
            kind.save_pretrained = _routed(kind.save_pretrained)
