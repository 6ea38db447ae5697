"""Which runs count as diverged, which rows a verdict compares, and what labels leave out."""

import math

import pytest

from balanced.report.charts import curves
from tests.report.folders import MIB, NOT_FINITE, lines_of, make_run, report, rows_of


@pytest.mark.parametrize(
    ("run", "diverged"),
    [
        ({"losses": [2e6, 9, 3], "val_loss": 3}, True),  # before its first log entry
        ({"losses": [1e30, 1e25], "settings": {"model.width": 5}}, True),
        ({"losses": [2, 50, 3]}, False),  # noisy batches: its validation loss is low
        ({"losses": [2, 1, 500]}, True),
        ({"losses": [2, 1, math.nan], "status": "interrupted"}, True),
        ({"losses": [2, 1, 1], "val_loss": 1e30}, True),
        ({"status": "failed", "error": NOT_FINITE}, True),
        ({"losses": [2, 500, 0.4]}, False),
        ({"losses": [2, 5, 3], "val_loss": 3}, False),
        ({"losses": [2, 1, 1], "val_loss": 40}, False),
        ({"losses": [9e4, 8e4], "settings": {"data.train._target_": "mine.Prices"}}, False),
        ({"losses": [1e-3, -4, 0.5], "settings": {"model.width": 5}}, False),
        ({"status": "failed", "error": "Out of memory."}, False),
    ],
)
def test_what_counts_as_diverged(tmp_path, run, diverged):
    make_run(tmp_path / "a", losses=[2, 1, 0.5])
    make_run(tmp_path / "b", "ddp", **run)
    rows = rows_of(tmp_path)
    assert [row.diverged for row in rows] == [False, diverged]
    assert "e+" not in curves(rows)  # in no tick of an axis


def test_a_diverged_seed_is_in_no_mean_and_wins_nothing(cli, tmp_path):
    make_run(tmp_path / "a", losses=[2, 1])
    make_run(tmp_path / "b", seed=1, losses=[2, 1e20], val_loss=1e21, val_accuracy=0.99)
    make_run(tmp_path / "c", "dp", val_accuracy=0.8)
    out = " ".join(cli("compare", tmp_path).out.split())
    assert "balanced seed=1 diverged 2,6 99.00% 1.00e+21" in out and "Highest accuracy: 90.00%, balanced." in out
    assert [line["diverged"] for line in lines_of(tmp_path / "report.csv")] == ["false", "true", "false"]


def test_runs_with_other_samplers_or_test_sets_are_ranked(cli, tmp_path):
    make_run(tmp_path / "a", val_accuracy=0.7)
    make_run(tmp_path / "b", settings={"data.sampler._target_": "mine.Weighted"}, val_accuracy=0.8)
    make_run(tmp_path / "c", settings={"data.test._target_": "mine.Test"}, val_accuracy=0.6)
    result = cli("compare", tmp_path)
    assert "Highest accuracy: 80.00%" in result.out and "differ in their data" not in result.out + result.err


def test_where_all_runs_diverge_none_flattens_another(tmp_path):
    for lr, losses in (1, [2, 1e3]), (2, [2, 1e30]):
        make_run(tmp_path / str(lr), settings={"optimizer.lr": lr}, losses=losses)
    assert "Training loss (log scale)" in curves(rows_of(tmp_path))


@pytest.mark.parametrize("error", [NOT_FINITE, "Rank 1 (cpu) stalled in step 3 (no progress for 5 s)."])
def test_a_failure_has_one_step_and_its_rows_label(cli, tmp_path, error):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", settings={"optimizer.lr": 9}, status="failed", error=error, steps=11)
    out = cli("compare", tmp_path).out
    assert "failed at step 3" in out and "step 11" not in out
    assert any(line.startswith("balanced optimizer.lr=9 (") and "step 3" in line for line in out.splitlines())
    assert lines_of(tmp_path / "report.csv")[1]["steps"] == "3"


@pytest.mark.parametrize(
    ("other", "what"),
    [
        ({"settings": {"model._target_": "mine.Small"}}, "model"),
        ({"settings": {"model.width": 2}}, "model.width"),
        ({"settings": {"trainer.batch_size": 4}}, "trainer.batch_size"),
        ({"settings": {"trainer.accumulate": 4}}, "trainer.accumulate"),
        ({"settings": {"trainer.precision": "bf16"}}, "trainer.precision"),
        ({"devices": ["cuda:0", "cuda:1", "cuda:2"]}, "number of devices"),
    ],
)
def test_strategies_that_did_other_work_are_not_ranked(cli, tmp_path, other, what):
    make_run(tmp_path / "a", "ddp")
    make_run(tmp_path / "b", peak_bytes=[MIB, MIB], **other)
    assert f"differ in their {what} as well as in their strategy" in cli("compare", tmp_path).err
    assert [verdict["title"] for verdict in report(tmp_path)["verdicts"]] == ["Highest accuracy"]


def test_a_full_grid_draws_no_warning_and_groups_that_agree_share_a_verdict(cli, tmp_path):
    for lr in 1, 2:
        for strategy, peak in ("dp", 400), ("ddp", 300):
            make_run(tmp_path / f"{lr}{strategy}", strategy, settings={"optimizer.lr": lr}, peak_bytes=[peak * MIB] * 2)
    result = cli("compare", tmp_path)
    assert result.err == "" and result.out.count("Lowest peak") == 1
    assert "for optimizer.lr=1, optimizer.lr=2: 300.0 MiB, ddp, 25% below dp." in result.out
    assert "Highest accuracy (tie): 90.00%, all 4 rows." in result.out


@pytest.mark.parametrize(("key", "ranked"), [("optimizer.lr", False), ("trainer.batch_size", True)])
def test_one_strategy_is_ranked_by_speed_only_where_the_work_differs(cli, tmp_path, key, ranked):
    for n in 1, 2:
        make_run(tmp_path / str(n), settings={key: n}, samples_per_s=100.0 * n)
    assert ("Fastest: 200 samples/s" in cli("compare", tmp_path).out) == ranked


def test_labels_leave_out_defaults_but_for_swept_numbers(cli, tmp_path):
    for name, rate, batchnorm in ("a", 0.003, "sync"), ("b", 0.1, "local"):
        hydra = make_run(tmp_path / name, settings={"optimizer.lr": rate, "parallel.batchnorm": batchnorm}) / ".hydra"
        hydra.mkdir()
        (hydra / "hydra.yaml").write_text("hydra:\n  choices:\n    optimizer: adamw\n")
    assert "Labels leave out these defaults: batchnorm=sync, optimizer.lr=0.003." in cli("compare", tmp_path).out
    assert [row.label for row in rows_of(tmp_path)] == ["balanced", "balanced batchnorm=local optimizer.lr=0.1"]
    (tmp_path / "a/.hydra/overrides.yaml").write_text("- optimizer.lr=0.003\n- parallel.batchnorm=sync\n")
    assert rows_of(tmp_path)[0].label == "balanced optimizer.lr=0.003"
