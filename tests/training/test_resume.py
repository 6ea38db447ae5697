"""Checkpoints, and going on from them."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.soak.fault_injection import inject
from tests.support import FIXTURES, planted
from tests.support.planted import Net, job
from tests.support.processes import ChildRun
from tests.support.scenarios import assert_same_state
from tests.support.spies import unsaved_errors

SINGLE = "parallel=single", "parallel.devices=[cpu]"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and process groups")


@pytest.fixture(autouse=True)
def crashes_save_nothing():
    """An error in a step stands for a crash here, after which the last periodic checkpoint is all there is."""
    with unsaved_errors():
        yield


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def results(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.suffix != ".log" and p.name != ".lock"}


def curve(folder, tag):
    """Every point in the files, so that a repeated one shows."""
    events = [e for path in sorted(folder.glob("events.out.*")) for e in LegacyEventFileLoader(str(path)).Load()]
    return sorted((e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag)


def resume(train, run, *overrides, ok=True):
    return train(f"resume={run.folder}", *overrides, folder=run.folder, ok=ok)


def crashed(train, tmp_path, *overrides, **model):
    """Its last checkpoint is of step 6, in the middle of the second epoch, and it has logged step 7."""
    overrides = "trainer.checkpoint_every=3", "trainer.log_every=1", *overrides
    run = train(*job(*overrides, fault="raise", at=8, once=str(tmp_path / "once"), **model), ok=False)
    assert run.status == 1 and "planted" in run.err, run.err
    return run


@pytest.mark.parametrize(
    "layout",
    [
        "parallel=single scheduler=plateau scheduler.patience=0",
        "parallel=single trainer.precision=fp16 trainer.workers=1",
        "parallel=balanced parallel.gpu0_bsz=2",
        "parallel=balanced_gather",
        "parallel=ddp parallel.devices=[cpu,cpu] parallel.gpu0_bsz=3",
        "parallel=ddp parallel.devices=[cpu,cpu] parallel.shard_optimizer=true",
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_resume_in_mid_epoch_gives_the_same_bits_and_one_curve(train, layout):
    settings = *layout.split(), "data.train.noise=0.3", "trainer.checkpoint_every=3", "trainer.log_every=1"
    whole = train(*job(*settings, dropout=0.5, norm=True))
    cut = whole.folder.with_name("cut")
    shutil.copytree(whole.folder, cut)
    for name in "model.pt", "checkpoints/step_00000009.pt", "checkpoints/step_00000012.pt":
        (cut / name).unlink()
    resumed = train(f"resume={cut}", folder=cut)
    assert "Warning" not in resumed.err
    assert_same_state(resumed.weights, whole.weights, 0)
    for key in "status", "steps", "train_loss", "val_loss", "split":
        assert resumed.summary[key] == whole.summary[key]
    assert [step for step, _ in curve(cut, "train/loss")] == list(range(1, 13))
    for tag in "train/loss", "train/lr", "val/loss":
        assert curve(cut, tag) == curve(whole.folder, tag)


def test_a_resume_does_only_the_steps_that_are_left(train, tmp_path):
    run = crashed(train, tmp_path, *SINGLE)
    (tmp_path / "once").unlink()  # an eighth step would fail again
    assert resume(train, run).summary["steps"] == 12


def test_from_ddp_on_three_to_balanced_on_two_equals_single(train, tmp_path):
    whole = train(*job(*SINGLE, "trainer.precision=fp64", norm=True))
    layout = "parallel=ddp", "parallel.split=[8,5,3]", "parallel.shard_optimizer=true"
    run = crashed(train, tmp_path, *layout, "trainer.precision=fp64", norm=True)
    assert checkpoints(run.folder)[-1] == "step_00000006.pt"
    resumed = resume(train, run, "parallel=balanced", "parallel.devices=[cpu,cpu]")
    assert (resumed.summary["strategy"], resumed.summary["split"]) == ("balanced", [8, 8])
    assert_same_state(resumed.weights, whole.weights)


@linux
@pytest.mark.parametrize(
    ("strategy", "fault", "step"), [("single", "term", 6), ("single", "int", 8), ("ddp", "term", 6)]
)
def test_a_signal_saves_the_step_it_came_in(train, tmp_path, strategy, fault, step):
    settings = job(f"parallel={strategy}", "parallel.devices=[cpu,cpu]", dropout=0.5)
    rank = ["+model.rank=1"] * (strategy == "ddp")
    planted = f"+model.fault={fault}", f"+model.at={step}", f"+model.once={tmp_path}/once", *rank
    run = train(*settings, *planted, ok=False)
    assert (run.status, run.summary["status"], run.summary["steps"]) == (130, "interrupted", step)
    assert checkpoints(run.folder) == ["best.pt", f"step_{step:08d}.pt"] and "Traceback" not in run.err
    whole = train(*settings)
    assert_same_state(resume(train, run).weights, whole.weights, 0)
    assert curve(run.folder, "val/loss") == curve(whole.folder, "val/loss")


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, tmp_path, damage):
    run = crashed(train, tmp_path, *SINGLE)
    newest = run.folder / "checkpoints/step_00000006.pt"
    content = bytearray(newest.read_bytes())
    content[content.index(torch.load(newest)["model"]["layers.0.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(content[:1000] if damage == "cut short" else content)
    resumed = resume(train, run)
    assert "step_00000006.pt is damaged" in resumed.err and "from step_00000003.pt" in resumed.err
    assert_same_state(resumed.weights, train(*job(*SINGLE)).weights, 0)


def test_what_does_not_fit_is_refused_and_the_results_stay_whole(train):
    run = train(*job(*SINGLE))

    def refused(overrides, *words):
        before = results(run.folder)
        train(*overrides, folder=run.folder, ok=False).refused(*words)
        assert results(run.folder) == before

    again = f"resume={run.folder}"
    refused(job(*SINGLE), "already holds", again)
    refused([again, "model=mlp", "data=digits"], "tests.support.planted.Net", "step_00000012.pt")
    refused([again, "+model.norm=true"], "another model", "layers.2.weight")
    refused([again, "+model.norm=true", "parallel=ddp", "parallel.devices=[cpu,cpu]"], "another model")
    refused([again, "seed=1"], "seed=0")
    refused([again, "trainer.batch_size=8"], "trainer.batch_size=16")
    refused([again, "optimizer=sgd"], "AdamW")
    refused([f"resume={run.folder.parent}"], "not a run's folder")
    torch.save({"format": 99}, run.folder / "checkpoints/step_00000013.pt")
    refused([again], "step_00000013.pt has format 99")
    for path in run.folder.glob("checkpoints/*"):
        path.write_bytes(b"")
    refused([again], "no usable checkpoint")
    (run.folder / ".hydra/overrides.yaml").write_text("[")
    refused([again], ".hydra cannot be read")


def test_a_finished_run_is_left_alone_unless_it_is_lengthened(train):
    run = train(*job(*SINGLE, "scheduler=none"))
    before = results(run.folder)
    assert "has finished" in resume(train, run).out and results(run.folder) == before
    loss = run.summary["val_loss"]
    (run.folder / "summary.json").write_text("{")
    assert resume(train, run).summary["val_loss"] == loss
    longer = train(*job(*SINGLE, "scheduler=none", "trainer.epochs=4"))
    assert_same_state(resume(train, run, "trainer.epochs=4").weights, longer.weights, 0)


def numpy_cosine(optimizer, T_max):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + np.cos(np.pi * step / T_max)) / 2)


def test_a_schedule_written_with_numpy_resumes(train, tmp_path):
    settings = *SINGLE, "trainer.precision=fp64"
    run = crashed(train, tmp_path, *settings, f"scheduler._target_={__name__}.numpy_cosine")
    assert_same_state(resume(train, run).weights, train(*job(*settings, "scheduler=cosine")).weights)


class Note:
    pass


class Noted(Net):
    def get_extra_state(self):
        return Note()

    def set_extra_state(self, state):
        pass


def test_a_state_that_cannot_be_loaded_safely_is_named_at_once_and_is_not_lost(train):
    run = train(*job(*SINGLE, f"model._target_={__name__}.Noted"))
    assert run.err.count("Warning") == 1 and f"{__name__}.Note," in run.err
    resume(train, run, "trainer.epochs=4", ok=False).refused(f"{__name__}.Note,", "add_safe_globals")
    with torch.serialization.safe_globals([Note]):
        assert resume(train, run, "trainer.epochs=4").summary["steps"] == 16


def test_a_best_checkpoint_that_is_later_than_the_last_is_not_replaced_by_a_worse(train, tmp_path):
    run = train(*job(*SINGLE, "trainer.checkpoint_every=7", fault="raise", at=9), ok=False)
    best = run.folder / "checkpoints/best.pt"
    before = best.read_bytes()
    assert torch.load(best)["step"] == 8 and checkpoints(run.folder)[-1] == "step_00000007.pt"
    resume(train, run, "+model.fault=null", "optimizer.lr=0")  # better than at step 4, worse than at step 8
    assert best.read_bytes() == before


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_a_lost_best_checkpoint_is_written_anew(train, spoil):
    run = train(*job(*SINGLE, "+optimizer.maximize=true"))  # so no later evaluation is better
    spoil(run.folder / "checkpoints/best.pt")
    assert "best.pt is missing or damaged" in resume(train, run, "trainer.epochs=4").err
    assert torch.load(run.folder / "checkpoints/best.pt")["step"] == 16


def test_a_sweep_over_folders_resumes_each_with_its_own_settings(cli, train, tmp_path):
    rates, runs = ("optimizer.lr=0.1", "optimizer.lr=0.01"), []
    for rate in rates:
        runs.append(train(*job(*SINGLE, rate, "trainer.checkpoint_every=3", fault="raise", at=8), ok=False))
    sweep = cli("train", "-m", f"resume={runs[0].folder},{runs[1].folder}", "+model.fault=null")
    assert sweep.status == 0, sweep.err
    for rate, run in zip(rates, runs, strict=True):
        assert_same_state(run.weights, train(*job(*SINGLE, rate)).weights, 0)
    assert resume(train, runs[0], "trainer.epochs=4").summary["steps"] == 16


class SignalledWhileSaving(Net):
    def state_dict(self, *args, **kwargs):
        if self.calls == 12:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().state_dict(*args, **kwargs)


@linux
def test_a_signal_too_late_for_its_job_still_ends_the_sweep(cli, tmp_path):
    settings = job(*SINGLE, f"model._target_={__name__}.SignalledWhileSaving", "seed=0,1", "hydra.sweep.dir=sweep")
    assert cli("train", "-m", *settings).status == 130
    assert [json.loads(path.read_text())["status"] for path in tmp_path.glob("sweep/*/summary.json")] == ["finished"]


def _unread_output():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


@linux
def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    with ChildRun(tmp_path / "run", *job(*SINGLE), before=_unread_output) as run:
        assert run.wait() == 0 and "Traceback" not in run.output, run.output


def test_the_last_few_and_the_best_are_kept(train):
    settings = "trainer.checkpoint_every=2", "trainer.keep_checkpoints=2", "scheduler=none"
    run = train(*job(*SINGLE, *settings, "+optimizer.maximize=true"))  # so the first evaluation is the best
    assert checkpoints(run.folder) == ["best.pt", "step_00000010.pt", "step_00000012.pt"]
    resume(train, run, "trainer.epochs=4")
    assert torch.load(run.folder / "checkpoints/best.pt")["step"] == 4
    assert torch.load(train(*job(*SINGLE)).folder / "checkpoints/best.pt")["step"] == 12


@linux
def test_two_processes_cannot_write_one_folder(train, tmp_path):
    with ChildRun(tmp_path / "run", *job(*SINGLE, fault="sleep", at=5)) as first:
        first.wait_for("checkpoints/best.pt")
        for overrides in job(*SINGLE), [f"resume={first.folder}"]:
            train(*overrides, folder=first.folder, ok=False).refused("Another run is writing")
    assert resume(train, first, "+model.fault=null").summary["status"] == "finished"


def _limit_file_size(size):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@linux
def test_a_full_disk_gives_a_clear_error_and_leaves_the_last_checkpoint(train):
    run = train(*SINGLE, "model=mlp", "trainer.max_steps=2")
    last = run.folder / "checkpoints/step_00000002.pt"
    before, names = last.read_bytes(), checkpoints(run.folder)
    limit = partial(_limit_file_size, len(before) // 2)
    with ChildRun(run.folder, f"resume={run.folder}", "trainer.max_steps=4", before=limit) as full:
        assert full.wait() == 1
    assert "Cannot write" in full.output and "File too large" in full.output and "Traceback" not in full.output
    assert run.summary["status"] == "failed" and last.read_bytes() == before and checkpoints(run.folder) == names
    assert resume(train, run).summary["steps"] == 4


@linux
def test_a_full_disk_that_the_logs_meet_first_gives_the_same_clear_error(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/train.log").symlink_to("/dev/full")
    settings = job(*SINGLE, "trainer.log_every=1", "trainer.epochs=100")
    with ChildRun(tmp_path / "run", *settings, before=partial(_limit_file_size, 30_000)) as full:
        assert full.wait() == 1
    assert "Error: Cannot write the logs" in full.output and "Traceback" not in full.output, full.output
    assert full.output.count("train.log: No space left") == 1


@linux
@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path):
    assert inject(tmp_path, kills=4, seed=0)["in a checkpoint write"] >= 2


# The fixtures were written by the first release. Never rewrite them: a new format gets a new folder.
def test_a_checkpoint_of_format_1_resumes(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "planted", planted)  # the name that the checkpoint stores
    (tmp_path / "old/checkpoints").mkdir(parents=True)
    shutil.copy(FIXTURES / "step_00000006.pt", tmp_path / "old/checkpoints")
    settings = job(*SINGLE, "model._target_=planted.Net", "trainer.precision=fp64", norm=True, fault="raise", at=7)
    run = train(*settings, f"resume={tmp_path}/old", folder=tmp_path / "old")
    assert_same_state(run.weights, torch.load(FIXTURES / "model.pt", weights_only=True), 1e-5)


def test_a_summary_of_format_1_is_compared(cli, tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "old")
    accuracy = json.loads((FIXTURES / "summary.json").read_text())["val_accuracy"]
    shown = cli("compare", tmp_path / "old")
    assert shown.status == 0 and f"{100 * accuracy:.1f}"[:-1] in shown.out and "single" in shown.out


def test_loaded_optimizer_state_counts_for_the_device_that_holds_it(train):
    job = "model=mlp", "parallel.devices=[cpu,cpu]", "scheduler=none", "trainer.check=false"
    first = train(*job, "trainer.max_steps=2")
    peaks = first.summary["peak_bytes"]
    resumed = train(f"resume={first.folder}", "trainer.max_steps=4", folder=first.folder)
    assert resumed.summary["peak_bytes"] == pytest.approx(peaks, rel=0.01)
