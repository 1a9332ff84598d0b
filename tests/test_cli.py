import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import workbench as wb
from tests.support.trials import made_up
from workbench import cli
from workbench.benchmarks.sheets import Column, Sheet
from workbench.benchmarks.tables import attention_sheet, speed_sheet
from workbench.cli.chart import chart_of, ratios_of
from workbench.cli.page import BLOCK, read_page
from workbench.tuning import search


def speed_table(title, trials):
    return speed_sheet(title, trials).markdown()


def test_a_table_gives_the_geometric_mean_and_the_worst_case():
    table = speed_table("Title", [made_up(peer_us=peer_us) for peer_us in (1.0, 16.0)])
    assert table.startswith("### Title: mean 2.000×, worst 0.500×")


def test_a_weight_only_table_gives_gb_per_second_and_the_mean_for_few_rows():
    problems = [wb.Problem(m, 4096, 4096, "bf16", "int4/g128") for m in (1, 16, 64)]
    trials = [made_up(problem=each, times_us=(4.0,), peer_us=us) for each, us in zip(problems, (8, 32, 1), strict=True)]
    lines = speed_table("Title", trials).splitlines()
    assert lines[0].endswith("up to M = 16, mean 4.000×")
    moved = 4096 * 4096 // 2 + 2 * 4096 * 32 + 2 * 2 * 4096  # codes, bf16 scales, x and the output
    assert f"| 2.00× | {moved / 4e3:,.0f} |" in lines[4]


@pytest.mark.parametrize("spoiler", [made_up(status="wrong", times_us=()), made_up(ours=False, peer_us=2.0)])
def test_a_failure_or_a_fallback_never_counts_as_ours(spoiler):
    assert speed_table("Title", [made_up(peer_us=4.0), spoiler]).startswith("### Title: FAILED")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--table", "suite"])
    assert "needs a CUDA GPU" in capsys.readouterr().err


def run(capsys, *arguments):
    code = cli.main([*map(str, arguments), "--json"])
    (table,) = json.loads(capsys.readouterr().out)["tables"]
    return code, table["rows"]


@pytest.mark.slow
def test_it_tunes_a_file_exports_the_winner_and_benches_it(tmp_path, capsys, monkeypatch, device):
    whole = search.likeliest_first
    monkeypatch.setattr(search, "likeliest_first", lambda *args: whole(*args)[:2])
    shapes, exported = tmp_path / "shapes.csv", tmp_path / "tuned.json"
    shapes.write_text("N,K,count\n2048,4096,3\n")
    workload = shapes, "--m", 1, "--weight", "int4/g64", "--device", device
    code, (tuned,) = run(capsys, "tune", *workload, "--export", exported)
    assert (code, tuned["problem"], tuned["calls"]) == (0, "1×2048×4096 bf16 by int4/g64", 3)
    assert tuned["after_us"] <= tuned["before_us"]
    assert json.loads(exported.read_text())["entries"][0]["config"] == tuned["config"]
    code, (timed,) = run(capsys, "bench", *workload)
    assert code == 0
    assert timed.items() >= tuned["config"].items()


