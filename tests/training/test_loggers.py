"""`logger=csv`, `mlflow` on a local store, and `wandb` offline. TensorBoard's log is the reference."""

import csv
import json
import os
import re
import shlex
import signal
import struct
import sys
import time
from dataclasses import dataclass

import pytest

from balanced.report.events import read_curves
from tests.support import ROOT

PAGE = (ROOT / "docs" / "loggers.md").read_text(encoding="utf-8")
COMMANDS = {name: shlex.split(line) for line, name in re.findall(r"\npython train.py (logger=(\w+).*)", PAGE)}
SHORT = "model=mlp", "trainer.max_steps=8", "trainer.log_every=1", "trainer.eval_every=3", "trainer.precision=fp64"
TAGS = "train/loss", "train/lr", "val/loss", "val/accuracy"


class Killer:
    """Kills rank 1 after step 5."""

    def on_step(self, run):
        if not run.is_main and run.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Logged:
    """What a logger's store holds. `points` has each tag's steps and values, as they were sent."""

    points: dict
    status: str | None = None
    settings: dict | None = None


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One for all tests, as MLflow takes seconds to make its tables."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(autouse=True)
def nothing_leaves(monkeypatch, tmp_path, store):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    own = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    for name, value in (own | quiet | {"MLFLOW_TRACKING_URI": store}).items():
        monkeypatch.setenv(name, value)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def from_csv(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return Logged({tag: [(int(row["step"]), float(row[tag])) for row in rows if row.get(tag)] for tag in TAGS})


def mlflow_run(folder):
    client = pytest.importorskip("mlflow").MlflowClient()
    experiments = [each.experiment_id for each in client.search_experiments()]
    (run,) = client.search_runs(experiments, f"tags.folder = '{folder}'")
    return client, run


def from_mlflow(folder):
    client, run = mlflow_run(folder)
    histories = {tag: client.get_metric_history(run.info.run_id, tag) for tag in TAGS}
    points = {tag: [(p.step, p.value) for p in sorted(h, key=lambda p: p.timestamp)] for tag, h in histories.items()}
    return Logged(points, run.info.status.lower(), run.data.params)


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each chunk has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):  # a whole record, or its last chunk
            yield Record.FromString(whole)
            whole = b""


def from_wandb(folder):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    records = [record for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(path)]
    assert {r.run.run_id for r in records if r.HasField("run")} == {(folder / "wandb_run_id.txt").read_text().strip()}
    rows = [values(record.history.item) for record in records if record.HasField("history")]
    kept = {}
    for row in rows:  # W&B keeps a row only if its own step is past all before it
        if row["_step"] > max(kept, default=-1):
            kept[row["_step"]] = row
    config = values(item for record in records for item in record.config.update)
    status = values(item for record in records for item in record.summary.update).get("status")
    points = {tag: [(row["step"], row[tag]) for row in kept.values() if tag in row] for tag in TAGS}
    return Logged(points, status, {"trainer.max_steps": str(config["trainer"]["max_steps"]), **config})


READERS = {"csv": from_csv, "mlflow": from_mlflow, "wandb": from_wandb}


def command(name):
    pytest.importorskip(name)
    return *COMMANDS[name], *SHORT


def assert_same_points(points, folder):
    for tag, curve in read_curves(folder, TAGS)[0].items():
        assert [step for step, _ in points[tag]] == sorted(curve), tag
        assert dict(points[tag]) == pytest.approx(curve, rel=1e-6)


@pytest.mark.parametrize("name", READERS)
@pytest.mark.slow
def test_after_a_rank_is_killed_a_resume_goes_on_in_the_same_run(train, name):
    killer = f"+callbacks.killer._target_={__name__}.Killer", "trainer.checkpoint_every=null"
    killed = train(*command(name), *killer, "parallel=ddp", "parallel.devices=[cpu,cpu]", ok=False)
    killed.refused("Rank 1 was killed")
    folder = killed.folder
    if name == "mlflow":
        assert from_mlflow(folder).status == "failed" and "Rank 1" in mlflow_run(folder)[1].data.tags["error"]
    assert not list(folder.glob("checkpoints/step_*"))

    resumed = train(f"resume={folder}", "parallel=balanced", folder=folder)
    logged = READERS[name](folder)
    assert "Warning: logger" not in resumed.err and len(logged.points["train/loss"]) == 8
    assert_same_points(logged.points, folder)
    if name != "csv":
        assert logged.status == "finished" and logged.settings["trainer.max_steps"] == "8"
        assert not any(key.startswith("logger") for key in logged.settings)
    if name == "mlflow":
        tags = mlflow_run(folder)[1].data.tags
        assert (tags["resumed.parallel.strategy"], tags["owner"], tags.get("error")) == ("balanced", "ada", None)


@pytest.mark.parametrize("name", READERS)
def test_steps_that_give_other_results_when_taken_again_are_logged_again(train, name):
    folder = train(*command(name), "parallel=single", "trainer.checkpoint_every=4").folder
    for path in folder / "model.pt", folder / "checkpoints/step_00000008.pt":
        path.unlink()
    first = dict(READERS[name](folder).points["train/loss"])
    time.sleep(name == "wandb")  # its folders are named by the second
    train(f"resume={folder}", "optimizer.lr=0.1", folder=folder)
    points, true = READERS[name](folder).points["train/loss"], read_curves(folder, TAGS)[0]["train/loss"]
    assert dict(points) == pytest.approx(true, rel=1e-6) and true[8] != pytest.approx(first[8])
    assert [step for step, _ in points] == [*range(1, 9), *([] if name == "csv" else range(5, 9))]


def test_a_store_that_fails_for_a_while_costs_one_warning_and_no_points(train, monkeypatch):
    client = pytest.importorskip("mlflow").MlflowClient
    log_batch, refusals = client.log_batch, []

    def unreliable(self, run_id, metrics=(), **more):
        if metrics and len(refusals) < 2:
            refusals.append(metrics)
            raise ConnectionError("the server is down")
        return log_batch(self, run_id, metrics, **more)

    monkeypatch.setattr(client, "log_batch", unreliable)
    run = train(*command("mlflow"), "parallel=single")
    assert run.err.count("the server is down") == 1 and from_mlflow(run.folder).status == "finished"
    assert_same_points({tag: sorted(points) for tag, points in from_mlflow(run.folder).points.items()}, run.folder)


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_missing_package_is_named_before_training(train, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    run = train(f"logger={name}", *SHORT, "parallel=single", ok=False)
    run.refused(f'pip install ".[{name}]"')
    assert run.summary["steps"] == 0
