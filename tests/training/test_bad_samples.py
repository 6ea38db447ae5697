"""A bad sample is named by its dataset and index, and costs no step that was taken."""

import re

import pytest
import torch

from tests.support.planted import job
from tests.support.scenarios import assert_same_state

DDP = "parallel=ddp parallel.devices=[cpu,cpu]"


def faulty(part, fault, settings="", kind="Faulty"):
    """Without shuffling, training sample 37 is in step 3, and validation follows step 4."""
    data = f"data.{part}._target_=tests.support.collated.{kind}", f"+data.{part}.fault={fault}"
    return job(*data, "trainer.shuffle=false", "trainer.epochs=1", *settings.split())


def saved_steps(run):
    return [int(path.stem[5:]) for path in sorted(run.folder.glob("checkpoints/step_*.pt"))]


@pytest.mark.parametrize(
    ("part", "fault", "settings", "kind", "words"),
    [
        ("train", "key", "", "Faulty", "KeyError"),
        ("train", "stop", "trainer.workers=1", "Faulty", "StopIteration"),
        ("train", "exit", "", "FaultyInBulk", "SystemExit"),
        ("train", "shape", "", "Faulty", "cannot be collated"),
        ("train", "kill", "trainer.workers=2", "Faulty", "worker died"),
        ("train", "key", f"{DDP} parallel.gpu0_bsz=2 parallel.shard_optimizer=true", "Faulty", "KeyError"),
        ("val", "stop", "", "Faulty", "StopIteration"),
        ("val", "exit", f"{DDP} trainer.workers=1", "Faulty", "SystemExit"),
    ],
)
def test_a_bad_sample_is_named_after_the_good_steps_are_saved(train, part, fault, settings, kind, words):
    run = train(*faulty(part, fault, settings, kind), ok=False)
    run.refused(words)
    last = run.err.strip().splitlines()[-1]
    assert f"data.{part}: " in last and re.findall(r"samples? [\d, ]*\d", last) == ["sample 37"]
    assert (run.status, run.summary["status"]) == (1, "failed")
    steps = run.summary["steps"]
    assert steps == (2 if part == "train" else 4) or fault == "kill"  # a worker's unread batches die with it
    assert saved_steps(run) == ([steps] if steps else [])


@pytest.mark.parametrize("settings", ["", f"{DDP} parallel.gpu0_bsz=2"])
def test_an_error_of_the_task_in_validation_loses_no_step(train, settings):
    run = train(*faulty("val", "target", settings), ok=False)
    assert run.status == 1 and "out of bounds" in run.err and saved_steps(run) == [4]


@pytest.mark.parametrize(("part", "saved"), [("train", []), ("val", [4])])
def test_a_loss_that_is_not_finite_names_its_samples(train, part, saved):
    run = train(*faulty(part, "spoilt"), ok=False)
    run.refused("not finite", f"data.{part}'s samples {', '.join(map(str, range(32, 48)))}.")
    assert saved_steps(run) == saved


def test_weights_that_are_not_finite_are_not_saved_for_a_bad_sample(train):
    run = train(*faulty("train", "key", "parallel=single"), "+model.fault='nan gradient'", "+model.at=2", ok=False)
    run.refused("not finite")
    assert not list(run.folder.rglob("*.pt"))


@pytest.mark.parametrize("part", ["train", "val"])
def test_a_run_goes_on_once_the_sample_is_mended(train, tmp_path, part):
    failed = train(*faulty(part, "key"), ok=False)
    (tmp_path / "mended").touch()
    train(f"resume={failed.folder}")
    whole = train(*faulty(part, "key"))
    assert_same_state(torch.load(failed.folder / "model.pt", weights_only=True), whole.weights, 0)
    assert failed.summary["val_loss"] == whole.summary["val_loss"]
