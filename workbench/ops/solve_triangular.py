"""A · x = b, for one triangle of a sparse A in CSR. Entries that share a place add up."""

import math

import torch

from .definition import op

PATTERNS = "random", "2-D", "3-D"
RANDOM_ENTRIES = 8  # of a row, beside the diagonal
Tensor = torch.Tensor


def rows_of(starts: Tensor, count: int) -> Tensor:
    """Of each entry."""
    return torch.searchsorted(starts, torch.arange(count, dtype=starts.dtype, device=starts.device), right=True) - 1


def _lower_pattern(rows: int, pattern: str) -> Tensor:
    """[rows, entries]: their columns, or -1. A Laplacian's grid is in its natural order."""
    row = torch.arange(rows, device="cpu")[:, None]
    if pattern == "random":
        earlier = (torch.rand(rows, RANDOM_ENTRIES, device="cpu") * row).long().masked_fill(row == 0, -1)
    else:
        side = math.ceil(rows ** (1 / int(pattern[0])) - 1e-9)
        steps = side ** torch.arange(int(pattern[0]), device="cpu")
        earlier = (row - steps).masked_fill(row // steps % side == 0, -1)
    return torch.cat([earlier, row], 1)


def _inputs(rows: int, k: int, dtype: torch.dtype, upper: bool, *, pattern: str = "random") -> tuple[Tensor, ...]:
    """Its diagonal outweighs the rest of its row, or errors would grow along every chain."""
    places = _lower_pattern(rows, pattern)
    places = ((rows - 1 - places).masked_fill(places < 0, -1).flip(0) if upper else places).sort(1).values
    kept = (places >= 0) & (places.diff(dim=1, prepend=places[:, :1] - 1) != 0)
    starts, columns = torch.cat([places.new_zeros(1), kept.sum(1).cumsum(0)]).int(), places[kept].int()
    values = torch.randn(len(columns), dtype=dtype, device="cpu") / (2 * places.shape[1])
    return torch.randn(rows, k, dtype=dtype), starts, columns, values + (columns == rows_of(starts, len(columns)))


def _by_torch(b: Tensor, starts: Tensor, columns: Tensor, values: Tensor, *, upper: bool, unit: bool) -> Tensor:
    a = torch.sparse_csr_tensor(starts, columns, values, (len(b), len(b)), check_invariants=False)
    return torch.triangular_solve(b, a, upper=upper, unitriangular=unit)[0]


@op(
    {"b": "rows k", "starts": "rows+1", "columns": "_entries", "values": "_entries"},
    flops=lambda rows, k, pattern: 2 * rows * k * (RANDOM_ENTRIES if pattern == "random" else int(pattern[0])),
    inputs=_inputs,
    outputs={"out": lambda b: b},
    formats=("fp32", "fp64", "complex64", "complex128"),
    choices={"pattern": PATTERNS},
    peer=_by_torch,
    peer_waits=True,
)
def solve_triangular(
    b: Tensor, starts: Tensor, columns: Tensor, values: Tensor, *, upper: bool = True, unit: bool = False
) -> Tensor:
    """Each row is divided by its diagonal first, so that a zero there gives infinity, and not SciPy's error."""
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import spsolve_triangular

    if not b.numel():
        return b.clone()
    sides, starts, columns, values = (each.detach().cpu().contiguous() for each in (b, starts, columns, values))
    rows = rows_of(starts, len(columns))
    diagonal = values.new_zeros(len(b)).index_add_(0, rows[rows == columns], values[rows == columns])
    diagonal, kept = diagonal.fill_(1) if unit else diagonal, columns > rows if upper else columns < rows
    places = rows[kept].int().numpy(), columns[kept].int().numpy()
    scaled = csr_array(((values / diagonal[rows])[kept].numpy(), places), shape=(len(b), len(b)))
    found = spsolve_triangular(scaled, (sides / diagonal[:, None]).numpy(), lower=not upper, unit_diagonal=True)
    return torch.from_numpy(found).to(b)
