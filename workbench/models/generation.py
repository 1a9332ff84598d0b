"""What generating text costs: time, memory, and the kernels that it goes to."""

import itertools
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, record_function

from ..functional import last_choice
from ..measure.profiler import profiling
from .calibration import device_of
from .clock import wrapped
from .quantized_linear import QuantizedLinear


class Speed(NamedTuple):
    prefill: float  # tokens a second
    decode: float
    overall: float  # new tokens over the time of the whole call


class KernelTime(NamedTuple):
    kernel: str
    calls: int
    time_us: float


def generate(model: Any, prompt: torch.Tensor, new_tokens: int, **options: Any) -> torch.Tensor:
    """Greedy, and never ending early."""
    options |= {"do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0, "max_length": None}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, **options)
    new: torch.Tensor = tokens[:, prompt.shape[1] :].cpu()
    return new


def speed(model: nn.Module, prompt: torch.Tensor, new_tokens: int, compiled: bool, runs: int = 3) -> Speed:
    """The first token counts as prefill. With `compiled`, the cache is static, which transformers compiles on a GPU."""

    def seconds(count: int, **options: Any) -> float:
        start = time.perf_counter()
        generate(model, prompt, count, **options)
        return time.perf_counter() - start

    options = {"cache_implementation": "static"} if compiled else {}
    for count in (new_tokens, new_tokens) if compiled else (2,):  # compiles, and then records graphs
        seconds(count, **options)
    whole = median(seconds(new_tokens, **options) for _ in range(runs))
    first = median(seconds(1) for _ in range(runs))
    return Speed(prompt.numel() / first, (new_tokens - 1) / max(whole - first, 1e-9), new_tokens / whole)


def model_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in itertools.chain(model.parameters(), model.buffers()))


def _on_gpu(run: Callable[[], object], device: torch.device) -> tuple[list[KernelTime], int]:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    with profiling(ProfilerActivity.CUDA) as profiler:
        run()
    events = [each for each in profiler.key_averages() if each.device_type == DeviceType.CUDA]
    kernels = [KernelTime(each.key, each.count, each.self_device_time_total) for each in events]
    return kernels, torch.cuda.max_memory_allocated(device) - before


def _on_cpu(run: Callable[[], object], model: nn.Module) -> tuple[list[KernelTime], int]:
    ours = [each for each in model.modules() if isinstance(each, QuantizedLinear)]
    names: dict[nn.Module, str] = {}

    def labelled(layer: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Our CPU kernels do not pass through torch, so the profiler has to be told of them.
        with record_function(names.get(layer, "workbench")):
            result = function(*args, **kwargs)
        names[layer] = f"workbench::{getattr(last_choice(), 'kernel', 'linear')} {layer.format}"
        return result

    with wrapped(ours, labelled):
        run()
        with profiling(ProfilerActivity.CPU, memory=True) as profiler:
            run()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    peak = max(itertools.accumulate(event.self_cpu_memory_usage for event in events), default=0)
    return [
        KernelTime(e.key, e.count, e.self_cpu_time_total) for e in profiler.key_averages() if e.self_cpu_time_total
    ], peak


def profiled(model: nn.Module, run: Callable[[], object]) -> tuple[list[KernelTime], int]:
    """The kernels of a run, the longest first; and the peak memory with the model's."""
    kernels, extra = _on_gpu(run, device) if (device := device_of(model)).type == "cuda" else _on_cpu(run, model)
    return sorted(kernels, key=lambda each: -each.time_us), model_bytes(model) + extra
