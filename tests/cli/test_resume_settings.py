"""A resume goes on with the run's stored settings, and names data that has changed."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from tests.support import ROOT
from tests.support.scenarios import assert_same_state

MODULE = """
import os
import random
from pathlib import Path

import torch


class Lines(torch.utils.data.Dataset):
    def __init__(self, path, noise=0.0, jitter=0.0):
        self.numbers, self.noise, self.jitter = [int(n) for n in Path(path).read_text().split()], noise, jitter

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        n = self.numbers[index]
        extra = self.noise * torch.randn(2) + self.jitter * random.SystemRandom().random()
        return torch.tensor([n % 5, n % 3]) + extra, n % 2


class Fatal(torch.nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + self.training
        if self.calls == 4 and Path("my").exists():
            os.rename("my", "gone")
            os._exit(1)
        return super().forward(x)
"""
LINES = {"_target_": "resumed_parts.Lines", "path": "${..path}"}
FILES = {
    "model/mine": {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 2},
    "data/mine": {"name": "a", "path": "${oc.env:TEXTS}/${.name}.txt", "train": LINES, "val": dict(LINES)},
    "task/mine": {"_target_": "balanced.training.tasks.Classification", "label_smoothing": "${oc.decode:${oc.env:S}}"},
}
FIRST = "--config-dir=my", "model=mine", "data=mine", "task=mine", "trainer.batch_size=8", "trainer.epochs=1"
SINGLE = "parallel=single", "parallel.devices=[cpu]"


def write(path, content, header=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else header + yaml.safe_dump(content))


def numbers(start=0, count=24):
    return " ".join(map(str, range(start, start + count)))


def settings(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text())


@pytest.fixture
def project(train, tmp_path, monkeypatch):
    """A user's folder, in which the commands are given until `leave` is called."""
    root = tmp_path / "project"
    write(root / "resumed_parts.py", MODULE)
    write(root / "texts/a.txt", numbers())
    for name, node in FILES.items():
        write(root / f"my/{name}.yaml", node)
    monkeypatch.chdir(root)
    monkeypatch.setenv("TEXTS", "texts")
    monkeypatch.setenv("S", "0.25")

    def leave(to=tmp_path / "elsewhere"):
        to.mkdir(exist_ok=True)
        monkeypatch.chdir(to)
        monkeypatch.delenv("TEXTS")
        monkeypatch.setenv("S", "0.5")
        sys.modules.pop("resumed_parts", None)

    yield SimpleNamespace(
        root=root,
        leave=leave,
        start=lambda *more, name="run", layout=SINGLE: train(*FIRST, *layout, *more, folder=root / name),
        resume=lambda run, *more, ok=True: train(*more, f"resume={run.folder}", folder=run.folder, ok=ok),
    )
    sys.modules.pop("resumed_parts", None)


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_files_variables_and_the_working_folder_change_nothing(project, change):
    more = "scheduler=none", "+data.train.noise=0.3"
    whole, run = project.start(*more, "trainer.epochs=3", name="whole"), project.start(*more)
    shutil.rmtree(project.root / "my")
    if change == "edited":
        for name in FILES:
            write(project.root / f"my/{name}.yaml", "a: [")
    project.leave()
    write(Path("texts/a.txt"), numbers(1))
    write(Path("resumed_parts.py"), "raise SystemExit('not the module of this run')")
    for epochs in 2, 3:  # the second reads what the first has stored
        assert "Warning" not in project.resume(run, f"trainer.epochs={epochs}").err
    assert settings(run) == settings(whole) and Path.cwd().name == "elsewhere"
    assert_same_state(run.weights, whole.weights, 0)


def test_the_first_command_typed_again_keeps_the_stored_parts(project):
    run = project.start("~optimizer.weight_decay")
    before = settings(run)
    write(project.root / "my/task/mine.yaml", FILES["task/mine"] | {"label_smoothing": 0.9})
    project.resume(run, *FIRST[:-1], *SINGLE, "~optimizer.weight_decay", "trainer.epochs=2")
    assert settings(run) == before | {"trainer": before["trainer"] | {"epochs": 2}}


def test_an_override_reaches_the_keys_that_refer_to_it(project):
    run = project.start("scheduler=onecycle")
    (project.root / "texts/a.txt").rename(project.root / "texts/b.txt")
    project.leave()
    assert "data." not in project.resume(run, "data.name=b", "optimizer.lr=0.5", "trainer.epochs=2").err
    assert (settings(run)["data"]["val"]["path"], settings(run)["scheduler"]["max_lr"]) == ("texts/b.txt", 0.5)
    shutil.move(project.root / "texts/b.txt", "moved.txt")  # a path is meant from where it is typed
    assert "data." not in project.resume(run, "data.path=moved.txt", "trainer.epochs=3").err
    assert settings(run)["data"]["train"]["path"] == str(Path("moved.txt").absolute())
    assert "data.pth has no effect" in project.resume(run, "+data.pth=x").err
    project.resume(run, "trainer.epoch=4", ok=False).refused("Did you mean trainer.epochs?")
    refusal = project.resume(run, "scheduler=steps", ok=False)
    refusal.refused("use one of cosine, none")


def test_groups_are_swapped_and_the_rest_stays(project):
    write(project.root / "my/task/other.yaml", {"_target_": "balanced.training.tasks.Classification"})
    longer = {"defaults": [{"override /optimizer": "adamw"}], "trainer": {"epochs": 9, "max_steps": 8, "log_every": 7}}
    write(project.root / "my/experiment/longer.yaml", longer, "# @package _global_\n")
    layout = "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=2"
    run = project.start("scheduler=onecycle", "scheduler.pct_start=0.5", "optimizer=sgd", layout=layout)
    (project.root / "my/model/mine.yaml").unlink()
    project.leave()
    project.resume(run, "scheduler=none", "task=other", "parallel=balanced_gather", "trainer.epochs=2")
    assert (run.summary["strategy"], run.summary["split"], settings(run)["scheduler"]) == (
        "balanced_gather",
        [2, 6],
        {},
    )
    assert "label_smoothing" not in settings(run)["task"]
    project.resume(run, "experiment=longer", "trainer.epochs=3", "parallel.split=[3,5]")
    assert (run.summary["steps"], run.summary["split"]) == (8, [3, 5])
    # What was typed stays above an experiment, as in a new run.
    assert (settings(run)["optimizer"]["_target_"], settings(run)["trainer"]["batch_size"]) == ("torch.optim.SGD", 8)
    choices = yaml.safe_load((run.folder / ".hydra/hydra.yaml").read_text())["hydra"]["runtime"]["choices"]
    assert [choices[group] for group in ("model", "task", "optimizer")] == ["mine", "other", "sgd"]


def test_a_group_within_a_group_is_swapped(project):
    write(project.root / "my/data/mine.yaml", FILES["data/mine"] | {"defaults": [{"train": "noisy"}, "_self_"]})
    write(project.root / "my/data/train/noisy.yaml", LINES | {"noise": 0.5})
    write(project.root / "my/data/train/plain.yaml", LINES)
    run = project.start()
    project.resume(run, "data/train=plain", "~scheduler", "trainer.epochs=2")
    assert (settings(run)["data"]["train"], settings(run)["scheduler"]) == (LINES | {"path": "texts/a.txt"}, {})


def test_a_copied_project_uses_its_own_files(project, tmp_path):
    run = project.start()
    shutil.copytree(project.root, tmp_path / "copy")
    write(project.root / "resumed_parts.py", "raise SystemExit('not the module of the copy')")
    project.leave()
    run.folder = tmp_path / "copy/run"
    assert project.resume(run, "trainer.epochs=2").summary["steps"] == 6


def test_a_folder_without_hydras_files_goes_on_from_its_config(project):
    run = project.start("+model.bias=false")
    shutil.rmtree(run.folder / ".hydra")
    assert project.resume(run, "trainer.epochs=2").summary["steps"] == 6
    (run.folder / "config.yaml").write_text("model: [")
    project.resume(run, ok=False).refused("config.yaml cannot be read")


def test_a_sweep_over_folders_takes_overrides_of_their_own_keys(project, cli):
    runs = [project.start(f"task.label_smoothing={amount}", name=f"run{amount}") for amount in (0.1, 0.2)]
    shutil.rmtree(project.root / "my")
    (project.root / "texts/a.txt").rename(project.root / "texts/b.txt")
    project.leave()
    folders = ",".join(f"../project/{run.folder.name}" for run in runs)
    sweep = cli("train", "-m", f"resume={folders}", "data.name=b", "scheduler=none", "trainer.epochs=2")
    assert sweep.status == 0, sweep.err
    assert [(settings(run)["task"]["label_smoothing"], run.summary["steps"]) for run in runs] == [(0.1, 6), (0.2, 6)]


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's restarts")
@pytest.mark.slow
def test_a_worker_that_torchrun_restarts_needs_no_yaml_file(project):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=1", "--max-restarts=1", "--rdzv-backend=c10d"
    where = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(ROOT / "train.py")
    more = "parallel=ddp", "parallel.devices=[cpu]", "model._target_=resumed_parts.Fatal", "trainer.check=false"
    arguments = *FIRST[:-1], *more, "trainer.epochs=2", "trainer.checkpoint_every=2", "hydra.run.dir=run"
    done = subprocess.run([sys.executable, *torchrun, *where, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and Path("gone").exists(), done.stderr
    assert torch.load("run/checkpoints/step_00000006.pt")["step"] == 6


@pytest.mark.parametrize("more", ["+data.train.noise=0.3 trainer.workers=1", "+data.train.jitter=0.3"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_changed_data_is_named_and_random_augmentation_is_not(project, more):
    run = project.start(*more.split(), "scheduler=none")
    assert "Warning" not in project.resume(run, "trainer.epochs=2", "trainer.precision=fp64").err
    write(project.root / "texts/a.txt", numbers().replace(" 13 ", " 14 "))
    said = project.resume(run, "trainer.epochs=3").err
    assert said.count("data.train is not the same") == said.count("data.val is not the same") == 1
    assert "Warning" not in project.resume(run, "trainer.epochs=4").err


def test_a_validation_set_of_another_length_is_named(project):
    run = project.start()
    write(project.root / "texts/b.txt", numbers(count=30))
    said = project.resume(run, "data.val.path=texts/b.txt", "trainer.epochs=2").err
    assert "data.val is not the same (it had 24 samples and has 30)" in said and "data.train" not in said


def test_when_the_fingerprint_is_taken_changes_no_result(project):
    runs = [project.start("+data.train.noise=1", f"trainer.checkpoint_every={n}", name=f"run{n}") for n in (1, 99)]
    assert_same_state(runs[0].weights, runs[1].weights, 0)
