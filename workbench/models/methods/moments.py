"""What a calibration shows of a layer's inputs."""

import math
from typing import NamedTuple

import torch

TOKENS_A_FIRST = 8  # a sequence's first token counts once for so many of its tokens


class Statistics(NamedTuple):
    """Of a layer's inputs x [rows, K], in fp32."""

    rows: int
    absmax: torch.Tensor  # [K]
    absmean: torch.Tensor  # [K]
    hessian: torch.Tensor  # xᵀ·x / rows


def _add_product(sums: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """sums + leftᵀ·right. Products of 16-bit numbers are exact in fp32, so tensor cores lose nothing."""
    sums = right.new_zeros((left.shape[1], right.shape[1]), dtype=torch.float32) if sums is None else sums
    if right.is_cuda and right.dtype != torch.float32:
        return torch.addmm(sums, left.T.to(right.dtype), right, out_dtype=torch.float32, out=sums)
    return sums.addmm_(left.T.float(), right.float())


class Magnitudes:
    def __init__(self, weight: torch.Tensor) -> None:
        self.rows = 0
        self.absmax, self.absmean = weight.new_zeros((2, weight.shape[1]), dtype=torch.float32)

    def add(self, x: torch.Tensor) -> None:
        if len(x):
            self.rows, sizes = self.rows + len(x), x.abs()
            self.absmax = self.absmax.maximum(sizes.amax(0))
            self.absmean = self.absmean.lerp(sizes.mean(0, dtype=torch.float32), len(x) / self.rows)


class Moments(Magnitudes):
    """Sums over rows, in units of x's largest value, so that they neither overflow nor vanish."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__(weight)
        self.hessian = weight.new_zeros((weight.shape[1],) * 2, dtype=torch.float32)  # xᵀ·x
        self.drift: torch.Tensor | None = None  # (exact x − x)ᵀ·x, where x carries earlier layers' errors
        self.drift_squares = torch.zeros_like(self.absmax)  # of exact x − x, by column
        self._unit = 0.0

    def add(self, x: torch.Tensor, exact: torch.Tensor | None = None, length: int = 0) -> None:
        """With a `length`, the rows are sequences of so many tokens, in a causal model."""
        super().add(x)
        largest = float(self.absmax.amax())
        # fp16's range is too narrow to shift, and its products always fit.
        unit = 1.0 if x.dtype == torch.float16 else 2.0 ** min(max(math.frexp(largest)[1], -126), 127)
        if largest and unit > self._unit:
            for sums in self._sums():
                sums *= (self._unit / unit) ** 2
            self._unit = unit
        x = x / (unit := self._unit or 1.0)
        self._add_rows(x, missed := None if exact is None else exact / unit - x)
        if length > TOKENS_A_FIRST:
            # Every later token attends to a sequence's first, so that counts for many, unless it is already massive.
            sizes, most = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32), (length / TOKENS_A_FIRST) ** 0.5
            gains = (most * sizes.median() / sizes[::length, None]).nan_to_num(1).clamp(1, most)
            more = (gains.square() - 1).sqrt()
            self._add_rows(x[::length] * more, None if missed is None else missed[::length] * more)

    def _add_rows(self, x: torch.Tensor, missed: torch.Tensor | None) -> None:
        _add_product(self.hessian, x, x)
        if missed is not None:
            self.drift = _add_product(self.drift, missed, x)
            self.drift_squares += torch.linalg.vector_norm(missed, dim=0, dtype=torch.float32).square()

    def _sums(self) -> list[torch.Tensor]:
        return [each for each in (self.hessian, self.drift, self.drift_squares) if each is not None]

    def are_finite(self) -> bool:
        return all(bool(each.isfinite().all()) for each in self._sums())

    def statistics(self) -> Statistics:
        hessian = self.hessian / max(1, self.rows) * self._unit * self._unit
        return Statistics(self.rows, self.absmax.clone(), self.absmean.clone(), hessian)
