import itertools

import pytest
import torch

import workbench as wb
from tests.support.ops import check_op, space_of
from workbench.ops.solve_triangular import PATTERNS, solve_triangular
from workbench.selection.catalog import find

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128


def system(n, k, dtype, device):
    """Both triangles are filled."""
    torch.manual_seed(n + k)
    dense = torch.randn(n, n, dtype=dtype) * (torch.rand(n, n) < 0.2) / max(1, n) ** 0.5 + 2 * torch.eye(n)
    return dense.to(device), torch.randn(n, k, dtype=dtype).to(device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_triangle_transposed_or_not_with_or_without_its_diagonal(device, dtype):
    for k, (upper, transpose, unit) in zip(itertools.cycle((1, 5, 40)), itertools.product((True, False), repeat=3)):
        dense, b = system(70, k, dtype, device)
        wide = (dense.T if transpose else dense).to(torch.complex128)
        right = torch.linalg.solve_triangular(wide, b.to(wide), upper=upper != transpose, unitriangular=unit)
        found = wb.solve_triangular(dense.to_sparse_csr(), b, upper=upper, transpose=transpose, unitriangular=unit)
        assert found.dtype == dtype
        assert (found - right).norm() < 8 * torch.finfo(dtype).eps * right.norm()
        assert wb.last_choice().ours == (device == "cuda")


def test_out_keeps_any_strides_and_may_be_b(device):
    dense, b = system(9, 4, torch.complex64, device)
    a, buffer = dense.to_sparse_csr(), b.new_zeros(18, 4)
    right = wb.solve_triangular(a, b.conj())
    torch.testing.assert_close(dense.triu() @ right, b.conj())
    for out in (b.new_empty(4, 9).T, buffer[::2], given := b.conj().resolve_conj()):
        strides = out.stride()
        assert wb.solve_triangular(a, given, out=out) is out
        assert (out.stride(), out.tolist()) == (strides, right.tolist())
    assert not buffer[1::2].any()


@pytest.mark.parametrize(("n", "k"), [(0, 3), (3, 0), (0, 0)])
def test_empty_systems(device, n, k):
    dense, b = system(n, k, torch.float32, device)
    assert wb.solve_triangular(dense.to_sparse_csr(), b, transpose=True).shape == (n, k)


def csr(starts, columns, device):
    parts = (torch.tensor(each, dtype=torch.int32, device=device) for each in (starts, columns))
    return torch.sparse_csr_tensor(*parts, torch.ones(len(columns), device=device), (3, 3), check_invariants=False)


def test_a_missing_diagonal_spoils_only_what_depends_on_it(device):
    b = torch.ones(3, 1, device=device)
    found = wb.solve_triangular(csr([0, 2, 2, 3], [1, 0, 2], device), b)
    assert found.isfinite().flatten().tolist() == [False, False, True]
    assert wb.solve_triangular(csr([0, 0, 0, 0], [], device), b, unitriangular=True).equal(b)
    all_ones = torch.full((3, 1), -1, dtype=torch.int32, device=device).view(torch.float32)
    assert wb.solve_triangular(csr([0, 1, 2, 2], [1, 2], device), all_ones, unitriangular=True).isnan().all()


@pytest.mark.parametrize(
    ("starts", "columns", "words"),
    [
        ([0, 1, 2, 3], [0, 1, 3], "col_indices run from 0 to 3"),
        ([0, 1, 2, 3], [0, -1, 2], "col_indices run from -1 to 2"),
        ([0, 2, 1, 3], [0, 1, 2], "never fall"),
        ([1, 1, 2, 3], [0, 1, 2], "must rise from 0 to 3"),
        ([0, 1, 2, 9], [0, 1, 2], "must rise from 0 to 3"),
        ([0, 4, 0, 0], [], "must rise from 0 to 0"),
        ([0, 1, 3], [0, 1, 2], "3 row starts"),
    ],
)
def test_malformed_indices_are_an_error_and_out_stays_as_it_was(device, starts, columns, words):
    out = torch.ones(3, 2, device=device)
    with pytest.raises(ValueError, match=words):
        wb.solve_triangular(csr(starts, columns, device), 2 * out, out=out)
    assert (out == 1).all()


def test_gradients_reach_b_and_the_values(device):
    dense, b = (each.requires_grad_() for each in system(12, 2, torch.float64, device))
    ours = wb.solve_triangular(dense.to_sparse_csr(), b, upper=False, transpose=True)
    right = torch.linalg.solve_triangular((dense * (dense != 0)).T, b, upper=True)
    torch.testing.assert_close(*(torch.autograd.grad(each.abs().sum(), (dense, b)) for each in (ours, right)))


@pytest.mark.parametrize(("element", "chip"), [("fp32", "sm_75"), ("complex128", "sm_90")])
def test_the_kernel_compiles_with_no_spill(element, chip):
    code = wb.source(solve_triangular.problem(element, rows=20_000, k=32), chip=chip)
    assert [(each.name, each.binary.spill_bytes) for each in code.launches] == [
        (name, 0) for name in ("forget", "find_order", "solve_rows")
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("pattern", "k"), list(itertools.product(PATTERNS, (1, 33))))
def test_more_rows_than_the_card_holds_give_the_same_bits_in_any_order(pattern, k):
    problem = solve_triangular.problem(rows=int(400_000 / k**0.5), k=k, pattern=pattern, upper=k > 1)
    first, other = (
        check_op(problem, find("cuda_solve"), space_of(problem, find("cuda_solve"))[i], repeats=2) for i in (0, 3)
    )
    assert first.out.equal(other.out)
