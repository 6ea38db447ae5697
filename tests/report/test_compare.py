"""`balanced compare`, and the report that ends a sweep."""

import json
import statistics
import subprocess
import sys

import pytest

from balanced.report.charts import curve, overview
from balanced.utils.run_folder import write_summary
from tests.report.folders import MIB, lines_of, make_run, report, rows_of
from tests.support import ROOT

SHORT = "model=mlp", "trainer.max_steps=2", "parallel.devices=[cpu,cpu]", "hydra.sweep.dir=sweep"


def test_seeds_give_mean_spread_and_a_paired_difference(cli, tmp_path):
    for seed, accuracy in enumerate([0.80, 0.90, 0.94]):
        make_run(tmp_path / f"{seed}_single", "single", seed, val_accuracy=accuracy)
    make_run(tmp_path / "3", seed=0, val_accuracy=0.79)
    make_run(tmp_path / "4", seed=1, val_accuracy=0.87, peak_bytes=[400 * MIB, 100 * MIB], imbalance=1.6)
    make_run(tmp_path / "5", seed=2, val_accuracy=0.1, status="interrupted", steps=4)
    result = cli("compare", tmp_path)

    assert (result.status, result.err, report(tmp_path)["format"]) == (0, "", 1)
    single, ours, stopped = report(tmp_path)["rows"]
    spread = statistics.stdev([0.80, 0.90, 0.94])
    assert single["val_metrics"]["accuracy"] == pytest.approx({"mean": 0.88, "spread": spread})
    assert ours["from_single"]["accuracy"]["mean"] == pytest.approx(-0.02)  # the means are 0.05 apart
    assert (stopped["label"], stopped["from_single"]) == ("balanced seed=2", {})
    expected = "balanced finished 2,6 2 83.00% ± 5.66% -2.00 pt 0.5000 ± 0.0000 0 100 ± 0 1.60 400.0 100.0"
    assert expected in " ".join(result.out.split())
    assert "interrupted at step 4" in result.out and "within single's spread" in result.out
    line = lines_of(tmp_path / "report.csv")[4]
    assert float(line["val_accuracy_from_single"]) == pytest.approx(-0.03)
    assert (line["run"], line["seed"], line["peak_bytes_device0"]) == ("4", "1", str(400 * MIB))


def test_a_strategy_that_was_picked_has_a_row_apart_from_the_same_one_asked_for(cli, tmp_path):
    make_run(tmp_path / "0", settings={"parallel.strategy": "auto"}, samples_per_s=50.0)
    make_run(tmp_path / "1", samples_per_s=100.0)
    assert cli("compare", tmp_path).status == 0
    assert [(row["label"], row["strategy"]) for row in report(tmp_path)["rows"]] == [
        ("balanced (auto)", "balanced"),
        ("balanced", "balanced"),
    ]
    assert [row.speed.mean for row in rows_of(tmp_path)] == [50.0, 100.0]


def test_a_repeated_seed_counts_once(tmp_path):
    for name, seed, accuracy in ("a", 0, 0.8), ("b", 0, 0.8), ("c", 1, 0.9):
        make_run(tmp_path / name, seed=seed, val_accuracy=accuracy)
    (row,) = rows_of(tmp_path)
    assert row.metric("accuracy").mean == pytest.approx(0.85)


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{}, {"settings": {"optimizer.lr": 0.2}}], ["balanced optimizer.lr=0.1", "balanced optimizer.lr=0.2"]),
        ([{}, {"settings": {"model.extra": True}}], ["balanced", "balanced model.extra=true"]),
        (
            [{}, {"settings": {"model": {"_target_": "mine.Big", "depth": 9}}}],
            ["balanced model=Net", "balanced model=Big"],
        ),
        ([{"strategy": "dp", "settings": {"parallel.gpu0_bsz": n}} for n in (1, 2)], ["dp"]),
        ([{"seed": n, "settings": {"data.train.seed": n}} for n in (0, 1)], ["balanced"]),
        (
            [{"settings": {"data.size": n, "data.val": {"size": n}}} for n in (1, 2)],
            ["balanced data.size=1", "balanced data.size=2"],
        ),
        ([{}, {"hardware": ["H100"] * 2}], ["balanced hardware=[A100]", "balanced hardware=[H100]"]),
        ([{}, {"status": "failed", "settings": {"model.width": "${x}"}}], ["balanced", "balanced"]),
    ],
)
def test_labels_say_what_differs(tmp_path, runs, labels):
    for i, run in enumerate(runs):
        make_run(tmp_path / str(i), **run)
    assert [row.label for row in rows_of(tmp_path)] == labels


def test_each_row_is_held_against_the_single_that_trained_alike(cli, tmp_path):
    for i, (strategy, lr) in enumerate([("single", 1), ("single", 2), ("ddp", 2), ("ddp", 3)]):
        make_run(tmp_path / str(i), strategy, settings={"optimizer.lr": lr})
    result = cli("compare", tmp_path)
    assert [row["single"] for row in report(tmp_path)["rows"]] == [None, None, "single optimizer.lr=2", None]
    assert "No finished run of single" in result.err and "ddp optimizer.lr=3" in result.err


