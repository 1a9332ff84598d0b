"""wb.precision, against values that can be worked out on paper."""

import math
import subprocess
import sys
import time

import pytest
import torch

import workbench as wb
from workbench.analysis import errors, schemes, timing
from workbench.formats import parse, reference


def only(x, weight, format, **options):
    return wb.precision(x, weight, [format], timed=False, **options).frame().iloc[0]


def test_format_error_by_hand(device):
    # With a scale of 1, int4 keeps 7, 2, 0 and 0. x is left alone.
    weight = torch.tensor([[7.0, 2.25, 0.25, 0.0]], device=device)
    row = only(torch.ones(1, 4, device=device), weight, "int4/row")
    assert row.format_error == pytest.approx(0.5 / 9.5)
    assert row.sqnr_db == pytest.approx(20 * math.log10(19))
    assert (row.largest_format_error, row.kernel_error) == (0.5, 0)
    assert (row.weight_flushed, row.weight_clipped, row.x_flushed) == (0.25, 0, 0)
    assert (row.emulated, row.ours) == (False, True)


def test_rounding_the_output_is_kernel_error_and_not_format_error(device):
    x, weight = (torch.tensor([values], device=device).bfloat16() for values in ([256.0, 1.0], [1.0, 1.0]))
    row = only(x, weight, "bf16")
    assert (row.format_error, row.sqnr_db, row.largest_kernel_error) == (0, math.inf, 1)
    assert row.kernel_error == row.total_error == pytest.approx(1 / 257)
    assert only(x, weight, "bf16", out_dtype=torch.float32).kernel_error == 0


def test_a_faulty_kernel_moves_only_the_kernel_error(monkeypatch):
    study = ("gaussian", "gaussian", "e4m3/row")
    sound = only(*study, out_dtype=torch.float32, device="cpu")
    monkeypatch.setattr(schemes, "linear", lambda *args, **options: 1.01 * wb.linear(*args, **options))
    faulty = only(*study, out_dtype=torch.float32, device="cpu")
    assert faulty.format_error == sound.format_error
    assert sound.kernel_error < 1e-6
    assert faulty.kernel_error == pytest.approx(0.01, rel=1e-3)


def test_errors_on_gaussian_data_are_those_of_theory(device):
    formats = ["e4m3/row", "e5m2/row", "int8/row", "mxfp4", "nvfp4"]
    study = wb.precision("gaussian", "gaussian", formats, out_dtype=torch.float32, timed=False, device=device)
    table = study.frame().set_index("format")
    # A float of p bits has an SQNR of 7.44 + 6.02p dB. Two rounded operands cost 3 dB more.
    assert table.sqnr_db["e4m3/row"] == pytest.approx(7.44 + 6.02 * 4 - 3, abs=0.4)
    assert table.sqnr_db["e5m2/row"] == pytest.approx(7.44 + 6.02 * 3 - 3, abs=0.4)
    # The largest of 1,024 normal values is about 3.44.
    assert table.format_error["int8/row"] == pytest.approx(3.44 / 127 * math.sqrt(2 / 12), rel=0.05)
    assert table.format_error["nvfp4"] < table.format_error["mxfp4"]
    assert table.weight_bits["mxfp4"] == 4.25
    assert table.emulated.tolist() == [False, False, False, True, True]
    assert (table.kernel_error < 1e-3).all()


@pytest.mark.parametrize(
    ("entry", "x_format", "weight_format"),
    [
        ("FP8/128x128", "e4m3/g128", "e4m3/128x128"),
        ("int8/row", "int8/row", "int8/row"),
        ("int3/g32/asym", "bf16", "int3/g32/asym"),
        ("nvfp4", "nvfp4", "nvfp4"),
        (("fp16", "e5m2"), "fp16", "e5m2/tensor"),
    ],
)
def test_what_an_entry_means(entry, x_format, weight_format):
    row = only("gaussian", "gaussian", entry, m=2, n=4, k=64, device="cpu")
    assert (row.x_format, row.weight_format) == (x_format, weight_format)


def test_casts_lose_their_own_bits():
    x, weight = torch.tensor([[1 + 2**-8 + 2**-12]]), torch.ones(1, 1)
    table = wb.precision(x, weight, ["fp32", "tf32", "fp16", "bf16"], timed=False).frame()
    assert table.largest_format_error.tolist() == [0, 2**-12, 2**-12, 2**-8 - 2**-12]
    assert table.kernel_error.tolist() == [0] * 4
    assert table.emulated.tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("format", "values", "clipped", "flushed"),
    [
        ("mxfp4", [7.5, 6.5, 0.2, 1.0], 0.25, 0.25),  # the scale is 1: 7.5 would round to 8, and 6.5 to 6
        ("mxfp8", [500.0, -470.0, 460.0, 1e-4], 0.5, 0.25),
        ("e4m3/row", [500.0, -470.0, 0.0, 1e-4], 0, 0.25),
        ("int2/row/asym", [1.5, -1.5, 0.4, 1.0], 0.25, 0.25),  # the zero point rounds up to 2, so 1.5 needs code 4
        ("fp16", [1e5, 1.0, 1e-9, 1e-8], 0.25, 0.5),
    ],
)
def test_shares_clipped_and_flushed(format, values, clipped, flushed):
    row = only(torch.ones(1, 4), torch.tensor([values]), format)
    assert (row.weight_clipped, row.weight_flushed) == (clipped, flushed)


