"""What sweepers get, under Hydra's real Optuna sweeper."""

import json
import logging
import re
import shlex

import pytest
import yaml

from tests.support import ROOT
from tests.support.research import job

pytest.importorskip("hydra_plugins.hydra_optuna_sweeper", reason='needs pip install ".[search]"')
PAGE = (ROOT / "docs" / "comparing.md").read_text(encoding="utf-8")
EXAMPLE = shlex.split(re.search(r"\npython train.py (.*experiment=search)\n", PAGE)[1])
EXAMPLE = [str(ROOT / word) if word.startswith("examples") else word for word in EXAMPLE]
SHORT = "parallel.devices=[cpu]", "trainer.max_steps=12", "trainer.eval_every=2", "hydra.sweep.dir=sweep"
GRID = "-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "model=mlp", "optimizer=sgd", "parallel=single"


@pytest.fixture(autouse=True)
def fresh_optuna_handler():
    """Optuna's handler keeps the standard error of the first test, which is closed after it."""
    yield
    logging.getLogger("optuna").handlers.clear()


def summaries(folder):
    """By learning rate."""
    runs = [path.parent for path in folder.glob("sweep/*/summary.json")]
    rates = [yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"] for run in runs]
    return {lr: json.loads((run / "summary.json").read_text()) for lr, run in zip(rates, runs, strict=True)}


def answer(folder):
    return yaml.safe_load((folder / "sweep/optimization_results.yaml").read_text())


def test_the_example_finds_the_best_evaluation_of_its_best_trial(cli, tmp_path):
    result = cli("train", *EXAMPLE, *SHORT, "hydra.sweeper.n_trials=3")
    assert result.status == 0, result.err
    trials = {lr: each["monitor_best"] for lr, each in summaries(tmp_path).items() if each["status"] == "finished"}
    best = max(trials, key=trials.get)
    assert (answer(tmp_path)["best_params"]["optimizer.lr"], answer(tmp_path)["best_value"]) == (best, trials[best])
    assert f"Best run by highest accuracy: {trials[best]:.2%}" in result.out
    assert f"optimizer.lr={best}" in result.out.splitlines()[-1]


@pytest.mark.parametrize("patience", ["null", "99"])
def test_a_diverged_trial_ends_no_study_and_is_not_the_best(cli, tmp_path, patience):
    # Of losses, the highest is wanted here: the first evaluation's is the best, and a diverged trial's would win.
    highest = "trainer.monitor_mode=max", "hydra.sweeper.direction=maximize", f"trainer.patience={patience}"
    result = cli("train", *GRID, *SHORT, *highest, "optimizer.lr=0.1,1e12", "hydra.sweeper.n_jobs=1")
    assert result.status == 0 and result.err.count("diverged, so it counts as the worst") == 1, result.err
    sound, diverged = (summaries(tmp_path)[lr] for lr in (0.1, 1e12))
    assert diverged["status"] == "failed" and sound["val_loss"] < sound["monitor_best"]
    assert answer(tmp_path)["best_params"] == {"optimizer.lr": 0.1}
    assert answer(tmp_path)["best_value"] == sound["val_loss" if patience == "null" else "monitor_best"]


def test_a_study_in_which_all_diverge_has_no_best(cli, tmp_path):
    result = cli("train", *GRID, *SHORT, "optimizer.lr=choice(1e12)")
    assert result.status == 1 and "No trial has a result" in result.err
    assert not (tmp_path / "sweep/optimization_results.yaml").exists()


def test_a_search_over_a_key_of_ones_own_is_named_and_concluded(cli, tmp_path):
    result = cli("train", *GRID, *SHORT, "+rate=choice(0.1,0.2)", "optimizer.lr=${rate}", "hydra.sweeper.n_jobs=1")
    assert result.status == 0 and "Best trial" in result.out, result.err
    assert {path.name.partition("_")[2] for path in tmp_path.glob("sweep/?_*")} == {
        "single_rate-0.1",
        "single_rate-0.2",
    }


def test_a_study_in_which_all_fail_says_so(cli):
    settings = "trainer.batch_size=choice(0,-1)", "hydra.sweeper.max_failure_rate=1", "hydra.sweeper.n_jobs=1"
    result = cli("train", *GRID, *SHORT, *settings)
    assert result.status == 1 and "Every trial failed" in result.err


def test_a_study_with_nothing_to_monitor_ends_at_its_first_trial(cli, tmp_path):
    settings = *job(task="detector_like"), *SHORT, "optimizer.lr=choice(0.1,0.2)", "hydra.sweeper.n_jobs=1"
    result = cli("train", *GRID[:3], "parallel=single", *settings)
    assert result.status == 1 and "trainer.monitor=loss is not among" in result.err and len(summaries(tmp_path)) == 1


def test_a_plain_sweep_still_fails_with_a_diverged_job(cli):
    result = cli("train", "-m", "model=mlp", "optimizer=sgd", "parallel=single", *SHORT, "optimizer.lr=1e12")
    assert result.status == 1 and "1 of 1 jobs failed" in result.err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("trainer.batch_size=0", "trainer.batch_size=0"),
        ("trainer.monitor=loss", "Set hydra.sweeper.direction=minimize"),
    ],
)
def test_a_mistake_ends_the_study_at_its_first_trial(cli, tmp_path, mistake, message):
    cli("train", *EXAMPLE, *SHORT, mistake).refused(message)
    assert [each["steps"] for each in summaries(tmp_path).values()] == [0]
