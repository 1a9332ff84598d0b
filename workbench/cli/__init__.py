"""The `workbench` command."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..benchmarks.sheets import Column, Sheet, as_json
from ..benchmarks.tables import ANYWHERE, GPU_TABLES, PROBLEM, SLOW_TABLES, sheets_by_table, speed_sheet
from ..core import Machine
from ..core.machine import machine_of
from ..kernels.cpu.isa import widest
from ..store import recordings
from ..tuning import compare, export_tuned, import_tuned, tune
from ..workloads import Workload, read_shapes
from .chart import chart_of
from .doctor import doctor_sheet
from .model_options import add_quantize_options, add_report_options
from .page import put_block, read_page, write_page
from .quantize import quantize_sheets
from .report import report_sheets

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130
EXIT_CODES = "Exit codes: 0 success, 1 a measurement or check failed, 2 bad usage or input, 130 interrupted."
SOURCE = "a config.json, its folder, a model's name, a table of shapes or a TunableOp file"
ALL_TABLES = (*GPU_TABLES, *SLOW_TABLES, *ANYWHERE)
PEER_PACKAGES = {"cuda": ("nvidia-cudnn-cu13", "humming-kernels", "sgl-deep-gemm"), "cpu": ("onnxruntime",)}
GAINS = (
    PROBLEM,
    Column("calls", "Calls", "{}"),
    *(Column(f"{name}_us", f"{name.capitalize()}, µs", "{:.1f}") for name in ("before", "after", "peer")),
    *(Column(f"over_{name}", f"Over {name}", "{:.2f}×") for name in ("before", "peer")),
    Column("kernel", "Kernel"),
)


def _row_counts(text: str) -> Any:
    try:
        first, dash, last = text.partition("-")
        return range(int(first), int(last) + 1) if dash else [int(each) for each in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must be like 16, 1,16,64 or 1-4096") from None


def _add_workload_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--m", type=_row_counts, help="rows of x: 1,16,64, or 1-4096 for its ends and powers of two")
    parser.add_argument("--x", metavar="FORMAT", help="x's format, such as bf16 or e4m3/row")
    parser.add_argument("--weight", metavar="FORMAT", help="the weight's format, such as int4/g128")
    parser.add_argument("--device", help="cpu, cuda or cuda:N. Default: the GPU, if there is one")
    parser.add_argument(
        "--tensor-parallel", type=int, default=1, metavar="N", help="the parts that a model is cut into"
    )
    parser.add_argument("--address", help="a running Ray cluster to measure on, such as auto or host:6379")
    parser.add_argument("--separate", action="store_true", help="do not fuse q, k and v, or gate and up")
    parser.add_argument("--no-lm-head", action="store_true", help="leave a model's last layer out")


def _parser() -> argparse.ArgumentParser:
    about = "Tunes and measures GEMM kernels, and quantizes models, on this machine."
    parser = argparse.ArgumentParser(prog="workbench", description=about, epilog=EXIT_CODES)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=about, description=about, epilog=EXIT_CODES)
        made.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
        return made

    tuning = command("tune", "find and remember the fastest configuration for each shape; run again, it resumes")
    tuning.add_argument("source", help=SOURCE)
    _add_workload_options(tuning)
    tuning.add_argument("--seconds", type=float, help="the time budget")
    tuning.add_argument("--import", dest="imported", type=Path, metavar="FILE", help="a tuned table to start from")
    tuning.add_argument("--export", type=Path, metavar="FILE", help="a tuned table to write, or merge into")
    bench = command("bench", "time our kernels against their peers, and print the tables")
    bench.add_argument("source", nargs="?", help=f"{SOURCE}. Default: the benchmark's own tables")
    _add_workload_options(bench)
    about = "only this table; may be repeated. Default: the GPU kernels' tables, or with no GPU, cpu"
    bench.add_argument("--table", action="append", choices=ALL_TABLES, help=about)
    record = command("record", "tune, then bench, and keep the trials that ship with the package")
    record.add_argument("--folder", type=Path, default=recordings.FOLDER, help="default: inside the package")
    about = "only this table; may be repeated. Default: all but search"
    record.add_argument("--table", action="append", choices=[*GPU_TABLES, "search"], help=about)
    board = command("scoreboard", "measure every table that this machine can, and write them into a Markdown page")
    board.add_argument("--page", type=Path, default=Path("docs/performance.md"), help="default: %(default)s")
    board.add_argument("--table", action="append", choices=ALL_TABLES, help="only this table; may be repeated")
    board.add_argument("--record", action="store_true", help="tune first, and refresh the trials that ship")
    add_quantize_options(command("quantize", "turn a model into a quantized checkpoint; run again, it resumes"))
    add_report_options(command("report", "measure a quantized checkpoint beside its original"))
    command("doctor", "try the store, the compilers and a kernel on each device, and say what is missing")
    return parser


def _workload(options: argparse.Namespace) -> Workload:
    given = {name: getattr(options, name) for name in ("m", "x", "weight", "device", "tensor_parallel")}
    return read_shapes(options.source, **given, fused=not options.separate, lm_head=not options.no_lm_head)


def _tune(options: argparse.Namespace) -> Iterator[Sheet]:
    workload = _workload(options)
    if options.imported:
        import_tuned(options.imported)
    if options.export:
        export_tuned(options.export, [])  # a file that cannot be written should not wait for the end to say so
    start = time.monotonic()
    results = tune(workload, options.seconds, address=options.address)
    if options.export:
        export_tuned(options.export, workload)
    table = results.gains()
    missing = int(table.after_us.isna().sum())
    title = f"Tuned {len(table) - missing} of {len(table)} problems"
    columns = [*GAINS, *[Column("machine", "Machine")] * bool(options.address)]
    yield Sheet(title, columns, table.to_dict("records"), not missing or results.interrupted)  # type: ignore[arg-type]
    if results.interrupted and not (options.seconds and time.monotonic() - start >= options.seconds):
        raise KeyboardInterrupt


def _bench(options: argparse.Namespace) -> Iterator[Sheet]:
    recording, has_gpu = options.command == "record", torch.cuda.is_available()
    if not recording and options.source:
        if options.table:
            raise ValueError("give a source or --table, not both")
        if (results := compare(_workload(options), address=options.address)).interrupted:
            raise KeyboardInterrupt
        for machine in dict.fromkeys(trial.machine for trial in results):
            title = options.source + (f" on {machine.name}" if options.address else "")
            yield speed_sheet(title, [trial for trial in results if trial.machine == machine])
        return
    if not recording and vars(_parser().parse_args(["bench"])) != vars(options) | {"table": None, "json": False}:
        raise ValueError("options such as --m and --x go with a source")
    names = options.table or (GPU_TABLES if has_gpu or recording else ["cpu"])
    _check_gpu("record" if recording else "", names)
    for _, sheets in sheets_by_table(names, options.folder if recording else None):
        yield from sheets


def _check_gpu(work: str, names: Sequence[str]) -> None:
    needing = work or next((f"the table {name}" for name in names if name not in ANYWHERE), "")
    if needing and not torch.cuda.is_available():
        raise ValueError(f"{needing} needs a CUDA GPU, and this machine has none")


def _describe(machine: Machine) -> str:
    return machine.name if machine.arch else f"{machine.name}, {machine.sms} threads, {widest(machine).name}"


def _footnote(device: str) -> str:
    machine = machine_of(device)
    found = (each for name in PEER_PACKAGES[device] for each in metadata.distributions(name=name))
    versions = dict.fromkeys([machine.software, *(f"{each.name} {each.version}" for each in found)])
    return f"\n\n<sub>{_describe(machine)}; {', '.join(versions)}</sub>"


def _scoreboard(options: argparse.Namespace) -> Iterator[Sheet]:
    """A table that fails leaves its last figures on the page."""
    names = options.table or (ALL_TABLES if torch.cuda.is_available() else ANYWHERE)
    _check_gpu("--record" if options.record else "", names)
    write_page(options.page, read_page(options.page))  # a bad page should not wait for the first table to say so
    for name, sheets in sheets_by_table(names, recordings.FOLDER if options.record else None):
        if all(sheet.ok for sheet in sheets):
            footnote = "" if name == "search" else _footnote("cpu" if name in ANYWHERE else "cuda")
            put_block(options.page, name, "\n\n".join(sheet.markdown() for sheet in sheets) + footnote)
            write_page(options.page.with_name(f"{options.page.name}.svg"), chart_of(read_page(options.page)))
        yield from sheets


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    machines = [machine_of(device) for device in ["cuda"] * torch.cuda.is_available() + ["cpu"]]
    heading = "; ".join([*map(_describe, machines), machines[0].software])
    commands = {"tune": _tune, "scoreboard": _scoreboard, "quantize": quantize_sheets, "report": report_sheets}
    work = {**commands, "doctor": lambda _: [doctor_sheet()]}.get(options.command, _bench)
    sheets, code = list[Sheet](), 0
    try:
        for sheet in work(options):
            if not options.json:
                print(f"{'' if sheets else heading + chr(10)}\n{sheet.markdown()}", flush=True)
            sheets.append(sheet)
    except (ValueError, TypeError, OSError, ImportError) as error:
        parser.exit(BAD_USAGE, f"workbench {options.command}: {error}\n")
    except RuntimeError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        code = FAILED
    except KeyboardInterrupt:
        code = INTERRUPTED
    if options.json:
        print(as_json(heading, sheets))
    return code or FAILED * (not all(sheet.ok for sheet in sheets))
