"""The `workbench` command."""

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from .analysis import cpu_benchmark
from .core import Trial
from .core.machine import machine_of
from .functional import linear, quantize
from .kernels.cpu.isa import widest
from .measure import recordings
from .measure.ceilings import ceilings
from .tuning import benchmark
from .tuning.results import row

FEW_ROWS = 16
HOST_SHAPES = ((1, 4096, 4096), (16, 512, 512), (128, 128, 65536), (1000, 1001, 1003))


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def speed_table(title: str, trials: Sequence[Trial]) -> str:
    """In Markdown. Weight-only products, which are about bytes, also get their GB/s."""
    ratios = [trial.speedup for trial in trials if trial.ours and trial.speedup]
    weight_only, summary = trials[0].problem.weight_only, "FAILED"
    if len(ratios) == len(trials):
        summary = f"mean {geometric_mean(ratios):.3f}×, worst {min(ratios):.3f}×"
        few = [ratio for ratio, trial in zip(ratios, trials, strict=True) if trial.problem.m <= FEW_ROWS]
        if weight_only and 0 < len(few) < len(ratios):
            summary += f"; up to M = {FEW_ROWS}, mean {geometric_mean(few):.3f}×"
    peers = " or ".join(dict.fromkeys(trial.peer for trial in trials))
    columns = ["Ours, µs", f"{peers}, µs", "Ratio", *["GB/s"] * weight_only, "Roofline"]
    lines = [f"### {title}: {summary}", "", _line("Problem", "Kernel", *columns)]
    lines.append(_line("---", "---", *["--:"] * len(columns)))
    for trial in trials:
        figures = [trial.status, trial.reason, *[""] * (len(columns) - 2)]
        if trial.speedup:
            figures = [f"{trial.time_us:.1f}", f"{trial.peer_us:.1f}", f"{trial.speedup:.2f}×"]
            figures += [*[f"{row(trial)['gbs']:,.0f}"] * weight_only, f"{trial.roofline_share or 0:.0%}"]
        lines.append(_line(trial.problem.label, trial.kernel, *figures))
    return "\n".join(lines)


def _packing_table() -> str:
    weight = torch.randn(28672, 4096, device="cuda", dtype=torch.bfloat16)
    lines = ["### Quantizing and packing a 28672×4096 weight", ""]
    lines += [_line("Format", "First call, ms", "Second, ms", "Bits a weight"), _line("---", *["--:"] * 3)]
    for name in ("int4/g128", "int3/g128/asym", "int2/g64/asym", "int8/row"):
        times = []
        for _ in range(2):
            torch.cuda.synchronize()
            start = time.perf_counter()
            packed = quantize(weight, name)
            torch.cuda.synchronize()
            times.append(f"{1e3 * (time.perf_counter() - start):.1f}")
        lines.append(_line(name, *times, f"{8 * packed.nbytes / weight.numel():.3f}"))
    return "\n".join(lines)


def _host_table() -> str:
    lines = ["### Host time of a repeated eager call", ""]
    lines += [_line("M×N×K", "wb.linear, µs", "F.linear, µs", "Ours over torch's"), _line("---", *["--:"] * 3)]
    for m, n, k in HOST_SHAPES:
        x, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        calls = [partial(linear, x, weight), partial(torch.nn.functional.linear, x, weight)]
        ours, theirs = benchmark.host_times_us(calls, torch.cuda.synchronize)
        lines.append(_line(f"{m}×{n}×{k}", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×"))
    return "\n".join(lines)


def _cpu_table(title: str, peer: str, lines: Sequence[cpu_benchmark.Line]) -> str:
    rows = [_line("Problem", "Ours, µs", f"{peer}, µs", "Ratio", "Roofline"), _line("---", *["--:"] * 4)]
    for problem, time_us, peer_us, share in lines:
        rows.append(
            _line(problem.label, f"{time_us:.0f}", f"{peer_us:.0f}", f"{peer_us / time_us:.2f}×", f"{share:.0%}")
        )
    return "\n".join([f"### {title}", "", *rows])


def _report_cpu() -> int:
    machine = machine_of("cpu")
    print(f"{machine.name}, {machine.sms} threads, {widest(machine).name}; {machine.software}")
    try:
        for x_format, level in zip(cpu_benchmark.X_FORMATS, (0, 4), strict=True):
            lines = list(cpu_benchmark.against_onnxruntime(x_format))
            mean = geometric_mean(line.peer_us / line.time_us for line in lines)
            print(f"\n{_cpu_table(f'x in {x_format}: mean {mean:.2f}×', f'MatMulNBits level {level}', lines)}")
        print(f"\n{_cpu_table('Other widths', 'Our int4', list(cpu_benchmark.against_int4()))}")
    except RuntimeError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    if found := ceilings(machine):
        print(f"\nMeasured ceilings: {found.bandwidth_gbs:.1f} GB/s, {found.fp32_gflops:.0f} GFLOP/s in fp32")
    return 0


def _report(names: Sequence[str], folder: Path | None) -> int:
    """With a folder, it tunes and records first."""
    machine = machine_of("cuda")
    tables = [benchmark.TABLES[name] for name in names if name in benchmark.TABLES]
    print(f"{machine.name}; {machine.software}")
    measured = benchmark.record(folder, tables) if folder else benchmark.measure(tables)
    for table, trials in zip(tables, measured, strict=True):
        print(f"\n{speed_table(table.title, trials)}")
    for name, make in (("packing", _packing_table), ("host", _host_table)):
        if name in names:
            print(f"\n{make()}")
    return int(not all(trial.ours and trial.speedup for trials in measured for trial in trials))


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 if a measurement failed, 2 for bad usage or a missing GPU."""
    for_gpu = [*benchmark.TABLES, "packing", "host"]
    parser = argparse.ArgumentParser(prog="workbench", description="Measures GEMM kernels on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time our kernels against their peers, and print the tables")
    about = "only this table; may be repeated. Default: all of the GPU's, or with no GPU, cpu"
    bench.add_argument("--table", action="append", choices=[*for_gpu, "cpu"], help=about)
    record = commands.add_parser("record", help="tune, then bench, and keep the trials that ship with the package")
    record.add_argument("--folder", type=Path, default=recordings.FOLDER, help="default: inside the package")
    record.add_argument("--table", action="append", choices=for_gpu, help="only this table; may be repeated")
    options = parser.parse_args(argv)
    has_gpu, recording = torch.cuda.is_available(), options.command == "record"
    names = options.table or (for_gpu if has_gpu or recording else ["cpu"])
    on_gpu = [name for name in names if name != "cpu"]
    if on_gpu and not has_gpu:
        parser.error(
            f"{'record' if recording else f'the table {on_gpu[0]}'} needs a CUDA GPU, and this machine has none"
        )
    failed = _report(on_gpu, options.folder if recording else None) if on_gpu else 0
    return failed | (_report_cpu() if "cpu" in names else 0)


if __name__ == "__main__":
    sys.exit(main())
