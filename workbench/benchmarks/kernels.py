"""The speed tables of the docs, and the trials that ship with the package."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..core import Machine, Problem, Trial
from ..core.machine import machine_of
from ..store import recordings
from ..tuning.search import by_estimate, tune_in
from ..tuning.session import Session

on_gpu = partial(Problem, device="cuda")

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # N and K of qkv, o, gate_up and down
QWEN2_7B = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
BERT_BASE = ((768, 768), (3072, 768))
# The side and the channels of each batch norm's images.
RESNET_50 = [(112, 64), (56, 64), (56, 128), (56, 256), (28, 128), (28, 256), (28, 512)]
RESNET_50 += [(14, 256), (14, 512), (14, 1024), (7, 512), (7, 2048)]
SMALL_FORMATS = (("bf16",), ("e4m3/row",), ("int8/row",), ("bf16", "int4/g128"))
# Experts, those chosen, the hidden size and the inner one.
QWEN3_30B, MIXTRAL, GPT_OSS_20B = (128, 8, 2048, 768), (8, 2, 4096, 14336), (32, 4, 2880, 2880)
EXPERT_TOKENS = (1, 16, 128, 1024, 4096)
EXPERT_FORMATS = (("bf16",), ("e4m3/g128", "e4m3/128x128"), ("bf16", "int4/g128"))
NARROW_GRAMS = ((16384, 128), (256, 256), (512, 512), (4096, 512), (2048, 768), (256, 1024), (1024, 1024), (1536, 1536))
SUITE_M = (1, 16, 64, 256, 1024, 4096)
WIDTHS = ("int4/g128", "int3/g128", "int2/g128", "int8/row", "e4m3/row")
UNQUANTIZED = "cublas_unquantized"

Comparisons = list[list[Trial]]  # for each problem: our trial, then the peers'


class Table(NamedTuple):
    title: str
    problems: list[Problem]
    kernel: str | None = None
    tuned: bool = True  # False: never recorded, and never shown to the cost model
    peer: str = ""  # in place of the fastest that applies
    curves: Sequence[Problem] = ()  # recorded with it, for the throughput explorer


def _suite(*formats: str) -> list[Problem]:
    return [on_gpu(m, n, k, *formats) for n, k in LLAMA_3_8B for m in SUITE_M]


def _untuned(*formats: str) -> list[Problem]:
    return [on_gpu(m, n, k, *formats) for n, k in QWEN2_7B for m in (3, 40, 600)]


def _experts(models: Sequence[tuple[int, ...]], *formats: str, **options: int) -> list[Problem]:
    return [
        on_gpu(m, n, k, *formats, op="moe", batch=experts, activation="silu", options={"chosen": chosen, **options})
        for experts, chosen, k, n in models
        for m in EXPERT_TOKENS
    ]


def _experts_table(title: str, formats: tuple[str, ...], *models: tuple[int, ...]) -> Table:
    return Table(
        title, _experts((QWEN3_30B, MIXTRAL, *models), *formats), curves=_experts([QWEN3_30B], *formats, hot=4)
    )


def _attention(heads: int, length: int, size: int, **options: Any) -> list[Problem]:
    passes = "attention", "attention_backward"
    return [on_gpu(length, length, size, op=op, batch=heads, options=options) for op in passes]


TABLES = {
    "suite": Table(
        "bf16, Llama-3-8B's layers",
        _suite("bf16"),
        curves=[on_gpu(m, n, k) for n, k in LLAMA_3_8B for m in (4, 128, 512, 2048)],
    ),
    "square": Table("The CUDA kernel alone", [on_gpu(size, size, size) for size in (4096, 8192)], "cuda_hopper"),
    "untuned": Table("Untuned: Qwen2-7B's layers", _untuned("bf16"), tuned=False),
    "unaligned": Table("Unaligned sizes", [on_gpu(4096, 50257, 768), on_gpu(1000, 1001, 1003)]),
    "batched": Table(
        "Split-K and batches",
        [
            on_gpu(128, 128, 65536),
            on_gpu(64, 256, 16384),
            on_gpu(512, 512, 128, "fp16", batch=32, layout="nn"),
            on_gpu(128, 128, 64, "fp16", batch=256, layout="nn"),
            on_gpu(2048, 2048, 2048, "fp16", batch=8, layout="nn"),
        ],
    ),
    "fp8-tensor": Table("FP8 per tensor", _suite("e4m3/tensor")),
    "fp8-row": Table("FP8 per row", _suite("e4m3/row")),
    "fp8-block": Table("FP8 in blocks", _suite("e4m3/g128", "e4m3/128x128")),
    "int8": Table("int8 per row", _suite("int8/row")),
    "gated": Table(
        "Gated FP8", [on_gpu(m, 14336, 4096, "e4m3", op="gated_linear", activation="silu") for m in (16, 256, 4096)]
    ),
    "int4": Table("int4 weights", _suite("bf16", "int4/g128")),
    "int4-untuned": Table("int4 weights, untuned: Qwen2-7B's layers", _untuned("bf16", "int4/g128"), tuned=False),
    "mxfp4": Table("MXFP4 weights", _suite("bf16", "mxfp4")),
    "nvfp4": Table("NVFP4 weights", _suite("bf16", "nvfp4")),
    "nf4": Table("NF4 weights, by a table", _suite("bf16", "nf4/g128")),
    "w4a8-fp8": Table("int4 weights by FP8 rows", _suite("e4m3/row", "int4/g128")),
    "w4a8-int8": Table("int4 weights by int8 rows", _suite("int8/row", "int4/g128")),
    "widths": Table(
        "Other widths",
        [on_gpu(1, 28672, 4096, "bf16", weight) for weight in (*WIDTHS, "int8/g128")],
        peer=UNQUANTIZED,
        curves=[on_gpu(m, 14336, 4096, "bf16", w) for w in WIDTHS for m in (1, 4, 16, 32, 64, 128, 256, 1024, 4096)],
    ),
    "small": Table(
        "Small layers: BERT-base's",
        [on_gpu(m, n, k, *formats) for formats in SMALL_FORMATS for n, k in BERT_BASE for m in (1, 32, 256, 2048)],
    ),
    "experts": _experts_table("Experts in bf16", EXPERT_FORMATS[0], GPT_OSS_20B),
    "experts-fp8": _experts_table("Experts in block FP8", EXPERT_FORMATS[1]),
    "experts-int4": _experts_table("Experts in int4", EXPERT_FORMATS[2]),
    "experts-mxfp4": Table("Experts in MXFP4", _experts((QWEN3_30B, MIXTRAL, GPT_OSS_20B), "bf16", "mxfp4")),
    "experts-untuned": Table(
        "Experts, untuned and skewed", _experts([(64, 6, 2048, 1408)], "bf16", hot=4), tuned=False
    ),
    "quantize": Table(
        "Quantizers",
        [
            on_gpu(m=m, k=k, op="quantize", out=f"e4m3/{block}")
            for m, k in ((16, 4096), (4096, 4096), (16384, 8192))
            for block in ("row", "tensor", "g128")
        ],
        tuned=False,
    ),
    "attention": Table(
        "Attention",
        [
            *_attention(4 * 32, 4096, 128),
            *_attention(4 * 32, 4096, 128, causal=True),
            *_attention(4 * 32, 4096, 64, causal=True),
            *_attention(16 * 32, 1000, 128, causal=True, group=4),
            # One token of 32 sequences, and of one: wb.attention makes rows of a group's heads.
            on_gpu(4, 4096, 128, op="attention", batch=32 * 8),
            on_gpu(4, 4096, 128, op="attention", batch=8),
        ],
        curves=[_attention(4 * 32, length, 128, causal=True)[0] for length in (128, 256, 512, 1024, 2048)],
    ),
    "gram": Table(
        "wb.gram",
        [
            *(on_gpu(m, n, op="gram") for m, n in ((8192, 8192), (4096, 4096), (2048, 14336), (65536, 512))),
            *(on_gpu(4096, 4096, x=element, op="gram") for element in ("fp32", "fp64")),
            *(on_gpu(4096, 4096, x=each, op="gram", options={"triangular": "lower"}) for each in ("bf16", "fp64")),
        ],
        curves=[on_gpu(2048, 2048, op="gram")],
    ),
    "gram-narrow": Table("wb.gram, under 2048 columns", [on_gpu(m, n, op="gram") for m, n in NARROW_GRAMS]),
}
TABLES |= {
    f"batch-norm{'-last' * is_last}": Table(
        f"Batch norm, {'channels-last' if is_last else 'NCHW'}: ResNet-50 in training, at batch 64",
        [
            on_gpu(64 * side**2 if is_last else 64, channels, 1 if is_last else side**2, "fp16", op=op)
            for op in ("batch_norm", "batch_norm_backward")
            for side, channels in RESNET_50
        ],
        tuned=False,
    )
    for is_last in (False, True)
}
SWEPT_WHOLE = [on_gpu(m, 4096, 4096) for m in (16, 256, 4096)] + [on_gpu(16, 4096, 4096, "bf16", "int4/g128")]
BREADTH = 18  # configurations recorded for each of the other problems


def _compare(session: Session, tables: Sequence[Table]) -> list[Comparisons]:
    return [session.compare(table.problems, table.kernel, table.peer) for table in tables]


def measure(tables: Sequence[Table]) -> list[Comparisons]:
    """Each table's trials, all from one worker."""
    return Session().finish(lambda session: _compare(session, tables))


