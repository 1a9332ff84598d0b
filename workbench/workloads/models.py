"""A model's matrix products, from the layers that transformers builds for its configuration."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

from ..core import Problem, cdiv
from ..core.errors import needed
from ..core.files import keyword
from . import cells
from .experts import chosen_experts, experts_in
from .skeletons import Settings, config_of, named_class, skeleton_of
from .workload import Workload

# Models that come with code of their own, and whose layers are another's.
ALIASES = {"mimo": "qwen2", "kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4", "minimax_m3": "minimax_m3_vl_text"}

UNEXPLAINED_SHARE = 0.1
GATES = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}  # else timed as SiLU

# Layers go by their names, less "_proj". Servers run each of these sets as one product.
FUSED = (("q", "k", "v"), ("query", "key", "value"), ("q_a", "kv_a"), ("gate", "up"), ("w1", "w3"), ("wi_0", "wi_1"))
WHOLE_QKV = ("qkv", "c_attn", "query_key_value", "Wqkv")
# Tensor parallelism cuts a layer along N or K, or leaves a copy on each part.
CUT_ALONG_N = (
    *("q", "q_b", "kv_b", "query", "gate", "up", "w1", "w3", "wi", "wi_0", "wi_1", "c_fc", "fc1", "dense_h_to_4h"),
    *("in", "in_qkv", "in_z", "in_a", "in_b", "in_qkvz", "in_ba"),
)
CUT_ALONG_K = ("o", "out", "dense", "c", "down", "w2", "wo", "fc2", "dense_4h_to_h")
KV = ("k", "v", "key", "value")
COPIED = ("q_a", "kv_a", "router", "shared_expert_gate", "fc1_latent", "fc2_latent")
ADVICE = "For any other model, run it inside wb.record_shapes()"


class Layer(NamedTuple):
    owner: str  # the path of the module that calls it
    name: str
    n: int
    k: int
    bias: bool
    layout: str = "nt"
    experts: int = 0  # if it is a stack of them

    @property
    def note(self) -> str:
        kind = "shared " if "shared" in self.owner else "expert " if "experts" in self.owner else ""
        return "+".join(kind + part for part in self.name.split("+"))


def _known(settings: Settings) -> Settings:
    """With a model_type that transformers has. Of an unknown model that holds a language model, just that."""
    kind = keyword(str(settings.get("model_type")))
    if kind in needed("transformers", "Reading a model's shapes").CONFIG_MAPPING:
        return settings
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(inner := settings.get(key), dict):
            return _known({key: settings[key] for key in ("dtype", "torch_dtype") if key in settings} | inner)
    named = named_class(settings)
    if alias := named.config_class.model_type if named else ALIASES.get(kind):
        return {**settings, "model_type": alias}
    raise ValueError(f"model_type is {settings.get('model_type')!r}, which transformers lacks. {ADVICE}")


def _short(name: str) -> str:
    return name.replace("_proj", "").removesuffix("_with_mqa")


class Model:
    """Of a multimodal model, the language model."""

    def __init__(self, settings: Settings) -> None:
        whole = config_of(settings := _known(settings))
        config = getattr(whole, "thinker_config", whole)
        self._config = config = getattr(config, "text_config", None) or config
        self._model, self._is_part = skeleton_of(config), config is not whole
        self._modules = dict(self._model.named_modules(remove_duplicate=False))
        self._head = self._model.get_output_embeddings()
        said = (getattr(each, "dtype", None) for each in (config, whole))
        self.dtype = cells.number_format("dtype", str(next(filter(None, said), "bf16")))

    def _chosen_experts(self) -> int:
        if (count := chosen_experts(self._config)) is not None:
            return count
        raise ValueError(f"it does not say how many experts a token meets. {ADVICE}")

    def _linear(self, path: str, module: Any) -> Iterator[Layer]:
        owner, _, name = path.rpartition(".")
        is_conv1d = hasattr(module, "nf")  # GPT-2's, stored K by N
        n, k = module.weight.shape[::-1] if is_conv1d else module.weight.shape
        expert = re.search(r"(?<!shared_)experts\.(?:expert_)?(\d+)\.", path)
        routes = name in ("gate", "router") or owner.endswith(("router", ".gate"))
        if not expert or int(expert[1]) < self._chosen_experts():
            has_bias = getattr(module, "bias", None) is not None
            yield Layer(owner, "router" if routes else _short(name), n, k, has_bias, "nn" if is_conv1d else "nt")

    def _experts(self, path: str, module: Any) -> Iterator[Layer]:
        for name, experts in experts_in(module).items():
            has_bias, count = experts.bias is not None, len(experts.weights)
            yield Layer(f"{path}.experts", _short(name), experts.n, experts.k, has_bias, experts=count)

    def _moe(self, gate: Layer, down: Layer) -> Problem:
        clamped = self._config.model_type == "gpt_oss"
        activation = None if clamped else GATES.get(str(getattr(self._config, "hidden_act", "")), "silu")
        traits: dict[str, Any] = {"op": "moe", "batch": gate.experts, "bias": down.bias, "activation": activation}
        options = {"chosen": min(self._chosen_experts(), gate.experts), "clamped": clamped}
        return Problem(1, gate.n, gate.k, self.dtype, options=options, **traits)

    def _problem(self, layer: Layer) -> Problem:
        if not layer.experts:
            return Problem(1, layer.n, layer.k, self.dtype, layout=layer.layout, bias=layer.bias)
        traits: dict[str, Any] = {"op": "grouped_linear", "batch": layer.experts, "bias": layer.bias}
        return Problem(self._chosen_experts(), layer.n, layer.k, self.dtype, **traits)

    def _built(self) -> Iterator[Layer]:
        total = unexplained = 0
        for path, module in self._modules.items():
            matrices = [each for each in module.parameters(recurse=False) if each.dim() > 1]
            if not matrices or module is self._head or isinstance(module, nn.Embedding):
                continue
            total += (size := sum(each.numel() for each in matrices))
            is_router = path.endswith((".gate", ".router")) and getattr(module, "weight", None) is matrices[0]
            if isinstance(module, nn.Linear) or hasattr(module, "nf") or is_router:
                yield from self._linear(path, module)
            elif experts_in(module):
                yield from self._experts(path, module)
            else:
                unexplained += size
        if unexplained > UNEXPLAINED_SHARE * total:
            raise ValueError(f"{unexplained / total:.0%} of its weights lie in no linear layer or expert. {ADVICE}")

    def _apart(self, siblings: list[Layer]) -> Iterator[Layer]:
        """Some models hold q, k and v, or gate and up, in one layer."""
        width = next((each.k for each in siblings if each.name in CUT_ALONG_K), 0)
        for layer in siblings:
            if layer.name == "gate_up":
                yield from (layer._replace(name=name, n=layer.n // 2) for name in ("gate", "up"))
            elif layer.name in WHOLE_QKV and 0 < width < layer.n:
                yield layer._replace(name="q", n=width)
                yield from (layer._replace(name=name, n=(layer.n - width) // 2) for name in "kv")
            else:
                yield layer

    def _part(self, layer: Layer, parts: int) -> Layer:
        def share(count: int, what: str) -> int:
            if count % parts:
                raise ValueError(f"tensor_parallel is {parts}; it must divide the {count} {what}")
            return count // parts

        if parts == 1 or layer.name in COPIED or "indexer" in layer.owner:
            return layer
        heads = getattr(self._config, "num_attention_heads", parts)
        share(heads, "heads")
        if layer.name in KV:
            owner = self._modules[layer.owner]
            keys = owner.k_proj.out_features if hasattr(owner, "k_proj") else layer.n  # values may be narrower
            count = keys // (getattr(owner, "head_dim", None) or self._config.hidden_size // heads)
            # With more parts than KV heads, servers give each part a copy of one.
            return layer._replace(n=layer.n // count * (1 if parts % count == 0 else share(count, "KV heads")))
        if layer.name in CUT_ALONG_N:
            return layer._replace(n=share(layer.n, f"outputs of {layer.note}"))
        if layer.name in CUT_ALONG_K:
            return layer._replace(k=share(layer.k, f"inputs of {layer.note}"))
        raise ValueError(f"tensor_parallel is {parts}, and it is not known how servers cut its layer {layer.name}")

    def problems(self, parts: int, fused: bool, lm_head: bool) -> Iterator[tuple[Problem, str]]:
        """Of one token, each with its note."""
        for _, group in groupby(self._built(), key=lambda layer: layer.owner):
            siblings = [self._part(layer, parts) for layer in self._apart(list(group))]
            named = {each.name: each for each in siblings if each.experts}
            if named.keys() == {"gate", "up", "down"} and (named["gate"].k, named["gate"].n) == named["down"][2:4]:
                yield self._moe(named["gate"], named["down"]), "experts"
            else:
                yield from ((self._problem(each), each.note) for each in (_together(siblings) if fused else siblings))
        yield from ((self._problem(each), each.note) for each in (self._head_layer(parts) if lm_head else ()))

    def _head_layer(self, parts: int) -> Iterator[Layer]:
        if isinstance(self._head, nn.Linear):
            yield Layer(
                "", "lm_head", cdiv(self._head.out_features, parts), self._head.in_features, self._head.bias is not None
            )
        elif self._is_part and hasattr(self._config, "vocab_size"):  # the whole model holds it
            yield Layer("", "lm_head", cdiv(self._config.vocab_size, parts), self._config.hidden_size, False)


def _together(siblings: list[Layer]) -> list[Layer]:
    for names in FUSED:
        members = sorted((each for each in siblings if each.name in names), key=lambda each: names.index(each.name))
        if len(members) > 1 and len({each.k for each in members}) == 1:
            whole = members[0]._replace(
                name="+".join(each.name for each in members),
                n=sum(each.n for each in members),
                bias=any(each.bias for each in members),
            )
            siblings = [whole if each is members[0] else each for each in siblings if each not in members[1:]]
    return siblings


def read_model(settings: Settings, tensor_parallel: int, fused: bool, lm_head: bool) -> Workload:
    found = Workload()
    for problem, note in Model(settings).problems(tensor_parallel, fused, lm_head):
        found.add(problem, 1, [note])
        found.rows_per_token[problem] = problem.m
    return found
