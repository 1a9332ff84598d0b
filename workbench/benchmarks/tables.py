"""The tables of `workbench bench`, `record` and `scoreboard`."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from ..core import Trial
from ..core.machine import machine_of
from ..functional import quantize
from ..measure.ceilings import ceilings
from ..store import recordings
from ..tuning.results import row
from . import cpu, host, kernels, sparse, timelines
from .sheets import Column, Sheet

FEW_ROWS = 16
GPTQ_BLOCKS = 4
GPU_TABLES = (*kernels.TABLES, "packing", "host", "new-sizes", "timelines", "solve")
SLOW_TABLES = ("autotune", "workload", "model", "decoder", "gptq")  # on a GPU, minutes each
ANYWHERE = ("search", "cpu", "cpu-model", "cpu-decoder")
ATTENTION_PEERS = {"torch_flash": "flash", "cudnn": "cuDNN"}
PROBLEM, RATIO = Column("problem", "Problem"), Column("speedup", "Ratio", "{:.2f}×")
ROOFLINE = Column("roofline_share", "Roofline", "{:.0%}")


def speed_sheet(title: str, trials: Sequence[Trial]) -> Sheet:
    """Weight-only products, which are about bytes, also get their GB/s."""
    ratios = [trial.speedup for trial in trials if trial.ours and trial.speedup]
    weight_only, ok, summary = trials[0].problem.weight_only, len(ratios) == len(trials), "FAILED"
    if ok:
        summary = f"mean {geometric_mean(ratios):.3f}×, worst {min(ratios):.3f}×"
        few = [ratio for ratio, trial in zip(ratios, trials, strict=True) if trial.problem.m <= FEW_ROWS]
        if weight_only and 0 < len(few) < len(ratios):
            summary += f"; up to M = {FEW_ROWS}, mean {geometric_mean(few):.3f}×"
    peers = " or ".join(dict.fromkeys(trial.peer for trial in trials if trial.peer)) or "Peer"
    columns = [PROBLEM, Column("kernel", "Kernel"), Column("time_us", "Ours, µs", "{:.1f}")]
    columns += [Column("peer_us", f"{peers}, µs", "{:.1f}"), RATIO, *[Column("gbs", "GB/s", "{:,.0f}")] * weight_only]
    columns += [ROOFLINE, *[Column("status", "Status"), Column("limit", "Why")] * (not ok)]
    return Sheet(f"{title}: {summary}", columns, [row(trial) for trial in trials], ok)


def _attention_row(label: str, passes: kernels.Comparisons) -> dict[str, Any]:
    """The passes' times add up. A peer that failed in one has none."""
    ours = [comparison[0] for comparison in passes]
    time_us = sum(trial.time_us or math.nan for trial in ours)
    found = {"problem": label, "kernel": ours[0].kernel, "time_us": time_us}
    for peer in ATTENTION_PEERS:
        peer_us = sum(
            next((t.time_us for t in comparison if t.kernel == peer), None) or math.nan for comparison in passes
        )
        found |= {f"{peer}_us": peer_us, f"over_{peer}": peer_us / time_us}
    return found | {"tflops": sum(trial.flops for trial in ours) / time_us / 1e6}


def attention_sheet(title: str, comparisons: kernels.Comparisons) -> Sheet:
    """A backward pass comes after its forward one, and is shown with it."""
    rows, forward = [], comparisons[0]
    for comparison in comparisons:
        forward = comparison if comparison[0].problem.op == "attention" else forward
        label = forward[0].problem.label.replace(" attention", "")
        passes = [comparison] if comparison is forward else [forward, comparison]
        rows.append(_attention_row(label, passes) | {"passes": "forward" if comparison is forward else "both"})
    columns = [Column("problem", "Heads of queries×keys×size"), Column("passes", "Passes")]
    columns += [Column("time_us", "Ours, µs", "{:.0f}"), Column("tflops", "TFLOP/s", "{:.0f}")]
    for peer, name in ATTENTION_PEERS.items():
        columns += [Column(f"{peer}_us", f"{name}, µs", "{:.0f}"), Column(f"over_{peer}", "Ratio", "{:.2f}×")]
    ok = all(comparison[0].ours and comparison[0].speedup for comparison in comparisons)
    return Sheet(title + (": FAILED" if not ok else ""), columns, rows, ok)


