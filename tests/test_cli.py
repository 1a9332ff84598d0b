import pytest
import torch

import workbench as wb
from tests.support.trials import made_up
from workbench import cli


def test_a_table_gives_the_geometric_mean_and_the_worst_case():
    table = cli.speed_table("Title", [made_up(peer_us=peer_us) for peer_us in (1.0, 16.0)])
    assert table.startswith("### Title: mean 2.000×, worst 0.500×")


def test_a_weight_only_table_gives_gb_per_second_and_the_mean_for_few_rows():
    problems = [wb.Problem(m, 4096, 4096, "bf16", "int4/g128") for m in (1, 16, 64)]
    trials = [made_up(problem=each, times_us=(4.0,), peer_us=us) for each, us in zip(problems, (8, 32, 1), strict=True)]
    lines = cli.speed_table("Title", trials).splitlines()
    assert lines[0].endswith("up to M = 16, mean 4.000×")
    moved = 4096 * 4096 // 2 + 2 * 4096 * 32 + 2 * 2 * 4096  # codes, bf16 scales, x and the output
    assert f"| 2.00× | {moved / 4e3:,.0f} |" in lines[4]


@pytest.mark.parametrize("spoiler", [made_up(status="wrong", times_us=()), made_up(ours=False, peer_us=2.0)])
def test_a_failure_or_a_fallback_never_counts_as_ours(spoiler):
    assert cli.speed_table("Title", [made_up(peer_us=4.0), spoiler]).startswith("### Title: FAILED")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--table", "suite"])
    assert "needs a CUDA GPU" in capsys.readouterr().err