def recorded_problems(tables: Sequence[Table]) -> list[Problem]:
    return list(dict.fromkeys(each for table in tables if table.tuned for each in (*table.problems, *table.curves)))


def merge(folder: Path, card: Machine, problems: Sequence[Problem], trials: Sequence[Trial]) -> None:
    """Replaces what this card's files say about these problems, and keeps the rest."""
    keys = {problem.key for problem in problems}
    for method in ("sweep", "final", "compare"):
        path = recordings.path_in(folder, card, method)
        kept = [trial for trial in recordings.read(path) if trial.problem.key not in keys] if path.exists() else []
        new = [trial for trial in trials if trial.method == method and trial.problem.key in keys]
        # Where two tables compare one problem, the first has its usual peer.
        firsts = {trial.problem.key: trial for trial in reversed(new)}
        recordings.write(path, kept + [each for each in new if method != "compare" or firsts[each.problem.key] is each])


def record(folder: Path, tables: Sequence[Table]) -> list[Comparisons]:
    """Tunes and measures the tables, and keeps their trials in the folder. Like any sweep, it resumes."""
    card = machine_of("cuda")
    folder.mkdir(parents=True, exist_ok=True)
    problems = recorded_problems(tables)

    def work(session: Session) -> list[Comparisons]:
        tune_in(session, [problem for problem in problems if problem not in SWEPT_WHOLE], breadth=BREADTH)
        for problem in (each for each in SWEPT_WHOLE if each in problems):
            session.search(problem, by_estimate(problem, card))
        for table in tables:
            session.compare(table.curves, None, table.peer)
        found = _compare(session, tables)
        merge(folder, card, problems, session.trials)
        return found

    return Session().finish(work)
