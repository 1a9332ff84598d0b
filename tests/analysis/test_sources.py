import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import workbench as wb
from workbench.analysis import sources

WEIGHT = torch.arange(24.0).reshape(3, 8)


def study(x, weight, **options):
    return wb.precision(x, weight, ["bf16"], timed=False, device="cpu", **options)


def test_each_generator_has_its_trait():
    made = {name: sources.generate(name, 512, 256, sources.seeded(0)).float() for name in sources.GENERATORS}
    assert made["gaussian"].std() == pytest.approx(1, abs=0.02)
    # 1% of Student's t with 3 degrees of freedom lies beyond ±5.84.
    assert (made["heavy_tailed"].abs() > 5.84).float().mean() == pytest.approx(0.01, rel=0.15)
    assert (made["outlier_channels"].std(0) > 10).nonzero().flatten().tolist() == [0, 128]
    assert made["positive"].min() >= 0


def test_a_seed_repeats_and_the_two_operands_differ():
    first, again, other = (study("gaussian", "gaussian", m=4, n=4, k=8, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.x, again.x)
    assert not torch.equal(first.x, other.x)
    assert not torch.equal(first.x, first.weight)


def test_every_source_gives_the_same_values(tmp_path):
    save_file({"a.weight": WEIGHT, "b": WEIGHT + 1}, tmp_path / "two.safetensors")
    save_file({"only": WEIGHT.bfloat16()}, tmp_path / "one.safetensors")
    np.save(tmp_path / "odd.npy", np.asfortranarray(WEIGHT.numpy().astype(">f8")))
    files = [f"{tmp_path}/two.safetensors:a.weight", tmp_path / "one.safetensors", tmp_path / "odd.npy"]
    for source in [*files, WEIGHT.numpy(), torch.nn.Parameter(WEIGHT), WEIGHT.T.contiguous().T]:
        found = study("gaussian", source, m=5)
        assert torch.equal(found.weight.float(), WEIGHT)
        assert found.x.shape == (5, 8)


def test_leading_axes_fold_into_rows():
    assert len(study(torch.ones(2, 5, 8), WEIGHT).by_row()) == 10


@pytest.mark.parametrize(
    ("x", "weight", "error", "message"),
    [
        ("normal", WEIGHT, ValueError, "x is 'normal'.*heavy_tailed"),
        ("gaussian", "weights.pt", ValueError, "weight is 'weights.pt'.*FILE.npy"),
        ("gaussian", "absent.npy", ValueError, "there is no file absent.npy"),
        ([1.0], WEIGHT, TypeError, "x is a list"),
        (WEIGHT.long(), WEIGHT, TypeError, "x has dtype torch.int64"),
        (WEIGHT, np.ones((2, 8), int), TypeError, "weight has dtype int64"),
        (WEIGHT, WEIGHT.T, ValueError, r"weight has shape \(8, 3\).*\[N, 8\]"),
        (WEIGHT, WEIGHT[0], ValueError, r"weight has shape \(8,\).*\[N, K\]"),
        (WEIGHT[:0], WEIGHT, ValueError, "not empty"),
        (1 / WEIGHT, WEIGHT, ValueError, "x has 1 NaN or infinite"),
        (WEIGHT.to("meta"), WEIGHT, ValueError, "x is on the meta device"),
    ],
)
def test_bad_operands_are_named(x, weight, error, message):
    with pytest.raises(error, match=message):
        study(x, weight)


@pytest.mark.parametrize("name", ["", ":c"])
def test_a_wrong_name_lists_the_right_ones(tmp_path, name):
    save_file({"a": WEIGHT, "b": WEIGHT + 1}, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=r"holds a, b; give one as '.*w\.safetensors:NAME'"):
        study("gaussian", f"{tmp_path}/w.safetensors{name}")


@pytest.mark.parametrize("kept", [0, 20, -4])
@pytest.mark.parametrize("name", ["w.safetensors", "w.npy"])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    save_file({"a": WEIGHT}, tmp_path / "w.safetensors")
    np.save(tmp_path / "w.npy", WEIGHT.numpy())
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"weight is .* cannot be read"):
        study("gaussian", path)


def test_an_array_of_objects_is_not_unpickled(tmp_path):
    marker = tmp_path / "unpickled"

    class LeavesAMark:
        def __reduce__(self):
            return marker.touch, ()

    np.save(tmp_path / "w.npy", np.array([LeavesAMark()]))
    with pytest.raises(ValueError, match="cannot be read"):
        study("gaussian", tmp_path / "w.npy")
    assert not marker.exists()
