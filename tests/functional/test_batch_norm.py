import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.support.ops import check_op
from tests.support.targets import targets
from workbench.ops import OPS

PASSES = "batch_norm", "batch_norm_backward"
SHAPES = [(1, 1, 2), (3, 5, 49), (300, 70, 1), (2, 3, 1088), (70, 2, 12), (9, 2, 1001), (5000, 3, 1)]


@pytest.mark.parametrize("target", targets(OPS["batch_norm"].problem(outer=8, channels=8, inner=8)))
@pytest.mark.parametrize("op", PASSES)
@pytest.mark.parametrize(("place", "shape"), list(enumerate(SHAPES)))
def test_every_kernel_on_awkward_shapes(target, op, place, shape):
    element, options = ("fp16", "fp32", "bf16")[place % 3], {"training": place != 4}
    check_op(wb.Problem(*shape, element, op=op, device=target[1], options=options), target[0], repeats=2)


@pytest.mark.parametrize("target", targets(OPS["batch_norm"].problem(outer=8, channels=8, inner=8)))
@pytest.mark.parametrize("shape", [(64, 3, 7, 7), (3000, 3), (20, 3, 24, 24)])
def test_statistics_stay_right_when_the_mean_is_1000_times_the_spread(target, shape):
    kernel, device = target
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1000).to(device)
    ours, exact = (
        [torch.ones(3, dtype=dtype, device=device) for _ in range(2)] for dtype in (torch.float32, torch.float64)
    )
    right = F.batch_norm(x.double(), *exact, training=True, momentum=0.25)
    assert (wb.batch_norm(x, *ours, training=True, momentum=0.25, kernel=kernel) - right).abs().max() < 2e-4
    torch.testing.assert_close([each.double() for each in ours], exact, rtol=2e-5, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 2, 3, 0), (2, 1, 0, 3)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_it_is_torch_s_with_x_s_strides_also_under_a_relu_in_place(device, dtype, order, training):
    torch.manual_seed(0)
    x = torch.empty_permuted((4, 6, 5, 3), order, dtype=dtype, device=device).normal_(1, 2).requires_grad_()
    given, pull = torch.rand(4, 6, device=device) + 0.5, torch.randn(x.shape, device=device)

    def run(function, x, wide):
        mean, var, weight, bias = (each.to(wide, copy=True) for each in given)
        leaves = x, weight.requires_grad_(), bias.requires_grad_()
        out = function(x, mean, var, weight, bias, training, 0.3, 1e-3).relu_()
        return out, *torch.autograd.grad(out, leaves, pull.to(dtype).to(out.dtype)), mean, var

    ours, right = run(wb.batch_norm, x, torch.float32), run(F.batch_norm, x.double(), torch.float64)
    assert ours[0].stride() == ours[1].stride() == x.stride()
    for found, exact in zip(ours, right, strict=True):
        assert (found - exact).norm() <= 8 * torch.finfo(found.dtype).eps * exact.norm()


def test_second_derivatives_a_slice_an_empty_batch_and_the_compiler(device):
    x, weight = (torch.randn(shape, dtype=torch.float64, device=device).requires_grad_() for shape in ((5, 3, 4), 3))
    assert torch.autograd.gradgradcheck(lambda x, w: wb.batch_norm(x[..., ::2], None, None, w, None, True), (x, weight))
    ours, theirs = ([torch.ones(3, device=device) for _ in range(2)] for _ in range(2))
    assert wb.batch_norm(x.float()[:0], *ours, training=True).shape == (0, 3, 4)
    compiled = torch.compile(wb.batch_norm, fullgraph=True, backend="aot_eager")
    outs = [function(x.float(), *each, training=True) for function, each in ((compiled, ours), (F.batch_norm, theirs))]
    gradients = [torch.autograd.grad(each.exp().sum(), x)[0].float() for each in outs]
    torch.testing.assert_close([outs[0], gradients[0], *ours], [outs[1], gradients[1], *theirs], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "arguments", "words"),
    [
        ((4,), (None, None), r"it must be \[N, C, ...\]"),
        ((4, 3), (None, None), "must both be given"),
        ((1, 3), (None, None, None, None, True), "more than one value"),
        ((4, 3), (torch.ones(3), torch.ones(4)), r"running_var has shape \(4,\)"),
        ((4, 3), (torch.ones(3), torch.ones(3), None, None, True, None), "momentum is a NoneType"),
    ],
)
def test_bad_arguments_are_named(shape, arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        wb.batch_norm(torch.ones(shape), *arguments)