def test_doctor_runs_a_kernel_and_fails_on_a_damaged_store(home, capsys):
    (home / "trials.sqlite").write_text("not a database, and long enough to have a header" * 9)
    with pytest.warns(UserWarning, match="cannot be used"):
        code, rows = run(capsys, "doctor")
    found = {row["part"]: row["status"] for row in rows}
    assert (code, found["Store"], found["GPU compilers"], found["CPU kernels"]) == (1, "failed", "ok", "ok")
    assert found["GPU kernels"] == ("ok" if torch.cuda.is_available() else "absent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "missing.csv"], "No such file"),
        (["tune", "shapes.csv", "--m", "1..9"], "must be like 16"),
        (["tune", "shapes.csv", "--x", "int9"], "x is 'int9'"),
        (["tune", "shapes.csv", "--seconds", "0"], "seconds is 0.0"),
        (["tune", "shapes.csv", "--export", "shapes.csv"], "not valid JSON"),
        (["bench", "shapes.csv", "--table", "cpu"], "not both"),
        (["bench", "--m", "4"], "go with a source"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shapes.csv").write_text("M,N,K\n1,2,3\n")
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err
    assert (tmp_path / "shapes.csv").read_text() == "M,N,K\n1,2,3\n"


def test_the_search_comes_near_the_best_of_sweeps_that_did_not_shape_it(capsys):
    code, rows = run(capsys, "bench", "--table", "search")
    assert (code, len(rows)) == (0, 24)
    assert sum(row["found_20"] >= 0.97 for row in rows) >= 0.9 * len(rows)


def scoreboard(page, monkeypatch, **ok_by_table):
    made = [(name, [Sheet(f"new {name}", [Column("a", "A")], [{"a": r"\1"}], ok)]) for name, ok in ok_by_table.items()]
    monkeypatch.setattr(cli, "sheets_by_table", lambda *_: made)
    return cli.main(["scoreboard", "--page", str(page), "--table", "cpu"])


def test_the_scoreboard_replaces_only_the_tables_that_it_measured_rightly(tmp_path, monkeypatch):
    page, rest = tmp_path / "page.md", "\nBetween.\n\n<!-- table: suite -->\nold suite\n<!-- end -->\nLast.\n"
    page.write_text(f"First.\n<!-- table: cpu -->\nold cpu\n<!-- end -->{rest}")
    assert scoreboard(page, monkeypatch, cpu=True, suite=False, search=True) == 1
    ours, added = page.read_text().split(rest)
    assert ours.startswith("First.\n<!-- table: cpu -->\n### new cpu\n\n| A |\n| --- |\n| \\1 |\n")
    assert f"torch {torch.__version__}" in ours
    assert added.startswith("\n<!-- table: search -->\n### new search")
    assert (tmp_path / "page.md.svg").read_text(encoding="utf-8") == chart_of(page.read_text())
    before = page.read_text()
    assert (scoreboard(page, monkeypatch, cpu=True, search=True), page.read_text()) == (0, before)


def test_a_mark_without_its_end_loses_no_words(tmp_path, monkeypatch, capsys):
    page, text = tmp_path / "page.md", "\n<!-- table: cpu -->\nWords.\n<!-- table: suite -->\n<!-- end -->\n"
    page.write_text(text)
    with pytest.raises(SystemExit, match="2"):
        scoreboard(page, monkeypatch, cpu=True)
    assert "line 2" in capsys.readouterr().err
    assert page.read_text() == text


def test_the_chart_shows_each_case_against_its_fastest_peer():
    table = "| A | Ratio | Ratio |\n| --- | --: | --: |\n| a | 2.00× | 0.50× |\n| b |  | 2.00× |\n| c |  |  |\n"
    page = f"<!-- table: attention -->\n### <b> & co: mean 9×\n\n{table}<!-- end -->\n"
    assert list(ratios_of(page)) == [("<b> & co", [0.5, 2.0])]
    picture = ElementTree.fromstring(chart_of(page))
    ticks = {each.text: each.get("x") for each in picture.findall("{*}text")}
    assert "<b> & co" in ticks
    assert [each.get("cx") for each in picture.findall("{*}circle")] == [ticks["0.5×"], ticks["2×"]]
    assert picture.findall("{*}line")[-1].get("x1") == ticks["1×"]


def test_the_chart_leaves_out_rows_that_are_set_against_ourselves():
    rows = "".join(f"| {peer} | {ratio}× |\n" for peer, ratio in (("the plan's prediction", 3), ("cublas", 2)))
    page = f"<!-- table: decoder -->\n### A token\n\n| Peer | Ratio |\n| --- | --: |\n{rows}<!-- end -->\n"
    assert list(ratios_of(page)) == [("A token", [2.0])]


def test_the_manual_s_chart_is_of_its_tables():
    page = Path(__file__).parents[1] / "docs" / "performance.md"
    assert page.with_name("performance.md.svg").read_text(encoding="utf-8") == chart_of(read_page(page))


def test_the_manual_has_a_place_for_every_table():
    page = read_page(Path(__file__).parents[1] / "docs" / "performance.md")
    assert sorted(BLOCK.findall(page)) == sorted(cli.ALL_TABLES)


def test_attentions_passes_add_up_and_a_failed_peer_has_no_ratio():
    def comparison(op, ours, flash, cudnn):
        problem, times = wb.Problem(8, 8, 16, op=op), {"mine": ours, "torch_flash": flash, "cudnn": cudnn}
        return [made_up(problem=problem, kernel=name, times_us=us, peer_us=1.0) for name, us in times.items()]

    sheet = attention_sheet(
        "", [comparison("attention", (1,), (3,), (2,)), comparison("attention_backward", (3,), (5,), ())]
    )
    forward, both = sheet.markdown().splitlines()[-2:]
    assert forward.endswith("| forward | 1 | 0 | 3 | 3.00× | 2 | 2.00× |")
    assert both.endswith("| both | 4 | 0 | 8 | 2.00× |  |  |")
