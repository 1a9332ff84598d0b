"""GPTQ: each column's rounding error is made up for by the columns still to be rounded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from ...formats import Format, parse, reference
from ...formats.reference import Quantized
from ...functional import QTensor
from ...measure.harness import side_stream
from ...measure.timer import captured
from .aims import Aim
from .clipping import best_blocks
from .method import Rounder
from .moments import Moments

COLUMNS_AT_ONCE = 128


def _inverse_factor(hessian: torch.Tensor, order: torch.Tensor, damping: float) -> torch.Tensor:
    """Upper triangular, with factorᵀ · factor the damped inverse, in that order."""
    falling = order.flip(0)
    sizes = hessian.diagonal()[falling]
    # Not the mean, which a few massive inputs would make so large that no other column made up for anything.
    sizes = sizes + float(sizes[sizes > 0].median().nan_to_num(1))
    for share in (damping, 10 * damping, 100 * damping):  # fp32 can lose a large matrix's definiteness
        lower = hessian[falling][:, falling]  # in one step, a GPU would spell out both indices for every entry
        lower.diagonal().add_(share * sizes)
        lower, failed = torch.linalg.cholesky_ex(lower)
        if not failed:
            break
    inverse = torch.eye(len(order), device=order.device)
    torch.linalg.solve_triangular(lower, inverse, upper=False, out=inverse)  # in place: at K = 14336, each is 0.8 GB
    del lower
    return inverse.flip(0, 1)


def _correction(weight: torch.Tensor, moments: Moments, order: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """What gives the exact outputs from the inputs that the layer will really get, in that order.

    By least squares, but each direction counts only so far as it explains more than chance would (James and Stein).
    """
    assert moments.drift is not None
    explained = (weight @ moments.drift)[:, order] @ factor.T
    by_chance = weight.square().sum(0) @ moments.drift_squares / moments.rows
    return explained.mul_((1 - by_chance / explained.square().sum(0)).nan_to_num(0).clamp_min(0)) @ factor


def _replayable(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """On a GPU, the host would take ten times as long to launch a column's small steps as they take to run."""
    if device.type != "cuda":
        return work
    with torch.cuda.device(device), torch.cuda.stream(side_stream(device.index)):
        return captured(work)


def _codes(
    columns: torch.Tensor, shares: torch.Tensor, groups: torch.Tensor, blocks: Sequence[torch.Tensor], form: Format
) -> torch.Tensor:
    """Of columns [K, N], which it uses up. `blocks` are [groups, N]: steps, codes' bounds and any zero points."""
    width = min(COLUMNS_AT_ONCE, len(columns))
    codes = torch.empty_like(columns, dtype=form.dtype)
    chunk, near, found = columns[:width].clone(), shares[:width, :width].clone(), codes[:width].clone()
    held = [each[groups[:width]] for each in blocks]

    def round_chunk() -> None:
        for place, (column, step, least, most, *zeros) in enumerate(zip(chunk, *held, strict=True)):
            found[place] = rounded = form.element.encode((column / step).clamp_(least, most), *zeros)
            values = form.element.decode(rounded)
            column.addcmul_(values - zeros[0] if zeros else values, step, value=-1)  # now its error
            chunk[place + 1 :].addr_(near[place, place + 1 :], column, alpha=-1)

    run = _replayable(round_chunk, columns.device)
    for start in range(0, len(columns), width):
        count = min(width, len(columns) - start)  # rows past it hold leftovers, which feed only later ones
        span = slice(start, start + count)
        chunk[:count], near[:count, :count] = columns[span], shares[span, span]
        for own, each in zip(held, blocks, strict=True):
            own[:count] = each[groups[span]]
        run()
        codes[span], columns[span] = found[:count], chunk[:count]
        columns[span.stop :].addmm_(shares[span, span.stop :].T, chunk[:count], alpha=-1)
    if not columns.isfinite().all():
        raise OverflowError
    return codes


def _by_group(parts: Quantized, form: Format, rows: int, dtype: torch.dtype) -> list[torch.Tensor]:
    steps = parts.scales.float() * (1 if parts.tensor_scale is None else parts.tensor_scale)
    blocks = [steps, *reference.reach(steps, form, dtype), *([] if parts.zeros is None else [parts.zeros])]
    return [each.repeat_interleave(min(form.block_rows or rows, rows), 0)[:rows].T for each in blocks]


@dataclass(frozen=True)
class Gptq(Rounder):
    """Columns go in order of their inputs' size (act-order). Groups are fixed beforehand, so each stays a run along K.

    Each entry of the Hessian's diagonal gains `damping` times the sum of itself and their median.
    """

    damping: float = 0.02

    needs_calibration = follows_errors = True

    def __post_init__(self) -> None:
        if not (isinstance(self.damping, int | float) and 0 < self.damping <= 1):
            raise ValueError(f"damping is {self.damping!r}; it must be above 0, and 1 at most")

    def round_all(self, weights: Sequence[torch.Tensor], aims: Sequence[Aim], moments: Moments | None) -> list[QTensor]:
        assert moments
        order = moments.hessian.diagonal().argsort(descending=True, stable=True)
        back, factor = order.argsort(), _inverse_factor(moments.hessian, order, self.damping)
        importance, targets = factor.diagonal()[back] ** -2, [each.float() for each in weights]
        if moments.drift is not None:
            targets = [each + _correction(each, moments, order, factor)[:, back] for each in targets]
        shares, found = factor.div_(factor.diagonal().clone()[:, None]), list[QTensor]()
        for format, alike in groupby(zip(targets, aims, strict=True), lambda pair: pair[1].format):
            form, dtype, pairs = parse(format), weights[0].dtype, list(alike)
            parts, heights = [best_blocks(*each, dtype, importance) for each in pairs], [len(each) for each, _ in pairs]
            blocks = zip(
                *(_by_group(each, form, rows, dtype) for each, rows in zip(parts, heights, strict=True)), strict=True
            )
            columns = torch.cat([target.T[order] for target, _ in pairs], 1)
            groups = order // (form.block_cols or len(order))
            codes = _codes(columns, shares, groups, [torch.cat(each, 1) for each in blocks], form)
            codes = codes.view(torch.uint8)[back].view(form.dtype)
            for each, own in zip(parts, codes.split(heights, 1), strict=True):
                found.append(QTensor._packing(each._replace(codes=own.T.contiguous()), form, dtype))
        return found