@pytest.mark.parametrize(
    ("other", "what", "unranked"),
    [
        ({"settings": {"data.train._target_": "mine.Other"}}, "data", "Highest accuracy"),
        ({"val_samples": 21}, "data", "Highest accuracy"),
        ({"hardware": ["H100"] * 2}, "hardware", "Fastest"),
        ({"virtual": True}, "kind of device", "Fastest"),
        ({"memory_source": "tensors"}, "memory source", "Lowest peak"),
    ],
)
def test_what_is_not_comparable_is_said_and_not_ranked(cli, tmp_path, other, what, unranked):
    make_run(tmp_path / "a", "dp")
    make_run(tmp_path / "b", **other)
    result = cli("compare", tmp_path)
    assert result.err.count("Warning") == 1 and f"differ in their {what}," in result.err
    assert f"differ in their {what}," in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert unranked not in result.out
    assert ("Virtual devices" in result.out) == ("virtual" in other)


def test_the_verdict_on_an_unequal_pair_of_cards(cli, tmp_path):
    make_run(tmp_path / "a", "single")
    pair = {"hardware": ["A100", "H100"]}
    make_run(tmp_path / "b", "dp", **pair, peak_bytes=[200 * MIB, MIB], samples_per_s=170.0, val_accuracy=0.85)
    make_run(tmp_path / "c", **pair, peak_bytes=[MIB, 150 * MIB], val_accuracy=0.91)
    result = cli("compare", tmp_path)
    assert result.err == ""
    for words in "150.0 MiB, balanced, 25% below dp", "170 samples/s, dp", "91.00%, balanced", "-5.00 pt, dp":
        assert words in result.out


def test_the_verdict_does_not_turn_on_a_few_bytes_or_on_luck(cli, tmp_path):
    rows = ("dp", 300 * MIB, 0.90), ("balanced", 100 * MIB + 512, 0.91), ("ddp", 100 * MIB, 0.905)
    for i, (strategy, peak, accuracy) in enumerate(rows):
        for seed, luck in enumerate([-0.02, 0.02]):
            make_run(tmp_path / f"{i}{seed}", strategy, seed, peak_bytes=[peak, MIB], val_accuracy=accuracy + luck)
    out = cli("compare", tmp_path).out
    assert "100.0 MiB, balanced, ddp, 67% below dp" in out and "91.00%, balanced; every row is within" in out
    make_run(tmp_path / "3", "balanced_gather", val_accuracy=0.8)
    assert "91.00%, balanced." in cli("compare", tmp_path).out


def test_a_long_label_is_whole_and_leaves_the_figures_in_sight(cli, tmp_path):
    for n in 1, 2:
        make_run(tmp_path / str(n), settings={f"model.setting{i}": n + i for i in range(8)}, val_accuracy=n / 10)
    table = cli("compare", tmp_path).out.partition("\n\n")[0]
    assert max(map(len, table.splitlines())) <= 120
    assert table.index("10.00%") < table.index("model.setting7=8") < table.index("20.00%")
    assert "model.setting7=9" in overview(rows_of(tmp_path))


def test_a_task_without_accuracy_shows_its_own_metrics(cli, tmp_path):
    for strategy, error in ("single", 2.0), ("ddp", 2.25):
        make_run(tmp_path / strategy, strategy, val_accuracy=None, val_metrics={"loss": 0.5, "mae": error})
    result = cli("compare", tmp_path)
    assert "mae" in result.out and "+0.2500" in result.out and "accuracy" not in result.out.split()
    assert lines_of(tmp_path / "report.csv")[0]["val_mae"] == "2.25"


def test_broken_runs_are_shown_as_such(cli, tmp_path):
    (make_run(tmp_path / "0") / "summary.json").write_text('{"format": 1, "sta')
    make_run(tmp_path / "1", peak_bytes=["much"])
    make_run(tmp_path / "2", format=2)
    make_run(tmp_path / "3", val_loss=None)
    (make_run(tmp_path / "4") / "summary.json").rename(tmp_path / "4/train.log")
    error = "The run failed:\nTraceback (most recent call last):\n  File x\nKeyError: 'y'"
    write_summary(tmp_path / "5", {"status": "failed", "error": error})
    (make_run(tmp_path / "6") / "config.yaml").write_bytes(b"\xff{[")
    (make_run(tmp_path / "10") / "events.out.tfevents.1").write_bytes((4).to_bytes(8, "little") + b"\xff" * 12)
    result = cli("compare", tmp_path)

    statuses = [row["status"] for row in report(tmp_path)["rows"]]
    assert statuses == [*["damaged"] * 4, "interrupted", "failed", "finished", "finished"]
    for words in "its peak_bytes is [much]", "upgrade balanced", "5 (failed): KeyError: 'y'":
        assert words in result.out
    assert "6: config.yaml is missing or damaged" in result.err and "10: events.out.tfevents.1 is" in result.err


