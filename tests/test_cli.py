import pytest
import torch

from tests.support.trials import made_up
from workbench import cli


def test_a_table_gives_the_geometric_mean_and_the_worst_case():
    table = cli.speed_table("Title", [made_up(peer_us=peer_us) for peer_us in (1.0, 16.0)])
    assert table.startswith("### Title: mean 2.000×, worst 0.500×")


@pytest.mark.parametrize("spoiler", [made_up(status="wrong", times_us=()), made_up(ours=False, peer_us=2.0)])
def test_a_failure_or_a_fallback_never_counts_as_ours(spoiler):
    assert cli.speed_table("Title", [made_up(peer_us=4.0), spoiler]).startswith("### Title: FAILED")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--table", "suite"])
    assert "needs a CUDA GPU" in capsys.readouterr().err
