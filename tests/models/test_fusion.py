import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.support.models import dequantized, error

FORMAT = "int4/g32"


def mlp(body):
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)
            self.act, self.drop = nn.GELU("tanh"), nn.Dropout()

        def forward(self, x):
            return body(self, x)

    torch.manual_seed(0)
    return Mlp().eval()


def swiglu(m, x):
    return m.c(F.silu(m.a(x)) * m.b(x))


def products(model, x):
    with torch.no_grad(), wb.record_shapes() as ran:
        model(x)
    return [(each.op, each.activation) for each in ran]


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        (swiglu, "silu"),
        (lambda m, x: m.c(m.drop(m.a(x) * m.act(m.b(x)))), "gelu_tanh"),
        (lambda m, x: m.c(torch.mul(F.gelu(m.a(x)), m.b(x))), "gelu"),
        (lambda m, x: m.c(F.relu6(m.a(x)) * m.b(x)), None),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + x, None),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x).clamp(max=0.1)), None),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x + 1)), None),
        (lambda m, x: swiglu(m, 2 * x if m.training else x), None),
        (lambda m, x: swiglu(m, x) if x.sum() < 1e9 else x, None),
    ],
)
def test_gate_and_up_are_fused_by_what_the_code_does(body, activation, device):
    model, x = mlp(body).to(device), torch.randn(3, 64, device=device)
    twin = dequantized(model, FORMAT)
    wb.convert(model, FORMAT)
    assert products(model, x)[0] == ("gated_linear" if activation else "linear", activation)
    with torch.no_grad():
        assert all(error(each, twin(x)) < 1e-5 for each in (model(x), model(x), model(x=x)))
    assert not model.training


def test_unlike_formats_and_hooked_layers_run_apart():
    model, x, seen = wb.convert(mlp(swiglu), FORMAT), torch.randn(3, 64), []
    with model.b.register_forward_hook(lambda *given: seen.append(given[2].shape)):
        assert products(model, x)[0] == ("linear", None)
    assert seen == [(3, 96)]
    assert products(model, x)[0] == ("gated_linear", "silu")
    assert not wb.layers(wb.convert(wb.restore(model), {"a": FORMAT, "b": "int8/row"})).fused.any()
