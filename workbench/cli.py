"""The `workbench` command."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from .core import Trial
from .core.machine import machine_of
from .functional import linear
from .measure import recordings
from .tuning import benchmark

HOST_SHAPES = ((1, 4096, 4096), (16, 512, 512), (128, 128, 65536), (1000, 1001, 1003))


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def speed_table(title: str, trials: Sequence[Trial]) -> str:
    """In Markdown."""
    ratios = [trial.speedup for trial in trials if trial.ours and trial.speedup]
    summary = (
        f"mean {geometric_mean(ratios):.3f}×, worst {min(ratios):.3f}×" if len(ratios) == len(trials) else "FAILED"
    )
    peers = ", ".join(dict.fromkeys(trial.peer for trial in trials))
    lines = [f"### {title}: {summary}", ""]
    lines += [
        _line("Problem", "Kernel", "Ours, µs", f"{peers}, µs", "Ratio", "Roofline"),
        _line(*["---"] * 2, *["--:"] * 4),
    ]
    for trial in trials:
        figures = [trial.status, trial.reason, "", ""]
        if trial.speedup:
            figures = [f"{trial.time_us:.1f}", f"{trial.peer_us:.1f}", f"{trial.speedup:.2f}×"]
            figures.append(f"{trial.roofline_share or 0:.0%}")
        lines.append(_line(trial.problem.label, trial.kernel, *figures))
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


def _report(names: Sequence[str], folder: Path | None) -> int:
    """With a folder, it tunes and records first."""
    machine = machine_of("cuda")
    tables = [benchmark.TABLES[name] for name in names if name != "host"]
    print(f"{machine.name}; {machine.software}")
    measured = benchmark.record(folder) if folder else benchmark.measure(tables)
    for table, trials in zip(tables, measured, strict=True):
        print(f"\n{speed_table(table.title, trials)}")
    if "host" in names:
        print(f"\n{_host_table()}")
    return int(not all(trial.ours and trial.speedup for trials in measured for trial in trials))


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 if a measurement failed, 2 for bad usage or no GPU."""
    names = [*benchmark.TABLES, "host"]
    parser = argparse.ArgumentParser(prog="workbench", description="Measures GEMM kernels on this machine's GPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time our kernels against their peers, and print the tables")
    bench.add_argument("--table", action="append", choices=names, help="only this table; may be repeated")
    record = commands.add_parser("record", help="tune, then bench, and keep the trials that ship with the package")
    record.add_argument("--folder", type=Path, default=recordings.FOLDER, help="default: inside the package")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error(f"{options.command} needs a CUDA GPU, and this machine has none")
    return _report(names, options.folder) if options.command == "record" else _report(options.table or names, None)


if __name__ == "__main__":
    sys.exit(main())
