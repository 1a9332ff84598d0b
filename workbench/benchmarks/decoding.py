"""The decoder against its peers, by whole calls of `generate`, less the prompt's."""

import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ..measure.timer import await_idle_cores, time_on_gpu
from ..models import convert, decoder, load
from ..models.decoding import Decoder
from ..models.decoding.pace import CONTEXT, pace, usual_prompts
from ..models.generation import generate
from ..models.planner import USUAL_FORMATS, options_of
from ..models.study import Study
from ..models.texts import USUAL_MODEL
from . import llama_cpp, server_step
from .models import LLAMA_3_8B, QWEN3_30B_A3B, check_tokens, random_llama, random_qwen3_moe
from .sheets import BEFORE_CONVERTING, PREDICTION, Column, Sheet

LLAMA_1B = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
NEW_TOKENS, EAGER_TOKENS = 128, 16
GPU_PROMPT, CPU_PROMPT = 2048, 512
TURNS = 3
CPU_TURNS = 7
W4A8 = {"lm_head": ("int8/g32", "int8/g32"), "*": ("int8/g32", "int4/g32")}

Row = dict[str, Any]


def _us(call: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else bool
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1e6 * (time.perf_counter() - start)


def _token_us(make: Callable[[int], object], count: int) -> float:
    return (_us(partial(make, count + 1)) - _us(partial(make, 1))) / count


def _in_turns(timers: Sequence[Callable[[], float]], turns: int = TURNS) -> list[float]:
    """Medians, after a turn that compiles."""
    return [median(times[1:]) for times in zip(*([each() for each in timers] for _ in range(turns + 1)), strict=True)]


def _row(case: str, peer: str, time_us: float, peer_us: float, floor_us: float | None = None) -> Row:
    share = floor_us and floor_us / time_us
    return {
        "case": case,
        "peer": peer,
        "time_us": time_us,
        "peer_us": peer_us,
        "speedup": peer_us / time_us,
        "share": share,
    }


def _prompts(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(1, model.config.vocab_size, (batch, length), device=model.device)


def _check(made: Decoder, prompts: torch.Tensor) -> None:
    check_tokens(made.model, prompts[-1:], made.generate(prompts, 8, eos_token_id=None)[-1:, -8:])


def _tokens(name: str, model: Any, make: Callable[[int, int], Any], cases: Sequence[tuple[int, int]]) -> Iterator[Row]:
    """`cases` are batches, each with the context that it has on average."""
    peer = server_step.ServerStep(model.config, make)
    for batch, context in cases:
        made, turns = decoder(model, batch=batch, length=context + NEW_TOKENS), peer.turns(batch, context)
        _check(made, prompts := _prompts(model, batch, context - NEW_TOKENS // 2))
        ours = partial(_token_us, partial(made.generate, prompts, eos_token_id=None), NEW_TOKENS)
        time_us, *theirs = _in_turns([ours, *(partial(_replayed_us, turn) for turn in turns)])
        made.prefill(_prompts(model, batch, context))
        yield _row(f"{name}; {batch}, {context}", make.__name__, time_us, min(theirs), made.profile().floor_us.sum())


def _routed_tokens(name: str, model: Any, context: int = 256) -> Row:
    """No peer's step has experts."""
    made = decoder(model, length=context + NEW_TOKENS)
    _check(made, prompt := _prompts(model, 1, context - NEW_TOKENS // 2))
    (time_us,) = _in_turns([partial(_token_us, partial(made.generate, prompt, eos_token_id=None), NEW_TOKENS)])
    made.prefill(_prompts(model, 1, context))
    return _row(f"{name}; 1, {context}", "", time_us, math.nan, made.profile().floor_us.sum())


def _replayed_us(turn: Callable[[], None]) -> float:
    return median(time_on_gpu([turn] * 16))


def _prefill(name: str, model: Any) -> Row:
    prompt = _prompts(model, 1, GPU_PROMPT)
    calls = partial(decoder(model, length=GPU_PROMPT).prefill, prompt), partial(model, prompt, logits_to_keep=1)
    return _row(
        f"{name}; a prompt of {GPU_PROMPT}", "transformers", *_in_turns([partial(_us, each) for each in calls], 7)
    )


def _eager(name: str, converted: Any, original: Any) -> Row:
    prompt = _prompts(original, 1, 128)
    timers = [partial(_token_us, partial(generate, each, prompt), EAGER_TOKENS) for each in (converted, original)]
    return _row(f"{name}; by transformers' own generate", BEFORE_CONVERTING, *_in_turns(timers, 11))


def _planned(name: str, model: Any, formats: Sequence[str]) -> Row:
    """Half way between the two formats."""
    study = Study(model, _prompts(model, 1, CONTEXT), options_of(formats), 1)
    list(study.measure())
    with study.applied(plan := study.within_bits(6.0)):
        time_us = 1e6 / pace(model, usual_prompts(model, 1), EAGER_TOKENS).tokens_s
    return _row(f"{name}, planned to 6 bits; 1, {CONTEXT}", PREDICTION, time_us, plan.token_us or math.nan)


def _first_token_us(sizes: dict[str, int]) -> float:
    model = random_llama(sizes)
    prompt = _prompts(model, 1, 256 - NEW_TOKENS // 2)
    return _us(lambda: decoder(model).generate(prompt, 1))


def _gpu_rows(large: dict[str, int], small: dict[str, int]) -> Iterator[Row]:
    yield from _tokens("1B, bf16", random_llama(small), server_step.cublas, [(1, 256)])
    model, converted = random_llama(large), convert(random_llama(large), "int4/g128", keep_originals=False)
    yield _eager("8B, int4/g128", converted, model)
    yield from _tokens("8B, bf16", model, server_step.cublas, [(1, 256)])
    yield _prefill("8B, bf16", model)
    yield _planned("8B", model, ("int8/row", "int4/g128"))
    del model
    peer = server_step.humming if find_spec("humming") else server_step.cublas
    yield from _tokens("8B, int4/g128", converted, peer, [(1, 256), (1, 8192), (16, 1024)])
    del converted
    yield _routed_tokens("Qwen3-30B-A3B, int4/g128", random_qwen3_moe(QWEN3_30B_A3B, "int4/g128"))
    torch.cuda.empty_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        time_us = fresh.submit(_first_token_us, large).result()
    yield _row("8B, bf16; from wb.decoder to the first token, in a new process", "", time_us, math.nan)


@torch.no_grad()
def on_gpu(large: dict[str, int] = LLAMA_3_8B, small: dict[str, int] = LLAMA_1B) -> Sheet:
    columns = [
        Column("case", "Model; batch, context"),
        Column("time_us", "Ours, µs", "{:,.0f}"),
        Column("peer", "Peer"),
    ]
    columns += [Column("peer_us", "Its time, µs", "{:,.0f}"), Column("speedup", "Ratio", "{:.2f}×")]
    title = "A token of Llama-3.2-1B's, Llama-3-8B's and Qwen3-30B-A3B's shapes"
    return Sheet(title, [*columns, Column("share", "Roofline", "{:.0%}")], list(_gpu_rows(large, small)))


@torch.no_grad()
def on_cpu(name: str = USUAL_MODEL, turns: int = CPU_TURNS) -> Sheet:
    from huggingface_hub import snapshot_download

    planned = _planned("fp32", model := load(name, dtype=torch.float32), USUAL_FORMATS)
    convert(model, W4A8)
    made, prompt, rounds = decoder(model, length=CPU_PROMPT), _prompts(model, 1, CPU_PROMPT), []
    _check(made, prompt[:, :64])
    with tempfile.TemporaryDirectory() as folder:
        source = llama_cpp.checkout()
        peer = source and llama_cpp.LlamaCpp(
            source,
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]),
            Path(folder),
        )
        for _ in range(turns):
            await_idle_cores(torch.get_num_threads())
            made.prefill(prompt)  # llama-bench warms up too
            ours = [CPU_PROMPT * 1e6 / _us(partial(made.prefill, prompt))]
            ours.append(1e6 / _token_us(partial(made.generate, prompt[:, :1], eos_token_id=None), NEW_TOKENS))
            rounds.append(ours + (peer.tokens_s(CPU_PROMPT, NEW_TOKENS) if peer else [math.nan] * 2))
    rates, cases = [*map(median, zip(*rounds, strict=True))], (f"A prompt of {CPU_PROMPT}", f"Decoding {NEW_TOKENS}")
    rows = [
        {"case": case, "ours": rates[i], "theirs": rates[i + 2], "speedup": rates[i] / rates[i + 2]}
        for i, case in enumerate(cases)
    ]
    rows = [row | {"peer": "llama.cpp"} for row in rows]
    planned["case"] = f"Decoding by a plan of 6 bits, with float x, after {CONTEXT} tokens"
    rows.append(planned | {"ours": 1e6 / planned["time_us"], "theirs": 1e6 / planned["peer_us"]})
    columns = [Column("case", "Work"), Column("ours", "Ours, tokens/s", "{:,.0f}")]
    columns += [
        Column("peer", "Peer"),
        Column("theirs", "Its tokens/s", "{:,.0f}"),
        Column("speedup", "Ratio", "{:.2f}×"),
    ]
    return Sheet(f"{name}: int8/g32 by int4/g32, with an int8 head", columns, rows)
