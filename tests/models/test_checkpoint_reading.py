import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import workbench as wb
from tests.support.checkpoints import (
    REAL,
    as_words,
    edit_tensors,
    gptq_tensors,
    integer_parts,
    same_bits,
    streamed,
    values,
    write,
)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
IN_ORDER = torch.arange(64) // 32
FP8 = torch.float8_e4m3fn


def compressed(storage="pack-quantized", inputs=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}


def read(folder):
    return wb.read_weights(folder)["fc.weight"]


@pytest.fixture
def gptq(tmp_path):
    codes, scales, zeros = integer_parts(4)
    tensors = gptq_tensors("fc", 4, codes, scales, zeros - 1, IN_ORDER) | {"norm.weight": torch.ones(64)}
    return SimpleNamespace(
        folder=write(tmp_path / "gptq", tensors, GPTQ), tensors=tensors, weight=values(codes, scales, zeros, IN_ORDER)
    )


@pytest.mark.skipif(not REAL.is_dir(), reason="needs other projects' checkpoints")
@pytest.mark.parametrize("folder", sorted(REAL.glob("*/")), ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("error")
def test_real_checkpoints_match_their_writers_bit_for_bit(folder):
    weights, expected = wb.read_weights(folder), load_file(folder / "expected.safetensors")
    assert len(expected) == 2
    for name, weight in expected.items():
        assert same_bits(weights[name].dequantize(torch.float32), weight)


@given(st.sampled_from([2, 3, 4, 8]), st.booleans(), st.booleans(), st.sampled_from([64, 80]), st.integers(1, 3))
def test_gptq_in_every_width_version_and_order(tmp_path_factory, bits, v1, act_order, k, shards):
    codes, scales, zeros = integer_parts(bits, k=k)
    groups = (torch.randperm(k, generator=torch.Generator().manual_seed(k)) if act_order else torch.arange(k)) // 32
    settings = GPTQ | {"bits": bits, "checkpoint_format": "gptq" if v1 else "gptq_v2", "desc_act": False}
    tensors = gptq_tensors("fc", bits, codes, scales, zeros - int(v1), groups)
    weight = read(write(tmp_path_factory.mktemp("gptq"), tensors, settings, shards))
    assert (weight.format, weight.group_index is not None) == (f"int{bits}/g32/asym", act_order)
    assert same_bits(weight.dequantize(torch.float32), values(codes, scales, zeros, groups))


@pytest.mark.parametrize(
    ("label", "stored", "is_wrong"), [("gptq", 7, 0), ("gptq_v2", 8, 0), ("gptq", 8, 1), ("gptq_v2", 7, 1)]
)
def test_symmetric_zero_points_outrank_the_version_label(tmp_path, recwarn, label, stored, is_wrong):
    tensors = gptq_tensors("fc", 4, torch.full((8, 128), 8), torch.ones(8, 1), torch.full((8, 1), stored))
    weight = read(write(tmp_path / "a", tensors, {"bits": 4, "format": label}))
    assert (weight.format, weight.dequantize().abs().sum().item()) == ("int4/row", 0)
    assert sum("fc.qzeros holds the symmetric zero points" in str(each.message) for each in recwarn) == is_wrong


def test_a_v1_zero_point_of_0_is_read_only_if_its_writer_is_known(tmp_path):
    tensors = gptq_tensors("fc", 4, *integer_parts(4, n=8, k=32)) | {"fc.qzeros": as_words([[0x77846F77]])}
    weight = read(write(tmp_path / "a", tensors, GPTQ | {"meta": {"quantizer": ["gptqmodel:7.6.0"]}}))
    assert weight.zeros.flatten().tolist() == [8, 8, 0, 8, 5, 9, 8, 8]
    with pytest.raises(ValueError, match=r"fc\.qzeros has zero points of 0"):
        read(write(tmp_path / "b", tensors, GPTQ | {"meta": {"quantizer": ["another:1.0"]}}))


@pytest.mark.parametrize("index", [None, torch.zeros(64, dtype=torch.int32)])
def test_an_old_gptq_file_has_its_own_names_and_no_group_index(gptq, index):
    edit_tensors(gptq.folder, {"fc.g_idx": index})
    (gptq.folder / "model.safetensors").rename(gptq.folder / "gptq_model-4bit-32g.safetensors")
    (gptq.folder / "config.json").unlink()
    (gptq.folder / "quantize_config.json").write_text('{"wbits": 4, "group_size": "32"}', "utf-8-sig")
    assert same_bits(read(gptq.folder).dequantize(torch.float32), gptq.weight)
    (gptq.folder / "quantize_config.json").write_text('{"wbits": 4, "group_size": 32, "desc_act": true}')
    with pytest.raises(ValueError, match=r"fc\.g_idx is missing or all zeros"):
        read(gptq.folder)


def test_overrides_whose_order_is_lost_go_by_what_the_tensors_fit(gptq):
    overrides = {"+:f.*": {"bits": 8}, "+:fc": {"bits": 4}}
    weight = read(write(gptq.folder, gptq.tensors, GPTQ | {"dynamic": overrides}))
    assert same_bits(weight.dequantize(torch.float32), gptq.weight)


def test_gptq_overrides_give_a_layer_its_own_bits(gptq):
    codes, scales, zeros = integer_parts(8)
    tensors = gptq.tensors | gptq_tensors("wide", 8, codes, scales, zeros - 1)
    weights = wb.read_weights(write(gptq.folder, tensors, GPTQ | {"dynamic": {"+:wi.*": {"bits": 8}}}))
    assert list(weights) == ["fc.weight", "norm.weight", "wide.weight"]
    assert same_bits(weights["fc.weight"].dequantize(torch.float32), gptq.weight)
    assert same_bits(weights["wide.weight"].dequantize(torch.float32), values(codes, scales, zeros, IN_ORDER))


def test_awq_interleaves_both_codes_and_zero_points(tmp_path):
    tensors = {"fc.qweight": as_words([[0x75316420]] * 32), "fc.qzeros": as_words([[0x8ACE9BDF]])}
    settings = {"quant_method": "awq", "w_bit": 4, "q_group_size": 32, "version": "GEMM"}
    weight = read(write(tmp_path / "a", tensors | {"fc.scales": torch.full((1, 8), 0.5).half()}, settings))
    assert weight.zeros.flatten().tolist() == [15, 14, 13, 12, 11, 10, 9, 8]
    assert weight.dequantize().tolist() == [[column - 7.5] * 32 for column in range(8)]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("act_order", [False, True])
def test_packed_compressed_tensors(tmp_path, bits, act_order):
    codes, scales, zeros = integer_parts(bits, n=40)
    groups = torch.arange(64) % 2 if act_order else IN_ORDER
    tensors = {"fc.weight_packed": streamed(codes, bits), "fc.weight_shape": torch.tensor([40, 64])}
    tensors |= {"fc.weight_scale": scales, "fc.weight_zero_point": streamed(zeros.T, bits).T}
    tensors |= {"fc.weight_g_idx": groups.int()} if act_order else {}
    settings = compressed(num_bits=bits, symmetric=False, actorder="group" if act_order else None)
    weight = read(write(tmp_path / "a", tensors, settings | {"version": "0.20.1"}, shards=2))
    assert same_bits(weight.dequantize(torch.float32), values(codes, scales, zeros, groups))


def test_older_compressed_tensors_put_ten_3_bit_codes_in_a_word(tmp_path):
    codes, scales, _ = integer_parts(3, k=96)
    words = torch.cat([streamed(ten, 3) for ten in codes.split(10, dim=1)], dim=1)
    tensors = {"fc.weight_packed": words, "fc.weight_shape": torch.tensor([32, 96]), "fc.weight_scale": scales}
    assert torch.equal(read(write(tmp_path / "a", tensors, compressed(num_bits=3))).codes.long(), codes - 4)


def test_int8_keeps_its_lowest_code_and_its_static_input_scale(tmp_path):
    tensors = {"fc.weight": torch.tensor([[-128, 127]], dtype=torch.int8), "fc.weight_scale": torch.tensor([0.5])}
    settings = compressed("int-quantized", {"num_bits": 8}, num_bits=8, strategy="tensor", group_size=None)
    weights = wb.read_weights(write(tmp_path / "a", tensors | {"fc.input_scale": torch.tensor([0.25])}, settings))
    assert weights["fc.weight"].dequantize().tolist() == [[-64, 63.5]]
    assert weights["fc.input_scale"].item() == 0.25


@pytest.mark.parametrize("divides", [False, True])
def test_block_fp8_has_short_edge_blocks(tmp_path, divides):
    codes = torch.randn(130, 200, generator=torch.Generator().manual_seed(0)).to(FP8)
    scales = torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    settings |= {"weight_scale_semantics": "inverse"} if divides else {}
    weight = read(write(tmp_path / "a", {"fc.weight": codes, "fc.weight_scale_inv": scales}, settings))
    spread = scales[torch.arange(130) // 128][:, torch.arange(200) // 128]
    assert weight.format == "e4m3/128x128"
    assert same_bits(weight.dequantize(), codes.float() / spread if divides else codes.float() * spread)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"format": "gptq_p"}, "gptq_p"),
        (GPTQ | {"bits": 5}, "bits is 5"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"wbits": 8}, "wbits is 8 in config.json; they must agree"),
        (GPTQ | {"group_size": "wide"}, "group_size is 'wide'"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (compressed("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        (compressed(inputs={"symmetric": False}), "static and asymmetric"),
        (None, "fc.g_idx is part of a quantized weight"),
    ],
)
def test_other_layouts_are_refused_by_name(gptq, settings, name):
    with pytest.raises(ValueError, match=re.escape(name)):
        wb.read_weights(write(gptq.folder, gptq.tensors, settings))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("fc.qzeros", None, "is missing"),
        ("fc.qweight", None, "is missing"),
        ("fc.qweight", torch.zeros(8, 32), "has dtype torch.float32"),
        ("fc.qweight", torch.zeros(7, 32).int(), "has shape [7, 32]"),
        ("fc.scales", torch.ones(32, 2), "has shape [32, 2]"),
        ("fc.qzeros", torch.ones(2, 3).int(), "has shape [2, 3]"),
        ("fc.g_idx", torch.arange(64).int(), "runs from 0 to 63"),
        ("fc.g_idx", (torch.arange(64) > 3).int(), "makes groups of unequal sizes"),
        ("fc.weight", torch.ones(32, 64), "is stored twice"),
        ("other.weight", torch.ones(32, 64).to(FP8), "has dtype torch.float8_e4m3fn"),
    ],
)
def test_an_inconsistent_tensor_is_named(gptq, name, tensor, message):
    edit_tensors(gptq.folder, {name: tensor})
    with pytest.raises(ValueError, match=re.escape(f"{gptq.folder}: {name} {message}")):
        wb.read_weights(gptq.folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated, and ends before fc.scales does"),
        (lambda data: data[:50], "is truncated, within its list of tensors"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version https://git-lfs", "is a Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "is no valid safetensors file"),
    ],
)
def test_a_damaged_file_is_explained(gptq, damage, message):
    path = gptq.folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors {message}"):
        wb.read_weights(gptq.folder)


