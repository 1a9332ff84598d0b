"""An op from a cell gets all that the package's own have."""

import inspect
import pickle

import pytest
import torch

import workbench as wb
from tests.support import cells
from workbench.core.signature import SIGNATURES
from workbench.ops import OPS

TRITON = """
@triton.jit
def softmax_row(x, gain, out, cols, heat, BLOCK: tl.constexpr, PAST_THE_END: tl.constexpr):
    at = tl.arange(0, BLOCK)
    scores = tl.load(x + tl.program_id(0) * cols + at, at < cols, 0) * (1 / heat)
    scores = tl.where(at < cols + PAST_THE_END, scores * tl.load(gain + at, at < cols, 0), -float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    tl.store(out + tl.program_id(0) * cols + at, weights / tl.sum(weights), at < cols)

@wb.kernel("gained_softmax", wb.Space(PAST_THE_END=[0, 1]))
def by_rows(problem, args, config):
    values = args.x, args.gain, args.out, problem.size("cols"), args.heat
    return wb.Launch(softmax_row, problem.size("rows"), values, {**config, "BLOCK": 128})
"""


@pytest.fixture
def notebook():
    return cells.Notebook().run(cells.OP)


@pytest.fixture
def softmax(notebook):
    return notebook["gained_softmax"]


def test_it_is_swept_and_stored_and_calls_use_its_winner_until_its_reference_changes(notebook, softmax, tmp_path):
    problem, x, gain = softmax.problem(rows=512, cols=1024, device="cpu"), torch.randn(512, 1024), torch.randn(1024)
    assert problem == wb.Problem(512, 1024, x="fp32", op="gained_softmax", device="cpu")

    def kernel_of(*tensors, **values):
        op = notebook["gained_softmax"]
        torch.testing.assert_close(op(*tensors, **values), op.reference(*tensors, **values))
        return wb.last_choice().kernel

    assert kernel_of(x, gain) == "pytorch"
    results = wb.sweep(problem, "by_slabs", {"slab": [256], "fault": [0, 1]})
    assert [trial.status for trial in results] == ["ok", "wrong"]
    assert (results.best.peer, results.best.flops) == ("op_peer", 5 * 512 * 1024)
    assert results.best.memory_floor_us > 0 < results.best.speedup
    assert kernel_of(x, gain) == "by_slabs"
    assert {kernel_of(x), kernel_of(x, gain, heat=2), kernel_of(x, gain, log=True), kernel_of(x[:9], gain)} == {
        "pytorch"
    }
    assert wb.export_tuned(tmp_path / "tuned.json").best.problem == problem

    notebook.run(cells.OP)
    assert kernel_of(x, gain) == "by_slabs"
    notebook.run(cells.OP.replace("x.double() / heat", "2 * x.double() / heat"))
    assert kernel_of(x, gain) == "pytorch"
    assert [trial.status for trial in wb.sweep(problem, "by_slabs", {"slab": [256]})] == ["wrong"]
    with pytest.raises(ValueError, match="has been defined again"):
        softmax(x)

    del SIGNATURES["gained_softmax"], OPS["gained_softmax"]  # as in a process that has not run the cell
    assert not len(wb.export_tuned(tmp_path / "other.json"))


def test_its_triton_kernel_is_compiled_shown_and_checked(notebook, softmax, device):
    problem = softmax.problem("bf16", rows=5, cols=100, device=device)
    notebook.run(TRITON)
    assert [(trial.config.PAST_THE_END, trial.status) for trial in wb.sweep(problem.resized("cols", 3), "by_rows")] == [
        (0, "ok"),
        (1, "wrong"),
    ]
    assert "MUFU" in wb.source(problem, "by_rows").summary


def test_a_forced_kernel_gets_each_call_s_numbers_and_fills_any_out(softmax):
    x, buffer = torch.randn(6, 5), torch.zeros(5, 12)
    for heat in (0.5, 3):
        out = buffer.T[::2]
        assert softmax(x, heat=heat, out=out, kernel="by_slabs", config={"slab": 2}) is out
        torch.testing.assert_close(out, (x / heat).softmax(1))
    assert not buffer.T[1::2].any()
    right = x[:-1].softmax(1)
    torch.testing.assert_close(softmax(x[:-1], out=x[1:], kernel="by_slabs", config={"slab": 1}), right)
    assert softmax(x[:0]).shape == (0, 5)
    assert list(inspect.signature(softmax).parameters) == ["x", "gain", "log", "heat"]


def test_it_has_the_reference_s_gradients_and_compiles_whole(softmax):
    x, gain = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)

    def loss(function):
        return lambda x, gain: function(x, gain, log=True, heat=2.0).square().sum()

    right = torch.autograd.grad(loss(softmax.reference)(x, gain), (x, gain))
    for function in (loss(softmax), torch.compile(loss(softmax), fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(x, gain), (x, gain)), right)
    with pytest.raises(ValueError, match="out is given, but a tensor requires a gradient"):
        softmax(x, out=torch.empty(3, 4))