def _packing_sheet() -> Sheet:
    weight, rows = torch.randn(28672, 4096, device="cuda", dtype=torch.bfloat16), []
    for name in ("int4/g128", "int3/g128/asym", "int2/g64/asym", "int8/row"):
        times = {}
        for call in ("first_ms", "second_ms"):
            torch.cuda.synchronize()
            start = time.perf_counter()
            packed = quantize(weight, name)
            torch.cuda.synchronize()
            times[call] = 1e3 * (time.perf_counter() - start)
        rows.append({"format": name, **times, "bits": 8 * packed.nbytes / weight.numel()})
    columns = [Column("format", "Format"), Column("first_ms", "First call, ms", "{:.1f}")]
    columns += [Column("second_ms", "Once loaded, ms", "{:.1f}"), Column("bits", "Bits a weight", "{:.3f}")]
    return Sheet("Quantizing and packing a 28672×4096 weight", columns, rows)


def _cpu_sheet(title: str, peer: str, lines: Sequence[cpu.Line]) -> Sheet:
    rows = [
        {"problem": each.label, "time_us": us, "peer_us": peer_us, "speedup": peer_us / us, "roofline_share": share}
        for each, us, peer_us, share in lines
    ]
    times = Column("time_us", "Ours, µs", "{:.0f}"), Column("peer_us", f"{peer}, µs", "{:.0f}")
    return Sheet(title, [PROBLEM, *times, RATIO, ROOFLINE], rows)


def _tuning_sheet(name: str) -> Sheet:
    from . import tuning as tuning

    if name == "autotune":
        races = list(tuning.against_autotune())
        rows = [r._asdict() | {"problem": r.problem.label, "speedup": r.autotune_seconds / r.seconds} for r in races]
        columns = [PROBLEM, Column("seconds", "Ours, s", "{:.1f}"), Column("autotune_seconds", "Its, s", "{:.1f}")]
        columns += [RATIO, Column("winner_over_autotunes", "Our winner's time over its", "{:.3f}")]
        return Sheet("A user's kernel of 96 configurations, against triton.autotune", columns, rows)
    tuned, seconds = tuning.tuning_seconds(problems := tuning.llama_workload())
    columns = [Column("problems", "Problems tuned", "{}"), Column("seconds", "Seconds", "{:.0f}")]
    title = "Llama-3-8B's layers in bf16, FP8 per row and int4, at M = 1 to 4096"
    return Sheet(title, columns, [{"problems": tuned, "seconds": seconds}], tuned == len(problems))


def _model_sheet(on_gpu: bool) -> Sheet:
    from . import models as models

    rows = [
        each._asdict() | {"ratio": each.ours / each.against} for each in (models.on_gpu if on_gpu else models.on_cpu)()
    ]
    columns = [Column("name", "Figure"), Column("ours", "Value", "{:,.2f}")]
    columns += [Column("baseline", "Set against"), Column("against", "Its value", "{:,.2f}")]
    title = "Llama-3-8B's shape with random weights, compiled with a static cache" if on_gpu else models.USUAL_MODEL
    return Sheet(title, [*columns, Column("ratio", "Ratio", "{:.2f}×")], rows)


def _gptq_sheet() -> Sheet:
    from . import models as models

    seconds, peak = models.calibration_cost(models.LLAMA_3_8B | {"num_hidden_layers": GPTQ_BLOCKS})
    rows = [{"blocks": GPTQ_BLOCKS, "seconds": seconds, "gb": peak / 1e9}]
    columns = [Column("blocks", "Blocks", "{}"), Column("seconds", "Seconds for each", "{:.1f}")]
    title = "GPTQ to int4/g128 on Llama-3-8B's blocks, with 128 windows of 2,048 tokens"
    return Sheet(title, [*columns, Column("gb", "Peak memory beyond the weights, GB", "{:.1f}")], rows)


def _decoder_sheet(on_gpu: bool) -> Sheet:
    from . import decoding as decoding

    return decoding.on_gpu() if on_gpu else decoding.on_cpu()