def test_an_index_must_name_shards_that_are_in_its_folder(gptq, tmp_path):
    folder = write(tmp_path / "sharded", gptq.tensors, GPTQ, shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"fc\.qzeros is missing: .* puts it in model-00002-of-00002"):
        wb.read_weights(folder)
    index = {"weight_map": {"fc.qweight": "../gptq/model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"fc\.qweight .* must be a safetensors file in this folder"):
        wb.read_weights(folder)


def test_a_pickle_is_refused(tmp_path):
    torch.save({"fc.weight": torch.ones(2, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a pickle"):
        wb.read_weights(tmp_path)


def test_weights_outlive_their_file(gptq):
    weights, path = wb.read_weights(gptq.folder), gptq.folder / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert weights["norm.weight"].tolist() == [1] * 64
    assert same_bits(weights["fc.weight"].dequantize(torch.float32), gptq.weight)


def test_a_name_fetches_settings_first_and_never_code_or_pickles(gptq, monkeypatch):
    asked = []

    def snapshot_download(name, allow_patterns):
        asked.append({pattern.rstrip("*").rpartition(".")[2] for pattern in allow_patterns})
        return gptq.folder

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=snapshot_download))
    assert same_bits(read("someone/model").dequantize(torch.float32), gptq.weight)
    assert asked == [{"json"}, {"json", "safetensors", "codes"}]


def test_a_path_that_is_no_folder_is_named(gptq):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        wb.read_weights(gptq.folder / "absent")
    with pytest.raises(NotADirectoryError, match="give the folder"):
        wb.read_weights(gptq.folder / "model.safetensors")


def test_reading_imports_no_optional_package(gptq):
    code = "import sys, workbench; workbench.read_weights(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, gptq.folder], capture_output=True, text=True, check=True)
    assert not {"transformers", "compressed_tensors", "huggingface_hub"} & set(loaded.stdout.split())
