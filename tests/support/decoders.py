"""Small language models whose attention matters, and teacher-forced runs of them."""

import copy

import pytest
import torch

VOCABULARY = 200
FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama3": (
        "Llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "mistral": ("Mistral", {"sliding_window": 20}),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": (
        "Qwen3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
}
ROUTED = {
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 16, "moe_intermediate_size": 128, "mlp_only_layers": [0], "norm_topk_prob": True},
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "olmoe": ("Olmoe", {"num_experts": 8, "head_dim": 32}),
    "gpt_oss": ("GptOss", {"num_local_experts": 4, "sliding_window": 20}),
}


def language_model(family="llama3", device="cpu", dtype=torch.float32, **more):
    transformers = pytest.importorskip("transformers")
    name, settings = copy.deepcopy((FAMILIES | ROUTED)[family])
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 512}
    sizes |= {"num_experts_per_tok": 2} if family in ROUTED else {}
    config = getattr(transformers, f"{name}Config")(**sizes | settings | {"eos_token_id": None} | more)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for part, tensor in model.state_dict().items():
        tensor.normal_(1, 0.2) if "norm" in part else tensor.normal_(0, 2 if "sinks" in part else 0.1)
    return model.to(device)


def some_ids(*shape, device="cpu"):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def forced(decoder, ids, prompt):
    """The logits after the first `prompt` tokens, and after each later one."""
    return torch.stack([decoder.prefill(ids[:, :prompt]), *map(decoder.step, ids[:, prompt:].T)], 1)


@torch.no_grad()
def forced_by_transformers(model, ids, prompt):
    """Token by token, since some rotary scalings follow the length."""
    cache, found = None, []
    for piece in (ids[:, :prompt], *ids[:, prompt:].split(1, 1)):
        result = model(piece, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        found.append(result.logits[:, -1])
    return torch.stack(found, 1)


@torch.no_grad()
def at_once(model, ids, prompt):
    return model(ids).logits[:, prompt - 1 :]


def errors_by_step(found, truth):
    return (found.double() - truth.double()).norm(dim=(0, 2)) / truth.double().norm(dim=(0, 2))
