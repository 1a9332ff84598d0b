"""Measures of the distance between two float64 results."""

import math

import torch

# Eight bins to a decade. The first and the last also take all that lies beyond them.
EDGES = tuple(10 ** (step / 8) for step in range(-80, 17))


def relative_along(given: torch.Tensor, exact: torch.Tensor, axis: int | None) -> torch.Tensor:
    """By norm. No error is 0 even where the exact values are all zero, and an overflow is infinite."""
    distance = torch.linalg.vector_norm(given.double() - exact, dim=axis)
    ratio = distance / torch.linalg.vector_norm(exact, dim=axis)
    return ratio.masked_fill(ratio.isnan(), math.inf).masked_fill(distance == 0, 0)


def relative(given: torch.Tensor, exact: torch.Tensor) -> float:
    return float(relative_along(given, exact, None))


def largest(given: torch.Tensor, exact: torch.Tensor) -> float:
    return float((given.double() - exact).abs().nan_to_num(math.inf, math.inf).max())


def sqnr_db(relative_error: float) -> float:
    return -20 * math.log10(relative_error) if relative_error else math.inf


def histogram(values: torch.Tensor, beside: torch.Tensor) -> list[float]:
    """The share of values in each bin, by magnitude over the root mean square of `beside`."""
    unit = float(beside.double().square().mean().sqrt()) or 1.0
    sizes = (values.double().abs() / unit).nan_to_num(math.inf).flatten()
    bins = torch.bucketize(sizes, sizes.new_tensor(EDGES[1:-1]), right=True)
    return [count / sizes.numel() for count in torch.bincount(bins, minlength=len(EDGES) - 1).tolist()]


def unbeaten(points: list[tuple[float, float]]) -> list[bool]:
    """The Pareto front: the finite points that no other matches on both axes and beats on one."""
    return [
        all(map(math.isfinite, point))
        and not any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points)
        for point in points
    ]
