"""The linear layers of a language model, from its Hugging Face configuration."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...core import Problem, cdiv
from . import cells
from .workload import Workload

GATED = (
    *("llama", "mistral", "mixtral", "phi3", "gemma", "gemma2", "gemma3_text", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_moe"),
    *("deepseek", "deepseek_v2", "deepseek_v3"),
)
UNGATED = ("gpt2", "bloom")  # with a bias in every layer
ALIASES = {
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "num_hidden_layers": ("n_layer",),
    "intermediate_size": ("n_inner",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
}


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    calls: int  # in one pass through the model
    bias: bool = False


class Model:
    def __init__(self, config: Mapping[str, Any], parts: int, fused: bool) -> None:
        nested = config.get("text_config")
        self._config = {**config, **nested} if isinstance(nested, dict) else config
        self._parts, self._fused, self.kind = parts, fused, self._config.get("model_type")
        if self.kind not in (*GATED, *UNGATED):
            raise ValueError(
                f"model_type is {self.kind!r}; it must be one of {', '.join((*GATED, *UNGATED))}. "
                "For any other model, run it inside wb.record_shapes()"
            )
        self.hidden, self.depth = self._size("hidden_size"), self._size("num_hidden_layers")

    def _size(self, key: str, default: int | None = None) -> int:
        names = [name for name in (key, *ALIASES.get(key, ())) if self._config.get(name) not in (None, 0)]
        if not names and default is None:
            raise ValueError(f"it has no {key}, which a {self.kind} model needs")
        return cells.size(names[0], str(self._config[names[0]])) if names else default or 0

    def _share(self, what: str, count: int) -> int:
        if count % self._parts:
            raise ValueError(f"tensor_parallel is {self._parts}; it must divide the {count} {what}")
        return count // self._parts

    def _together(self, widths: Mapping[str, int], calls: int, bias: bool) -> Iterator[Layer]:
        """Projections of the same input."""
        for name, width in ({"+".join(widths): sum(widths.values())} if self._fused else widths).items():
            yield Layer(name, width, self.hidden, calls, bias)

    def _latent_attention(self, heads: int) -> Iterator[Layer]:
        rank, q_rank, value = self._size("kv_lora_rank"), self._size("q_lora_rank", 0), self._size("v_head_dim")
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
        yield from self._together(({"q_a": q_rank} if q_rank else {}) | {"kv_a": rank + rotary}, self.depth, False)
        yield Layer("q_b" if q_rank else "q", heads * (plain + rotary), q_rank or self.hidden, self.depth)
        yield Layer("kv_b", heads * (plain + value), rank, self.depth)
        yield Layer("o", self.hidden, heads * value, self.depth)

    def attention(self) -> Iterator[Layer]:
        all_heads = self._size("num_attention_heads")
        heads = self._share("heads", all_heads)
        if self._size("kv_lora_rank", 0):
            yield from self._latent_attention(heads)
            return
        width, kv_heads = self._size("head_dim", self.hidden // all_heads), self._size("num_key_value_heads", all_heads)
        # With more parts than KV heads, servers give each part a copy of one.
        kv = width * (1 if self._parts % kv_heads == 0 else self._share("KV heads", kv_heads))
        bias = self.kind in UNGATED or bool(self._config.get("attention_bias"))
        qkv_bias = bias or str(self.kind).startswith("qwen2")
        yield from self._together({"q": heads * width, "k": kv, "v": kv}, self.depth, qkv_bias)
        yield Layer("o", self.hidden, heads * width, self.depth, bias)

    def _mlp(self, prefix: str, inner: int, calls: int) -> Iterator[Layer]:
        if not inner or not calls:
            return
        inner = self._share(f"{prefix}intermediate features", inner)
        bias = self.kind in (*UNGATED, "gpt_oss") or bool(self._config.get("mlp_bias"))
        names = ("up",) if self.kind in UNGATED else ("gate", "up")
        yield from self._together({prefix + name: inner for name in names}, calls, bias)
        yield Layer(f"{prefix}down", self.hidden, inner, calls, bias)

    def _sparse_layers(self) -> int:
        first, dense = self._size("first_k_dense_replace", 0), self._config.get("mlp_only_layers") or ()
        every, step = self._size("moe_layer_freq", 1), self._size("decoder_sparse_step", 1)
        return sum(i % every == (i + 1) % step == 0 and i not in dense for i in range(first, min(self.depth, 2**16)))

    def feed_forward(self) -> Iterator[Layer]:
        inner = self._size("intermediate_size", 4 * self.hidden if self.kind in UNGATED else None)
        experts = self._size("num_experts", 0)
        sparse = self._sparse_layers() if experts else 0
        yield from self._mlp("", inner, self.depth - sparse)
        if sparse:
            expert = self._size("moe_intermediate_size", inner)
            shared = self._size("shared_expert_intermediate_size", self._size("n_shared_experts", 0) * expert)
            yield Layer("router", experts, self.hidden, sparse, self.kind == "gpt_oss")
            yield from self._mlp("expert ", expert, sparse * self._size("num_experts_per_tok"))
            yield from self._mlp("shared ", shared, sparse)

    def head(self) -> Layer:
        return Layer("lm_head", cdiv(self._size("vocab_size"), self._parts), self.hidden, 1)

    @property
    def dtype(self) -> str:
        key = "dtype" if self._config.get("dtype") else "torch_dtype"
        return cells.number_format(key, str(self._config.get(key) or "bf16"))


def read_model(config: Mapping[str, Any], tensor_parallel: int, fused: bool, lm_head: bool) -> Workload:
    model, found = Model(config, tensor_parallel, fused), Workload()
    for layer in (*model.attention(), *model.feed_forward(), *([model.head()] if lm_head else [])):
        layout = "nn" if model.kind == "gpt2" and layer.name != "lm_head" else "nt"  # GPT-2 stores K by N
        found.add(Problem(1, layer.n, layer.k, model.dtype, layout=layout, bias=layer.bias), layer.calls, [layer.name])
    return found
