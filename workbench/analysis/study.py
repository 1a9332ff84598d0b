"""wb.precision: what each format costs in error, and buys in time, on one product."""

import math
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..backends.cpp.compiler import lack
from ..core.machine import machine_of
from ..core.problem import ACCUMULATIONS, check_one_of
from ..formats import STORAGE_NAMES, Format
from ..functional import QTensor, last_choice, quantize
from ..functional.checks import FLOATS
from . import accumulation, errors, rounding, sources
from .schemes import USUAL, Entry, Scheme, convert, schemes_of
from .sources import Source
from .timing import time_calls

if TYPE_CHECKING:
    import pandas as pd

SHORTEST = 16  # of the lengths and the groups that are tried


class Finding(NamedTuple):
    """One scheme's summary. Its tensors are not kept."""

    row: dict[str, Any]
    histogram: list[float]
    by_row: list[float]
    by_column: list[float]


def _table(rows: Iterable[Any], *columns: str) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(list(rows), columns=list(columns) or None)


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if share else "0"


class Precision:
    """A study of x @ weight.T. Each view is a DataFrame, of one format if it is named, or else of all."""

    def __init__(self, x: torch.Tensor, weight: torch.Tensor, accumulate: str, out_dtype: torch.dtype | None) -> None:
        check_one_of("accumulate", accumulate, ACCUMULATIONS)
        check_one_of("out_dtype", out_dtype, (None, *FLOATS))
        self.x, self.weight, self.machine = x, weight, machine_of(str(x.device))
        self._options: dict[str, Any] = {"accumulate": accumulate, "out_dtype": out_dtype or x.dtype}
        self._simulates = accumulate == "fast" and not (accumulation.has_fp8(str(x.device)) or lack())
        self._exact = x.double() @ weight.double().T
        self._findings: dict[Scheme, Finding] = {}
        self._format_errors: dict[tuple[Format, Format, int], float] = {}

    def add(self, scheme: Scheme) -> None:
        """Measures one more scheme's errors."""
        x, x_clipped, x_flushed = rounding.losses(self.x, scheme.x)
        weight, weight_clipped, weight_flushed = rounding.losses(self.weight, scheme.weight)
        exact, ideal = self._exact, x @ weight.T
        converted = convert(rounding.cut(self.weight, scheme.weight), scheme.weight)
        result = scheme.call(rounding.cut(self.x, scheme.x), converted, **self._options)
        ran, format_error = last_choice(), errors.relative(ideal, exact)
        assert ran
        sampled: tuple[slice, ...] = ()
        if simulated := self._simulates and accumulation.sums_fast(scheme.x, scheme.weight):
            assert isinstance(converted, QTensor)
            sampled, sums = accumulation.simulated_fast(quantize(self.x, scheme.x.name), converted)
            result = sums.to(result)
        row = {
            "format": scheme.label,
            "x_format": scheme.x.name,
            "weight_format": scheme.weight.name,
            "format_error": format_error,
            "kernel_error": errors.relative(result, ideal[sampled]),
            "total_error": errors.relative(result, exact[sampled]),
            "sqnr_db": errors.sqnr_db(format_error),
            "largest_format_error": errors.largest(ideal, exact),
            "largest_kernel_error": errors.largest(result, ideal[sampled]),
            "x_clipped": x_clipped,
            "weight_clipped": weight_clipped,
            "x_flushed": x_flushed,
            "weight_flushed": weight_flushed,
            "weight_bits": 8 * converted.nbytes / weight.numel(),
            "emulated": ran.source.startswith("emulated") or (scheme.x.name == "tf32" and self.machine.arch < 80),
            "simulated": simulated,
            "kernel": ran.kernel,
            "ours": ran.ours,
            "time_us": math.nan,
            "timing": "",
            "pareto": False,
            "machine": self.machine.name,
        }
        lines = (errors.relative_along(ideal, exact, axis).tolist() for axis in (1, 0))
        self._findings[scheme] = Finding(row, errors.histogram(ideal - exact, exact), *lines)

    def time(self) -> None:
        """Times all the schemes in turns, and marks the best trade-offs."""
        rows = {scheme: finding.row for scheme, finding in self._findings.items()}
        times = time_calls(
            {scheme: row["emulated"] for scheme, row in rows.items()}, self.x, self.weight, self._options
        )
        points = [(each.time_us, row["total_error"]) for each, row in zip(times, rows.values(), strict=True)]
        for row, timing, best in zip(rows.values(), times, errors.unbeaten(points), strict=True):
            row.update(timing._asdict(), pareto=best)

    def _chosen(self, format: str | None) -> list[tuple[Scheme, Finding]]:
        if format is not None:
            check_one_of("format", format, [scheme.label for scheme in self._findings])
        return [each for each in self._findings.items() if format in (None, each[0].label)]

    def _format_error(self, x_format: Format, weight_format: Format, k: int) -> float:
        if (key := (x_format, weight_format, k)) not in self._format_errors:
            x, weight = self.x[:, :k], self.weight[:, :k]
            exact = self._exact if k == self.x.shape[1] else x.double() @ weight.double().T
            ideal = rounding.rounded(x, x_format) @ rounding.rounded(weight, weight_format).T
            self._format_errors[key] = errors.relative(ideal, exact)
        return self._format_errors[key]

    def _lengths(self) -> list[int]:
        k = self.x.shape[1]
        return sorted({k, *(2**power for power in range(k.bit_length()) if 2**power >= SHORTEST)})

    def frame(self) -> "pd.DataFrame":
        """One row for each format."""
        return _table(finding.row for finding in self._findings.values())

    def histogram(self, format: str | None = None) -> "pd.DataFrame":
        """The share of outputs by the size of their format error, over the exact output's root mean square."""
        rows = (
            (scheme.label, *each)
            for scheme, finding in self._chosen(format)
            for each in zip(errors.EDGES, errors.EDGES[1:], finding.histogram, strict=False)
        )
        return _table(rows, "format", "low", "high", "share")

    def magnitudes(self) -> "pd.DataFrame":
        """The share of each operand's values by their size, over its root mean square."""
        rows = (
            (name, *each)
            for name, values in (("x", self.x), ("weight", self.weight))
            for each in zip(errors.EDGES, errors.EDGES[1:], errors.histogram(values, values), strict=False)
        )
        return _table(rows, "operand", "low", "high", "share")

    def by_row(self, format: str | None = None) -> "pd.DataFrame":
        """The format error of each row of the output: of each token."""
        rows = ((s.label, *each) for s, finding in self._chosen(format) for each in enumerate(finding.by_row))
        return _table(rows, "format", "row", "format_error")

    def by_column(self, format: str | None = None) -> "pd.DataFrame":
        """The format error of each column of the output: of each row of the weight."""
        rows = ((s.label, *each) for s, finding in self._chosen(format) for each in enumerate(finding.by_column))
        return _table(rows, "format", "column", "format_error")

    def by_k(self, format: str | None = None) -> "pd.DataFrame":
        """The format error of the operands' first K columns, quantized afresh."""
        rows = (
            (scheme.label, k, self._format_error(scheme.x, scheme.weight, k))
            for scheme, _ in self._chosen(format)
            for k in self._lengths()
        )
        return _table(rows, "format", "k", "format_error")

    def by_group(self, format: str | None = None) -> "pd.DataFrame":
        """The format error with each group size in place of the format's block. Casts, MX and NVFP4 have none."""
        rows = (
            (scheme.label, length, self._format_error(*regrouped, self.x.shape[1]))
            for scheme, _ in self._chosen(format)
            for length in self._lengths()
            if (regrouped := scheme.regrouped(length))
        )
        return _table(rows, "format", "group", "format_error")

    @property
    def heading(self) -> str:
        (m, k), n = self.x.shape, self.weight.shape[0]
        dtypes = f"{STORAGE_NAMES[self.x.dtype]} in, {STORAGE_NAMES[self._options['out_dtype']]} out"
        fast = " fast accumulation," if self._options["accumulate"] == "fast" else ""
        if self._simulates:
            fast = " fast sums simulated for sm_90, the rest"
        where = self.machine.name if self.machine.arch else f"the CPU, {self.machine.name}"
        return f"{m}×{n}×{k}, {dtypes},{fast} measured on {where}"

    def _summary(self) -> "pd.DataFrame":
        return _table(
            {
                "format": row["format"],
                "x as": row["x_format"],
                "format error": f"{row['format_error']:.1e}",
                "SQNR, dB": f"{row['sqnr_db']:.1f}",
                "largest": f"{row['largest_format_error']:.3g}",
                "kernel error": f"{row['kernel_error']:.1e}" + (", simulated" if row["simulated"] else ""),
                "clipped, x / w": f"{_percent(row['x_clipped'])} / {_percent(row['weight_clipped'])}",
                "flushed, x / w": f"{_percent(row['x_flushed'])} / {_percent(row['weight_flushed'])}",
                "time, µs": ("★ " if row["pareto"] else "") + f"{row['time_us']:,.1f}" if row["timing"] else "",
                "ran": "emulated" if row["emulated"] else row["kernel"],
            }
            for row, *_ in self._findings.values()
        )

    def __repr__(self) -> str:
        return f"{self.heading}\n{self._summary().to_string(index=False)}"

    def html_table(self) -> str:
        return self._summary().to_html(index=False, border=0)

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.heading)}</p>{self.html_table()}"


def precision(
    x: Source,
    weight: Source,
    formats: str | Iterable[Entry] = USUAL,
    *,
    accumulate: str = "accurate",
    out_dtype: torch.dtype | None = None,
    timed: bool = True,
    device: str | torch.device | None = None,
    m: int = 64,
    n: int = 512,
    k: int = 1024,
    seed: int = 0,
) -> Precision:
    """Each format's error and time for x @ weight.T, with format error and kernel error kept apart.

    An operand is a tensor, an array, "FILE.npy" or "FILE.safetensors:NAME"; or, generated from `m`, `n`, `k` and
    `seed`, one of "gaussian", "heavy_tailed", "outlier_channels" and "positive".

    Each of `formats` is a pair (x's, the weight's), or one name for both. With one name, integers of under 8 bits leave
    x as it is, and a 2-D block gives x groups of the same width. `accumulate` and `out_dtype` are as for `wb.linear`.
    It runs on `device`, and takes no times unless `timed`.
    """
    study = Precision(*sources.operands(x, weight, (m, n, k), seed, device), accumulate, out_dtype)
    for scheme in schemes_of(formats, study.x.dtype):
        study.add(scheme)
    if timed:
        study.time()
    return study