def _search_sheet(folder: Path | None) -> Sheet:
    """A replay of recorded sweeps. With a folder, it records them first."""
    from . import tuning as tuning

    if folder:
        tuning.record_held_out(folder)
    sweeps = tuning.held_out_sweeps(folder or recordings.FOLDER)
    if not sweeps:
        raise ValueError("no sweeps of the untuned shapes are recorded; run `workbench record --table search` on a GPU")
    rows: list[dict[str, Any]] = [
        {"problem": swept[0].problem.label, "space": len(swept)}
        | {f"found_{percent}": tuning.share_found(swept, percent / 100) for percent in (10, 20)}
        for swept in sweeps
    ]
    columns = [Column(f"found_{percent}", f"Of the best, trying {percent}%", "{:.1%}") for percent in (10, 20)]
    near, nearer = (sum(row[key] >= share for row in rows) for key, share in (("found_20", 0.97), ("found_10", 0.99)))
    title = (
        f"The search, on {len(rows)} sweeps recorded on {sweeps[0][0].machine.name}: "
        f"{near} within 3% at 20%, {nearer} within 1% at 10%"
    )
    return Sheet(title, [PROBLEM, Column("space", "Configurations", "{}"), *columns], rows)


def _cpu_sheets() -> Iterator[Sheet]:
    for x_format, level in zip(cpu.X_FORMATS, (0, 4), strict=True):
        lines = list(cpu.against_onnxruntime(x_format))
        mean = geometric_mean(line.peer_us / line.time_us for line in lines)
        yield _cpu_sheet(f"x in {x_format}: mean {mean:.2f}×", f"MatMulNBits level {level}", lines)
    yield _cpu_sheet("Other formats", "Our int4", list(cpu.against_int4()))
    rows: list[dict[str, Any]] = [{"problem": problem.label, **times} for problem, times in cpu.by_instruction_set()]
    sets = [Column(name, f"For {name}, µs", "{:,.0f}") for name in rows[0] if name != "problem"]
    yield Sheet("Instruction sets", [PROBLEM, *sets], rows)
    if found := ceilings(machine_of("cpu")):
        columns = Column("gbs", "GB/s", "{:.1f}"), Column("gflops", "GFLOP/s in fp32", "{:.0f}")
        yield Sheet("Measured ceilings", columns, [{"gbs": found.bandwidth_gbs, "gflops": found.fp32_gflops}])


def _failed_without_a_peer(sheet: Sheet, comparisons: kernels.Comparisons) -> Sheet:
    """A ratio to the peers that are left could flatter us."""
    lost = [peer for ours, *peers in comparisons if ours.ok for peer in peers if peer.status in ("crashed", "wrong")]
    if not lost:
        return sheet
    why = f"{lost[0].kernel} on {lost[0].problem.label}: {lost[0].reason}"
    return sheet._replace(title=f"{sheet.title}. FAILED: {why}", ok=False)


def _kernel_sheets(names: Sequence[str], folder: Path | None) -> Iterator[tuple[str, list[Sheet]]]:
    tables = [kernels.TABLES[name] for name in names]
    measured = kernels.record(folder, tables) if folder else kernels.measure(tables)
    for name, table, comparisons in zip(names, tables, measured, strict=True):
        ours = [comparison[0] for comparison in comparisons]
        sheet = attention_sheet(table.title, comparisons) if name == "attention" else speed_sheet(table.title, ours)
        yield name, [_failed_without_a_peer(sheet, comparisons)]


def sheets_by_table(names: Sequence[str], folder: Path | None = None) -> Iterator[tuple[str, list[Sheet]]]:
    """Each table as soon as it is measured. With a folder, it tunes and records first."""
    if of_kernels := [name for name in kernels.TABLES if name in names]:
        yield from _kernel_sheets(of_kernels, folder)
    others: dict[str, Callable[[], list[Sheet]]] = {
        "packing": lambda: [_packing_sheet()],
        "host": lambda: [host.repeated_calls()],
        "new-sizes": lambda: [host.new_sizes()],
        "timelines": lambda: [timelines.overheads(folder)],
        "solve": lambda: [sparse.solves()],
        "autotune": lambda: [_tuning_sheet("autotune")],
        "workload": lambda: [_tuning_sheet("workload")],
        "search": lambda: [_search_sheet(folder)],
        "model": lambda: [_model_sheet(on_gpu=True)],
        "cpu": lambda: list(_cpu_sheets()),
        "cpu-model": lambda: [_model_sheet(on_gpu=False)],
        "decoder": lambda: [_decoder_sheet(on_gpu=True)],
        "gptq": lambda: [_gptq_sheet()],
        "cpu-decoder": lambda: [_decoder_sheet(on_gpu=False)],
    }
    yield from ((name, make()) for name, make in others.items() if name in names)
