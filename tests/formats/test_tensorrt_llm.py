"""wb.fp8 against TensorRT-LLM's documented behaviour, vectors and tolerances."""

import pytest
import torch

import workbench as wb

AXES = {"weight": 0, "activation": -1, "per_tensor": (0, 1)}
MODES = pytest.mark.parametrize("mode", AXES)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
FLOOR = 1 / 229376


def call(family, mode, *args):
    return getattr(wb.fp8, f"symmetric_{family}_{mode}")(*args)


def normal(shape, device, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(42)).to(device, dtype)


@pytest.mark.parametrize(
    ("mode", "scales", "codes"),
    [
        ("activation", [[2**-6], [FLOOR], [2**-7]], "68F07E 000000 687EEE"),
        ("weight", [[1 / 448, 2**-7, 2**-6]], "7EF87E 000000 767EE6"),
        ("per_tensor", [[2**-6]], "68F07E 000000 6076E6"),
    ],
)
def test_known_vectors(device, mode, scales, codes):
    found = call("quantize", mode, torch.tensor([[1, -2, 7], [0, 0, 0], [0.5, 3.5, -0.875]], device=device))
    assert bytes(found[0].view(torch.uint8).flatten().tolist()) == bytes.fromhex(codes)
    assert torch.equal(found[1].cpu(), torch.tensor(scales))


def test_rounding_and_saturation(device):
    values = torch.tensor([[17, 19, 2**-10, 1.5 * 2**-10, 464, 1e9, -torch.inf, torch.nan]], device=device)
    codes, _ = call("static_quantize", "per_tensor", values, torch.ones((), device=device))
    assert codes.view(torch.uint8).tolist() == [[0x58, 0x5A, 0, 1, 0x7E, 0x7E, 0xFE, 0x7F]]


@MODES
@DTYPES
def test_scales_and_codes(device, mode, dtype):
    for shape in ((512, 1024), (11, 11)):
        values = normal(shape, device, dtype)
        codes, scales = call("quantize", mode, values)
        torch.testing.assert_close(scales, (values.float().abs().amax(AXES[mode], keepdim=True) / 448).to(dtype))
    given = scales.float()
    static, returned = call("static_quantize", mode, values, given)
    assert returned is given
    for found in (codes, static):
        torch.testing.assert_close(found.float(), (values * (1 / given)).clamp(-448, 448).to(codes.dtype).float())


@MODES
@DTYPES
def test_round_trips(device, mode, dtype):
    values = normal((512, 1024), device, dtype)
    atol, rtol = {"activation": (0.2, 0.01), "weight": (0.2, 0), "per_tensor": (0.25, 0)}[mode]
    torch.testing.assert_close(call("dequantize", mode, *call("quantize", mode, values)), values, atol=atol, rtol=rtol)
    whole = torch.randint(8, (512, 1024), generator=torch.Generator().manual_seed(42)).to(device, dtype)
    torch.testing.assert_close(call("dequantize", mode, *call("quantize", mode, whole)), whole)


def test_the_floor_is_rounded_to_the_scales_dtype(device):
    for dtype in (torch.float16, torch.bfloat16):
        _, scales = call("quantize", "activation", torch.zeros(2, 3, 8, device=device, dtype=dtype))
        assert scales.shape == (2, 3, 1)
        assert scales.flatten().tolist() == pytest.approx([4.351139e-6] * 6)


X = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("quantize", "weight", X[None]), "it must have two axes"),
        (("quantize", "per_tensor", X[0]), "two axes or more"),
        (("static_quantize", "weight", X, torch.ones(4)), r"scales has shape \(4,\).*must be \(1, 6\)"),
        (
            ("static_quantize", "activation", X, torch.ones(4, 1).half()),
            "scales has dtype torch.float16; it must be float32",
        ),
        (("dequantize", "activation", X.to(torch.float8_e4m3fn), torch.ones(4)), r"must have shape \(4, 1\)"),
        (("dequantize", "activation", X, torch.ones(4, 1)), "it must be float8_e4m3fn"),
    ],
)
def test_bad_input_is_named(args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*args)
