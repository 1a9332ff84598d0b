"""Whole models: what converting gains, and how well a plan predicts."""

import copy
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..models import restore
from ..models.checkpoints import load
from ..models.conversion import convert
from ..models.generation import generate, speed
from ..models.planner import USUAL_FORMATS, options_of
from ..models.reports import as_original
from ..models.study import Study
from ..models.texts import USUAL_MODEL, tokenizer_of, windows_of

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
PROMPT_TOKENS = 128
CPU_TURNS = 9
FARTHEST_CHOICE = 0.5  # deviations of the logits below the best; a token at random lies about four below


class Figure(NamedTuple):
    name: str
    ours: float
    baseline: str
    against: float


def random_llama(sizes: dict[str, int]) -> Any:
    import transformers

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=2**17)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_qwen3_moe(sizes: dict[str, int], format: str) -> Any:
    """Its blocks are copies of one, so that no card need hold all of them unquantized."""
    import transformers

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.Qwen3MoeConfig(**sizes | {"num_hidden_layers": 1}, norm_topk_prob=True)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    blocks = convert(model, format, keep_originals=False).model.layers
    for index in range(1, sizes["num_hidden_layers"]):
        blocks.append(copy.deepcopy(blocks[0], {id(config): config}))
        blocks[-1].self_attn.layer_idx = index
        blocks[-1].mlp.gate.weight.data.normal_(std=config.initializer_range)
    config.num_hidden_layers = len(blocks)
    return model


def check_tokens(model: Any, prompt: torch.Tensor, tokens: torch.Tensor) -> None:
    """Each must be what one plain pass over the whole text ranks at or near the top."""
    tokens = tokens.to(prompt.device)
    logits = model(torch.cat([prompt, tokens], 1), logits_to_keep=tokens.shape[1] + 1).logits[0, :-1].float()
    if not (gap := float((logits.amax(1) - logits.gather(1, tokens.T)[:, 0]).max() / logits.std())) < FARTHEST_CHOICE:
        raise RuntimeError(f"a generated token lies {gap:.2f} deviations below the likeliest")


def _predictions(model: Any, ids: torch.Tensor, formats: Any, rows: tuple[int, ...]) -> Iterator[Figure]:
    for m in rows:
        study = Study(model, ids, options_of(formats), m)
        list(study.measure())
        plan = study.within_bits(5.0)
        yield Figure(f"A plan's linear layers at M = {m}, µs", plan.time_us, "as measured", study.measured_us(plan))


@torch.no_grad()
def on_gpu(sizes: dict[str, int] = LLAMA_3_8B, new_tokens: int = 128) -> Iterator[Figure]:
    model = random_llama(sizes)
    prompt = torch.randint(1, min(1000, model.config.vocab_size), (1, PROMPT_TOKENS), device="cuda")
    before, held = speed(model, prompt, new_tokens, compiled=True), torch.cuda.memory_allocated()
    yield from _predictions(model, prompt, ("int8/row", "int4/g128"), (1, 64))
    torch.compiler.reset()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    convert(model, "int4/g128")
    yield Figure("GPU memory in int4/g128, GB", torch.cuda.memory_allocated() / 1e9, "bf16", held / 1e9)
    yield Figure("The peak while converting, GB", torch.cuda.max_memory_allocated() / 1e9, "before", start / 1e9)
    after = speed(model, prompt, new_tokens, compiled=True)
    check_tokens(model, prompt, generate(model, prompt, new_tokens, cache_implementation="static"))
    yield Figure("Tokens/s of the whole call in int4/g128", after.overall, "bf16", before.overall)


@torch.no_grad()
def on_cpu(name: str = USUAL_MODEL, new_tokens: int = 32) -> Iterator[Figure]:
    model = load(name, dtype=torch.float32)
    prompt = windows_of(model, None, tokenizer_of(model), 1, PROMPT_TOKENS)
    yield from _predictions(model, prompt, USUAL_FORMATS, (1, 64))
    model, turns = convert(model, "int4/g64/asym"), []
    check_tokens(model, prompt, generate(model, prompt, new_tokens))
    for _ in range(CPU_TURNS):
        with as_original(model):
            before = speed(model, prompt, new_tokens, compiled=False, runs=1).decode
        turns.append((before, speed(model, prompt, new_tokens, compiled=False, runs=1).decode))
    before, after = sorted(turns, key=lambda turn: turn[1] / turn[0])[CPU_TURNS // 2]
    yield Figure("Decode tokens/s in int4/g64/asym", after, "fp32", before)


def calibration_cost(sizes: dict[str, int], windows: int = 128, length: int = 2048) -> tuple[float, float]:
    """Of GPTQ on the GPU: seconds for each block, and the most bytes that it holds beyond the model's."""
    model, ids = random_llama(sizes), torch.randint(sizes["vocab_size"], (windows, length))
    with torch.no_grad():
        exact = model(first := ids[:1].cuda()).logits
        nearest = (convert(model, "int4/g128")(first).logits - exact).float().norm()
        restore(model)
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        convert(model, "int4/g128", method="gptq", calibration=ids)
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
        if not (model(first).logits - exact).float().norm() < nearest:
            raise RuntimeError("GPTQ lost no less than rounding to nearest")
    return seconds / sizes["num_hidden_layers"], peak
