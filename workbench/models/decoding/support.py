"""Whether the decoder computes just what a model's own code does."""

import itertools
from typing import Any

from torch import nn

from ...backends.torch_private import forward_hooks
from ...functional.checks import FLOATS
from ...workloads.experts import experts_in
from ..fusion import activation_of
from ..mixins import own_class
from ..quantized_embedding import QuantizedEmbedding
from ..quantized_experts import Stack
from ..quantized_experts import obstacle as experts_obstacle
from ..quantized_linear import QuantizedLinear
from ..quantized_weight import QuantizedWeight
from .families import FAMILIES

CONTAINED = (nn.Linear, QuantizedLinear, nn.Embedding, QuantizedEmbedding, nn.ModuleList, Stack)
RANDOM = ("attention_dropout", "jitter_noise")  # while training


def _is_hooked(module: nn.Module) -> bool:
    """transformers' own hooks only collect outputs."""
    homes = [str(getattr(hook, "__module__", "")) for hook in forward_hooks(module)]
    return not all(home.startswith("transformers.") for home in homes) or "forward" in vars(module)


def _drops_out(module: nn.Module) -> bool:
    return bool(module.training and any(vars(module).get(name) for name in RANDOM))


def _module_obstacle(name: str, module: nn.Module, home: str, dtype: Any) -> str:
    kind = own_class(module)
    if name.endswith(".act_fn"):
        if activation_of(module) is None:
            return f"{name} is a {kind.__name__}; it must compute SiLU, GELU or ReLU"
    elif kind not in CONTAINED and kind.__module__ != home:
        return f"{name} is a {kind.__name__} of {kind.__module__}, whose code it would skip"
    if _is_hooked(module):
        return f"{name or 'the model'} has a hook, or a forward of its own, which it would skip"
    if _drops_out(module):
        return f"{name} has {' or '.join(each for each in RANDOM if vars(module).get(each))}; call model.eval()"
    if experts_in(module) and (reason := experts_obstacle(module)):
        return f"of {name}, {reason}"
    if isinstance(module, nn.Embedding) and module.max_norm is not None:
        return f"{name} has a max_norm"
    dtypes = [module.dtype] if isinstance(module, QuantizedWeight) else [p.dtype for p in module.parameters(False)]
    return next((f"{name} is in {each}, and the embedding in {dtype}" for each in dtypes if each != dtype), "")


def obstacle(model: Any) -> str:
    """Why the decoder cannot run this model; empty if it can."""
    kind = type(model)
    if kind.__name__ not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"it is a {kind.__name__}, and not one of transformers' {', '.join(FAMILIES)}"
    if getattr(model.config, "is_causal", True) is False:
        return "its config has is_causal=False"
    for setting in getattr(FAMILIES[kind.__name__], "UNSUPPORTED", ()):
        if getattr(model.config, setting, None) is not None:
            return f"its config has {setting}"
    devices = {each.device for each in itertools.chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        return f"it lies on {' and '.join(sorted(map(str, devices)))}, and must lie on the CPU or on one GPU"
    table = model.get_input_embeddings()
    if (dtype := (table if isinstance(table, QuantizedEmbedding) else next(table.parameters())).dtype) not in FLOATS:
        return f"it is in {dtype}, and must be in float16, bfloat16 or float32"
    reasons = (_module_obstacle(name, module, kind.__module__, dtype) for name, module in model.named_modules())
    if reason := next(filter(None, reasons), ""):
        return reason
    sizes = {FAMILIES[kind.__name__].block(layer).head_size for layer in model.model.layers}
    turned = 2 * len(model.model.rotary_emb.inv_freq)
    return "" if sizes == {turned} else "it has no blocks, or a partial_rotary_factor"


def state_of(model: Any) -> list[object]:
    """Changes when a layer is converted, moved, replaced, hooked or set otherwise; not if weights change in place."""
    found: list[object] = [repr(vars(model.config))]
    for module in model.modules():
        found += id(module), _is_hooked(module), _drops_out(module)
        found += [each for name, each in vars(module).items() if type(each) in (int, float) or name == "norm_topk_prob"]
        found += module.inv_freq.tolist() if "inv_freq" in module._buffers and not module.inv_freq.is_meta else ()
        tensors = itertools.chain(module._parameters.values(), module._buffers.values())
        found += [each.data_ptr() for each in tensors if each is not None]
    return found