def test_overflow_is_infinite_and_zeros_are_exact():
    study = wb.precision(torch.full((2, 8), 1e5), torch.tensor([[1.0, -1.0] * 4]), ["fp16", "e4m3/row"])
    assert study.frame().format_error.tolist() == [math.inf, 0]
    assert study.frame().pareto.tolist() == [False, True]
    assert study.histogram("fp16").share.iloc[-1] == 1


def test_the_views_find_where_the_error_lies():
    weight = torch.ones(3, 32)
    weight[1, 16] = 70  # with it in their group, the ones become 0
    x = torch.stack([torch.ones(32), torch.eye(32)[16]])
    study = wb.precision(x, weight, ["int4/row", "mxfp4"], timed=False)

    def errors_of(view):
        return pytest.approx(view("int4/row").format_error.tolist(), abs=1e-6)

    assert errors_of(study.by_row) == [31 / math.hypot(32, 101, 32), 0]
    assert errors_of(study.by_column) == [0, 31 / math.hypot(101, 70), 0]
    whole = math.hypot(32, 101, 32, 1, 70, 1)
    assert errors_of(study.by_k) == [0, 31 / whole]
    assert errors_of(study.by_group) == [15 / whole, 31 / whole]
    assert study.by_group()[["format", "group"]].values.tolist() == [["int4/row", 16], ["int4/row", 32]]
    last = study.histogram("int4/row").query("share > 0").iloc[-1]
    assert last.share == pytest.approx(1 / 6)
    assert last.low <= 31 / (whole / math.sqrt(6)) < last.high
    with pytest.raises(ValueError, match=r"format is 'int8'.*'int4/row'"):
        study.by_k("int8")


def test_the_front_holds_just_the_unbeaten():
    points = [(1, 9), (2, 5), (2, 6), (3, 5), (4, 1), (4, 1), (0.5, math.inf)]
    assert errors.unbeaten(points) == [True, True, False, False, True, True, False]


def test_quantizing_x_is_in_the_time_and_quantizing_the_weight_is_not(monkeypatch):
    def slow(tensor, name):
        time.sleep(0.01 if len(tensor) == 2 else 0.1)
        return wb.quantize(tensor, name)

    monkeypatch.setattr(schemes, "quantize", slow)
    study = wb.precision("gaussian", "gaussian", ["e4m3/row"], m=2, n=4, k=32, device="cpu")
    assert 10_000 < study.frame().time_us[0] < 100_000
    assert "measured on the CPU" in repr(study)
    assert "★" in study._repr_html_()


@pytest.mark.hopper
def test_every_usual_format_is_timed_in_a_graph():
    table = wb.precision("gaussian", "gaussian", m=256, n=4096, k=4096).frame().set_index("format")
    assert set(table.timing) == {"CUDA graph, cold cache"}
    assert (table.ours == ~table.emulated).all()
    assert (table.time_us > 4096 * 4096 / 3.4e6).all()  # the time to read one byte for each weight
    assert (table.kernel_error < 3e-3).all()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
def test_an_emulation_that_cannot_be_captured_is_still_timed(monkeypatch):
    def refuse(turn):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(timing, "captured", refuse)
    row = wb.precision("gaussian", "gaussian", ["mxfp4"], m=256, n=4096, k=4096).frame().iloc[0]
    assert row.timing.startswith("no graph")
    assert row.time_us > 0


def test_every_fp4_code_decodes():
    parts = reference.Quantized(torch.arange(16, dtype=torch.uint8), torch.ones(1))
    values = reference.dequantize(parts, parse("nvfp4"), torch.float32)
    assert values.abs().tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2
    assert values.signbit().tolist() == [False] * 8 + [True] * 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"formats": ["bf16", "int9"]}, ValueError, r"formats\[1\] is 'int9'.*e4m3"),
        ({"formats": []}, ValueError, "at least one format"),
        ({"formats": 8}, TypeError, "formats is 8"),
        ({"formats": [("bf16",)]}, ValueError, "or a pair"),
        ({"formats": [("bf16", "fp16")]}, ValueError, "must be the same"),
        ({"formats": [("tf32", "int8")]}, ValueError, "neither of them tf32"),
        ({"accumulate": "quick"}, ValueError, "accumulate is 'quick'"),
        ({"out_dtype": torch.int8}, ValueError, "out_dtype is torch.int8"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"seed": "a"}, ValueError, "seed is 'a'"),
        ({"device": "tpu"}, ValueError, "device is 'tpu'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        wb.precision("gaussian", "gaussian", **{"m": 2, "n": 2, "k": 16} | options)


def test_it_needs_no_widgets():
    check = "import sys, workbench as wb; wb.precision; assert not {'plotly', 'ipywidgets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_fast_sums_are_simulated_and_labelled_where_there_are_no_fp8_tensor_cores():
    options = {"m": 4, "n": 130, "k": 4096, "device": "cpu", "timed": False, "out_dtype": torch.float32}
    formats = ["e4m3/row", "e4m3/tensor", "e4m3/128x128", "int8/row"]
    fast, accurate = (
        wb.precision("positive", "positive", formats, accumulate=a, **options) for a in ("fast", "accurate")
    )
    assert fast.frame().simulated.tolist() == [True, True, False, False]
    assert not accurate.frame().simulated.any()
    assert fast.frame().kernel_error[:2].between(0.005, 0.1).all()
    assert accurate.frame().kernel_error.max() < 1e-5
    assert "simulated" in fast.heading
    assert "simulated" not in accurate.heading
