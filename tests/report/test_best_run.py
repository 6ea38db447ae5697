"""The best run follows what the runs monitored."""

import pytest

from tests.report.folders import lines_of, make_run, report
from tests.report.test_browser import browser, expect, open_report, page  # noqa: F401
from tests.report.test_browser import pytestmark as needs_chromium


def monitoring(folder, lr, name, mode, last, best=None, settings=None, **summary):
    """A run of a task with no accuracy."""
    own = {"monitor": name, "monitor_mode": mode, "monitor_best": best or last, "monitor_best_step": 4}
    results = {"val_accuracy": None, "val_loss": last if name == "loss" else None, "val_metrics": {name: last}}
    return make_run(folder, settings={"optimizer.lr": lr, **(settings or {})}, **own | results | summary)


def best_runs(cli, folder):
    result = cli("compare", folder)
    return [(v["title"], v["figure"], v["detail"]) for v in report(folder)["verdicts"] if "Best" in v["title"]], result


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("loss", "min", ("Best run by lowest loss", "1.00e-05", "balanced optimizer.lr=1")),
        ("error", "min", ("Best run by lowest error", "1.00e-05", "balanced optimizer.lr=1")),
        ("map", "max", ("Best run by highest map", "0.7000", "balanced optimizer.lr=3")),
    ],
)
def test_a_task_with_no_accuracy_or_no_loss_has_a_best_run(cli, tmp_path, name, mode, expected):
    for lr, last in (1, 1e-5), (2, 3e-5), (3, 0.7):
        monitoring(tmp_path / str(lr), lr, name, mode, last, best=0.5)
    found, result = best_runs(cli, tmp_path)
    assert found == [expected] and result.err == "" and "damaged" not in result.out


def test_with_patience_the_best_evaluation_counts_and_seeds_that_stop_apart_share_a_row(cli, tmp_path):
    for lr, last, best in (1, 0.5, 0.9), (2, 0.7, 0.8):
        for seed in 0, 1:
            more = {"settings": {"trainer.patience": 2}, "seed": seed, "steps": 10 + seed}
            monitoring(tmp_path / f"{lr}{seed}", lr, "f1", "max", last, best, **more)
    [(_, figure, detail)], result = best_runs(cli, tmp_path)
    assert figure == "0.9000" and detail.startswith("balanced optimizer.lr=1; with patience")
    assert [row["seeds"] for row in report(tmp_path)["rows"]] == [[0, 1], [0, 1]]
    assert "2 0.5000 ± 0.0000 0.9000 ± 0.0000 4 ± 0" in " ".join(result.out.split())
    assert [line["score"] for line in lines_of(tmp_path / "report.csv")] == ["0.9", "0.9", "0.8", "0.8"]


def test_runs_that_monitor_different_things_are_ranked_apart_with_a_warning(cli, tmp_path):
    for lr, name, mode in (1, "loss", "min"), (2, "loss", "min"), (3, "f1", "max"), (4, "f1", "max"), (5, "f1", "min"):
        monitoring(tmp_path / str(lr), lr, name, mode, lr / 10)
    found, result = best_runs(cli, tmp_path)
    assert [figure for _, figure, _ in found] == ["0.1000", "0.4000"]
    assert "differ in their trainer.monitor" in result.err and "lowest f1 (5)" in result.err


def test_losses_of_different_tasks_have_no_best(cli, tmp_path):
    for smoothing in 0, 0.1:
        monitoring(tmp_path / str(smoothing), 1, "loss", "min", 0.3 + smoothing, settings={"task": {"s": smoothing}})
    found, result = best_runs(cli, tmp_path)
    assert found == [] and "losses are not comparable" in result.err


def test_an_older_run_monitored_its_loss_and_a_logger_makes_no_row(cli, tmp_path):
    make_run(tmp_path / "old", val_loss=0.2)
    for seed, logger in enumerate([{}, {"_target_": "mine.Logger"}]):
        settings = {"init_from": None, "logger": logger}
        monitoring(tmp_path / f"new{seed}", 1, "loss", "min", 0.4, settings=settings, seed=seed, val_accuracy=0.95)
    found, result = best_runs(cli, tmp_path)
    assert found == [("Best run by lowest loss", "0.2000", "balanced optimizer.lr=0.1")] and result.err == ""
    assert "Highest accuracy: 95.00%, balanced optimizer.lr=1." in result.out


@needs_chromium
def test_the_page_shows_the_monitored_metric(page, tmp_path):  # noqa: F811
    from torch.utils.tensorboard import SummaryWriter

    for lr, scores, losses in (1, [0.1, 0.8], [2, 1]), (2, [0.2, 0.6], [2, 1]), (9, [-1e9, -1e12], [2, 1e9]):
        with SummaryWriter(monitoring(tmp_path / str(lr), lr, "r2", "max", scores[-1], losses=losses)) as writer:
            for step, score in enumerate(scores, 1):
                writer.add_scalar("val/r2", score, step)
    open_report(page, tmp_path)

    card = page.locator(".card", has_text="Best run")
    assert card.inner_text().splitlines() == ["Best run by highest r2", "0.8000", "balanced optimizer.lr=1"]
    for chart in "#overview", "#curves":
        expect(page.locator(chart)).to_contain_text("Validation r2")
    height = page.locator("#curves .wide svg").bounding_box()["height"]
    assert page.locator("#curve2-row0 > path").bounding_box()["height"] > height / 2
    assert page.locator("#curve2below-row2 use").count() == 2
