"""wb.report: a converted model beside its original."""

import html
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..core.machine import machine_of
from ..core.progress import progress_bar
from .calibration import batches_of, device_of, evaluating
from .conversion import converted_sites, recalled, swapped
from .decoding.pace import chart
from .expert_conversion import converted_experts, with_originals
from .generation import KernelTime
from .methods.folds import unfolded
from .quality import Metric, check_metric, scores
from .quantized_layer import original_of
from .recipes import check_model
from .report_runs import Generating, Passing, Side, Timing
from .texts import check_takes_text, inputs_in, is_causal, is_text, tokenizer_of, usual_text, windows_of

if TYPE_CHECKING:
    import pandas as pd

SIDES = ("before", "after")
CPU_TURNS, GPU_RUNS = 5, 3
KERNELS_SHOWN, NAME_SHOWN = 8, 70


@dataclass(frozen=True, repr=False)
class Report:
    _sides: list[Side]
    heading: str
    samples: dict[str, str]  # each model's continuation of the prompt, if there was a tokenizer

    def frame(self) -> "pd.DataFrame":
        """A row for each figure, with the columns before and after."""
        import pandas as pd

        return pd.DataFrame({name: side.figures for name, side in zip(SIDES, self._sides, strict=True)})

    def kernels(self) -> "pd.DataFrame":
        """From `torch.profiler`: each kernel's calls and time, before and after."""
        import pandas as pd

        rows = [(name, *each) for name, side in zip(SIDES, self._sides, strict=True) for each in side.kernels]
        table = pd.DataFrame(rows, columns=["model", *KernelTime._fields])
        return table.assign(share=table.time_us / table.groupby("model").time_us.transform("sum"))

    def profiles(self) -> dict[str, "pd.DataFrame"]:
        """`wb.decoder`'s profile of a token, before and after. Empty if it does not run this model."""
        return {name: side.profile for name, side in zip(SIDES, self._sides, strict=True) if side.profile is not None}

    def _tables(self) -> list["pd.DataFrame"]:
        top = self.kernels().groupby("model").head(KERNELS_SHOWN)
        top = top.assign(kernel=top.kernel.str[:NAME_SHOWN], share=top.share.map("{:.0%}".format))
        figures = self.frame().map(lambda value: f"{value:,.0f}" if value >= 1000 else f"{value:.4g}")
        return [figures, top.astype({"time_us": int}).set_index(["model", "kernel"])]

    def __repr__(self) -> str:
        return "\n\n".join([self.heading, *(table.to_string() for table in self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(f"<div>{table.to_html()}</div>" for table in self._tables())
        tables += chart(self.profiles()) if self.profiles() else ""
        return (
            f'<p>{html.escape(self.heading)}</p><div style="display: flex; flex-wrap: wrap; gap: 24px">{tables}</div>'
        )


def _move_parts(layer: nn.Module, device: torch.device | str) -> None:
    layer._buffers.update({name: part.to(device) for name, part in layer._buffers.items() if part is not None})


@contextmanager
def as_original(model: nn.Module) -> Iterator[None]:
    """For a while, with the quantized weights off the GPU."""
    sites = converted_sites(model)
    homes = {name: site.layer.device for name, site in sites.items()}
    waiting = {name: original_of(site.layer).weight.data for name, site in sites.items()}
    try:
        originals = {}
        for name, site in sites.items():
            originals[name] = recalled(site.layer)
            _move_parts(site.layer, "cpu")
        with swapped(sites, originals), ExitStack() as restored:
            for module in converted_experts(model).values():
                restored.enter_context(with_originals(module))
            restored.enter_context(unfolded(model))
            yield
    finally:
        for name, site in sites.items():
            original_of(site.layer).weight.data = waiting[name]
            _move_parts(site.layer, homes[name])


def _with_timings(side: Side, timings: list[Timing]) -> Side:
    figures = {name: median(each.figures[name] for each in timings) for name in timings[0].figures}
    middle = sorted(timings, key=lambda each: each.figures.get("decoder_tokens_s", 0))[len(timings) // 2]
    return side._replace(figures=figures | side.figures, profile=middle.profile)


def report(
    model: nn.Module,
    text: Any = None,
    *,
    tokenizer: Any = None,
    original: nn.Module | None = None,
    metric: Metric | None = None,
    windows: int = 4,
    length: int = 512,
    prompt_tokens: int = 128,
    new_tokens: int = 32,
    compiled: bool = False,
) -> Report:
    """Speed, memory, quality and kernels of a converted model, before and after. It is left as it was.

    `text` is whatever a calibration may be: by default, Python's own reference. A causal language model generates from
    text, and any other makes passes over its inputs. `metric` takes each model, and gives a number or a dict of them. A
    model with no originals needs an `original`. With `compiled`, it generates with a static cache, which transformers
    compiles on a GPU. Quality is judged on `windows` of `length` tokens, by `tokenizer` or the model's own. Speed is
    that of `new_tokens` after a prompt of `prompt_tokens`.
    """
    model = check_model(model)
    check_metric(metric)
    if original is not None and is_causal(model) != is_causal(check_model(original)):
        raise TypeError(f"original is a {type(original).__name__}; it must be of the same kind as model")
    if original is None and not (converted_sites(model) or converted_experts(model)):
        raise ValueError("model has no quantized layer; call wb.convert first")
    if is_text(text):
        check_takes_text(model)
        tokenizer = tokenizer or tokenizer_of(model)
    inputs = inputs_in(model, usual_text() if text is None else text, tokenizer, windows, length)
    run: Generating | Passing
    if is_causal(model) and isinstance(inputs, torch.Tensor):
        ids = windows_of(model, inputs, None, windows, length)
        run = Generating(model, ids, tokenizer, prompt_tokens, new_tokens, compiled)
    else:
        run = Passing(batches_of(model, inputs))

    # A CPU's pace drifts, so there the two take turns. A GPU's weights would have to move for each turn.
    turns, runs = (CPU_TURNS, 1) if device_of(model).type == "cpu" else (1, GPU_RUNS)
    timings: tuple[list[Timing], ...] = [], []
    found: list[Side] = []
    with progress_bar("Measuring", "turn", 2 * turns, leave=False) as bar:
        for _, (place, each) in product(range(turns), enumerate((model if original is None else original, model))):
            as_it_is = place or original is not None
            with nullcontext() if as_it_is else as_original(model), evaluating(each), torch.no_grad():
                if len(found) == place:
                    side = run.judged(each)
                    found.append(side._replace(figures=side.figures | scores(each, metric)))
                timings[place].append(run.timed(each, runs))
            bar.update()
    sides = [_with_timings(*each) for each in zip(found, timings, strict=True)]
    samples = {name: side.sample for name, side in zip(SIDES, sides, strict=True) if side.sample is not None}
    return Report(sides, f"On {machine_of(str(device_of(model))).name}{run.heading}", samples)