def test_curves_are_means_over_seeds_and_survive_a_torn_file(tmp_path):
    make_run(tmp_path / "a", seed=0, losses=[8, 6, 4, 2, 1])
    (log,) = make_run(tmp_path / "b", seed=1, losses=[6, 4, 2, 0, 1]).glob("events.*")
    log.write_bytes(log.read_bytes()[:-9])
    (row,) = rows_of(tmp_path)
    assert curve(row, "train/loss", 10).tolist() == [[1, 2, 3, 4], [7, 5, 3, 1], [6, 4, 2, 0], [8, 6, 4, 2]]
    assert curve(row, "train/loss", 2)[:2].tolist() == [[1.5, 3.5], [6, 2]]


def test_names_stay_text_in_the_csv_and_the_console(cli, tmp_path):
    names = ["+1", "-2", "=SUM(1,2)", "@a", 'b,"c"']
    for name in names:
        make_run(tmp_path / name, settings={"model.note": f"{name}\x1b[2J"}, val_loss=-1.5)
    assert "\x1b" not in cli("compare", tmp_path).out
    lines = lines_of(tmp_path / "report.csv")
    assert sorted(line["run"] for line in lines) == ["'+1", "'-2", "'=SUM(1,2)", "'@a", 'b,"c"']
    assert {line["model.note"][0] for line in lines} == {"'", "b"}
    assert {line["val_loss"] for line in lines} == {"-1.5"}
    assert sorted(row["runs"][0]["run"] for row in report(tmp_path)["rows"]) == names


def test_several_folders_give_each_run_once(cli, tmp_path):
    for name in "a/0", "b/0":
        make_run(tmp_path / name)
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    assert cli("compare", "a", "--out", "new/x.html", "b", "a/0").status == 0
    assert [line["run"] for line in lines_of(tmp_path / "new/x.csv")] == ["a/0", "b/0"]


def test_bad_arguments_are_refused(cli, tmp_path):
    summary = make_run(tmp_path / "run") / "summary.json"
    before = summary.read_bytes()
    (tmp_path / "empty").mkdir()
    cli("compare", "run", "nowhere").refused("nowhere does not exist")
    cli("compare", "run", "empty").refused("empty holds no runs")
    cli("compare", summary).refused("is not a folder")
    cli("compare", "run", "--out", "x.csv").refused("--out x.csv", "report.html")
    cli("compare", "run", "--out", summary / "x.html").refused("Cannot write", "--out")
    cli("compare", "run", "--out", "run/summary.html").refused("summary.json", "would be overwritten")
    assert summary.read_bytes() == before
    assert [cli("compare", "run").status for _ in range(2)] == [0, 0]  # its own files it does replace


def test_compare_does_not_load_torch(tmp_path):
    code = "import sys; from balanced.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "compare", make_run(tmp_path, losses=[2, 1])], cwd=ROOT, check=True)


def test_a_sweep_ends_with_its_report(cli, tmp_path):
    result = cli("train", "-m", "parallel=single,balanced", *SHORT)
    assert result.status == 0 and "vs single" in result.out and (tmp_path / "sweep/report.html").exists()
    single, ours = report(tmp_path / "sweep")["rows"]
    assert (single["label"], ours["label"], ours["virtual"]) == ("single", "balanced", True)
    assert ours["from_single"]["loss"]["mean"] == pytest.approx(0, abs=1e-5)
    assert "model=mlp · data=digits" in (tmp_path / "sweep/report.html").read_text(encoding="utf-8")
    assert ours["peak_bytes"] == json.loads((tmp_path / "sweep/1_balanced_even/summary.json").read_text())["peak_bytes"]

    refused = cli("train", "-m", "parallel=single,balanced", *SHORT)
    assert refused.status == 1 and "may be older runs" in refused.err

    again = cli("train", "-m", "resume=sweep/0_single,sweep/1_balanced_even", *SHORT[:-1], "hydra.sweep.dir=again")
    assert again.status == 0 and len(report(tmp_path / "again")["rows"]) == 2


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
@pytest.mark.slow
def test_a_sweep_with_failed_jobs_reports_and_names_them(cli, tmp_path, launcher):
    options = []
    if launcher == "joblib":
        pytest.importorskip("hydra_plugins.hydra_joblib_launcher", reason="needs hydra-joblib-launcher")
        options = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    result = cli("train", "-m", "trainer.accumulate=0,1,-1", *SHORT, *options)
    assert result.status == 1
    assert "2 of 3 jobs failed: 0_balanced_even_accumulate-0, 2_balanced_even_accumulate--1" in result.err
    rows = report(tmp_path / "sweep")["rows"]
    assert [row["status"] for row in rows] == ["failed", "finished", "failed"]
    assert rows[2]["label"] == "balanced accumulate=-1" and "accumulate=-1 is not valid" in rows[2]["runs"][0]["error"]


def test_a_sweep_that_never_starts_gives_only_its_error(cli, tmp_path):
    cli("train", "-m", "parallel=dp,nothing", "hydra.sweep.dir=sweep").refused("parallel=nothing")
    assert not list(tmp_path.rglob("report.*"))
