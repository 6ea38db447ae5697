"""Every shipped config composes and takes a training step. A new one is picked up from its folder."""

import math
import sys

import pytest
import yaml

from tests.support import ROOT
from tests.support.data_files import (
    needs_torchvision,
    write_cifar,
    write_encoder,
    write_idx,
    write_images,
    write_reviews,
)

CONF = ROOT / "conf"
DEFAULTS = yaml.safe_load((CONF / "config.yaml").read_bytes())["defaults"]
GROUPS = {group for entry in DEFAULTS if isinstance(entry, dict) for group in entry}
OPTIONS = sorted(f"{'+' * (p.parent.name not in GROUPS)}{p.parent.name}={p.stem}" for p in CONF.glob("*/*.yaml"))


def idx(folder):
    write_idx(folder)
    return [f"data.root={folder}"]


def cifar(folder):
    write_cifar(folder)
    return [f"data.root={folder}"]


def text(folder):
    (folder / "a.txt").write_text("one two three four five six seven\n" * 100)
    return [f"data.path={folder}", "model=lstm"]


def table(folder):
    reviews = write_reviews(folder / "a.tsv")
    return ["data=table", "model=encoder", f"data.path={reviews}", f"model.name={write_encoder(folder / 'bert')}"]


def torchvision(folder):
    needs_torchvision()
    return ["data=cifar10", *cifar(folder)]


# What an option needs beside it: files, or a model or data that suits it.
COMPANIONS = {
    "data=cifar10": cifar,
    "data=fashion_mnist": idx,
    "data=images": lambda folder: [f"data.root={write_images(folder)}"],
    "data=mnist": idx,
    "data=pydoc": lambda folder: ["model=lstm", "model.width=8"],
    "data=table": table,
    "data=text": text,
    "experiment=fashion": idx,
    "experiment=finetune": table,
    "model=encoder": table,
    "model=lstm": lambda folder: ["data=text", text(folder)[0]],
    "model=torchvision": torchvision,
    "model=transformer": lambda folder: ["data=text", text(folder)[0]],
}


@pytest.mark.parametrize("option", OPTIONS)
def test_it_takes_a_step(train, tmp_path, option):
    (folder := tmp_path / "files").mkdir()
    overrides = dict.fromkeys([option, *COMPANIONS.get(option, lambda folder: [])(folder)])
    if option == "parallel=ddp":
        overrides["parallel.devices=[cpu,cpu]"] = None
    if option == "+variant=one_device":
        overrides["parallel.devices=[cpu]"] = None
    # hydra.mode: a preset may be a sweep, and one job of it is enough here.
    summary = train(*overrides, "trainer.max_steps=1", "hydra.mode=RUN").summary
    assert (summary["status"], summary["steps"]) == ("finished", 1)
    assert math.isfinite(summary["train_loss"]) and summary["val_samples"] > 0


def test_the_accuracy_sweep_names_each_folder_after_its_variant(cli, tmp_path):
    short = "seed=0", "model=mlp", "trainer.max_steps=1", "parallel.devices=[cpu,cpu]", "hydra.sweep.dir=sweep"
    assert cli("train", "experiment=accuracy", "+variant=both_habits", *short).status == 0
    assert (tmp_path / "sweep/0_balanced_gpu0-1_both_habits/summary.json").exists()


@pytest.mark.parametrize(
    ("module", "overrides", "extra"),
    [
        ("PIL", ["data=images", "data.root=."], "vision"),
        ("torchvision", ["model=torchvision"], "vision"),
        ("transformers", ["model=encoder"], "text"),
        ("transformers", ["experiment=finetune", "data.path=a.tsv"], "text"),
    ],
)
def test_a_missing_extra_gives_the_install_command(train, tmp_path, monkeypatch, module, overrides, extra):
    write_reviews(tmp_path / "a.tsv")
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "balanced.data.pictures", raising=False)
    train(*overrides, ok=False).refused(f'pip install ".[{extra}]"')