def test_several_outputs_its_own_inputs_and_sizes_that_no_problem_has():
    def ragged(rows, dtype, *, longest=3):
        return torch.randn(rows * longest, dtype=dtype), torch.arange(rows + 1) * longest

    @wb.op(
        {"values": "_count", "starts": "rows+1"},
        inputs=ragged,
        outputs={"sums": lambda values, starts: values.new_empty(len(starts) - 1), "counts": lambda starts: starts[1:]},
        flops=lambda rows, longest: rows * longest,
        formats=("complex64", torch.float64),
    )
    def segments(values, starts):
        return torch.stack([each.sum() for each in values.tensor_split(starts[1:-1])]), starts.diff()

    sums, counts = segments(torch.tensor([1j, 2, 3]), torch.tensor([0, 2, 3]))
    assert (sums.tolist(), counts.tolist()) == ([2 + 1j, 3], [2, 1])
    problem = segments.problem(rows=7, longest=2, device="cpu")
    assert pickle.loads(pickle.dumps(problem)) == problem
    first, again = (segments.inputs(problem, None, "cpu") for _ in range(2))
    assert first.values.equal(again.values)
    assert segments.traffic(problem) == 8 * (14 + 8 + 7 + 7)
    segments.by_definition(problem, first)
    assert not segments.expected(problem, first).judge(first)[1]
    first.sums[3] += 1e-4j
    assert "in output 0" in segments.expected(problem, first).judge(first)[1]


@pytest.mark.parametrize(
    ("tensors", "keywords", "words"),
    [
        ((torch.ones(2, 3), torch.ones(4)), {}, r"gain has shape \(4,\); it must be \[cols\], with cols = 3"),
        ((torch.ones(3),), {}, r"it must be \[rows, cols\]"),
        ((torch.ones(2, 3).half(),), {}, "x has dtype torch.float16; it must be in fp32 or bf16"),
        (([1.0],), {}, "x is a list"),
        ((), {}, r"takes \(x, gain, \*, log, heat, out, kernel, config\)"),
        ((torch.ones(2, 3),), {"dim": 1}, "gained_softmax takes"),
        ((torch.ones(2, 3),), {"log": 1}, "log is a int"),
        ((torch.ones(2, 3),), {"heat": "hot"}, "heat is a str"),
        ((torch.ones(2, 3),), {"out": torch.ones(3, 2)}, r"it must be torch.float32 of shape \(2, 3\)"),
        ((torch.ones(2, 3),), {"out": torch.ones(3).expand(2, 3)}, "may share memory"),
        ((torch.ones(2, 3),), {"out": 0}, "out is a int"),
    ],
)
def test_a_bad_call_is_named(softmax, tensors, keywords, words):
    with pytest.raises((ValueError, TypeError), match=words):
        softmax(*tensors, **keywords)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("def gained_softmax", "def linear", "the package has an op named linear"),
        ("def gained_softmax", "def Softmax", "in lower case"),
        (', "gain": "cols"', "", "must name the axes of each tensor"),
        ('"gain": "cols"', '"gain": "a b c"', "names 5 sizes"),
        ('"gain": "cols"', '"gain": "2*cols"', "must be names of axes"),
        ('"gain": "cols"', '"gain": "_some"', "inputs must make the tensors"),
        ("lambda rows, cols", "lambda m, cols", "flops has the parameter m; it may take any of: rows, cols, log"),
        ("log=False", "log='no'", "list it in choices"),
        ("log=False", "rows=1", "two things named rows"),
        ("*, log=False", "log=False", "after a \\* values with defaults"),
        ('"fp32", "bf16"', '"int4/g32",', "floats that need no scale"),
    ],
)
def test_a_bad_definition_is_named_and_replaces_nothing(notebook, softmax, old, new, words):
    with pytest.raises((ValueError, TypeError), match=words):
        notebook.run(cells.OP.replace(old, new))
    assert softmax(torch.ones(1, 2)).tolist() == [[0.5, 0.5]]


def test_an_op_with_no_numbers_has_second_derivatives_and_a_choice_may_be_zero():
    @wb.op({"x": "rows cols", "by": ""}, flops=lambda rows, cols: rows * cols, formats="fp64", choices={"dim": (0, 1)})
    def total(x, by, *, dim=1):
        return x.square().sum(dim) * by

    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2), ())]
    assert torch.autograd.gradgradcheck(lambda x, by: total(x, by, dim=0), leaves)
    pytest.importorskip("anywidget", reason="needs the lab extra")
    explorer = wb.explore.tiles(total.problem(rows=3, cols=2, dim=0, device="cpu"))
    assert explorer.shape["dim"].value == 0
    assert "No kernel of ours takes 3×2 fp64 total dim 0" in explorer.chart.figure["empty"]


def test_a_reference_that_changes_its_input_or_needs_values_for_its_shape_is_named():
    @wb.op({"x": "n"}, flops=lambda n: n)
    def doubled(x):
        return x.mul_(2)

    @wb.op({"x": "n"}, flops=lambda n: n)
    def positive(x):
        return x[x > 0]

    problem = doubled.problem(n=4, device="cpu")
    with pytest.raises(ValueError, match="doubled changes x in place"):
        doubled.expected(problem, doubled.inputs(problem, None, "cpu"))
    with pytest.raises(ValueError, match="op `outputs` as functions"):
        positive(torch.ones(4))
