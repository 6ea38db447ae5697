"""Every shipped config composes and takes a training step. A new one is picked up from its folder."""

import math
import sys

import pytest
import yaml

from tests.support import ROOT
from tests.support.data_files import (
    REVIEWS,
    needs_torchvision,
    write_cifar,
    write_encoder,
    write_idx,
    write_images,
    write_reviews,
)
from tests.support.language import write_causal_lm, write_chats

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


def chats(folder):
    files = f"data.path={write_chats(folder / 'a.jsonl')}", f"model.name={write_causal_lm(folder / 'gpt2')}"
    return ["data=chat", "model=causal_lm", "task=causal_lm", *files]


def scored(folder, label_type, label):
    rows = [(text, label(i)) for i, (text, _) in enumerate(REVIEWS)]
    settings = [*table(folder), f"data.label_type={label_type}"]
    write_reviews(folder / "a.tsv", rows)
    return settings


def reversal(folder):
    parts = [f"data.{part}={{_target_:tests.support.language.reversals}}" for part in ("train", "val")]
    (folder / "model").mkdir()
    (folder / "model/t5.yaml").write_text("_target_: tests.support.language.tiny_t5")
    return [f"hydra.searchpath=[file://{folder}]", "model=t5", "~data.train", "~data.val", *(f"+{p}" for p in parts)]


def paired(folder):
    parts = [f"+data.{part}={{_target_:tests.whole_batch.test_training.dataset,rows:9}}" for part in ("train", "val")]
    (folder / "model").mkdir()
    (folder / "model/towers.yaml").write_text("_target_: tests.support.coupled.Towers")
    return [f"hydra.searchpath=[file://{folder}]", "model=towers", "~data.train", "~data.val", *parts]


def torchvision(folder):
    needs_torchvision()
    return ["data=cifar10", *cifar(folder)]


# What an option needs beside it: files, or a model or data that suits it.
COMPANIONS = {
    "data=chat": chats,
    "data=cifar10": cifar,
    "data=fashion_mnist": idx,
    "data=images": lambda folder: [f"data.root={write_images(folder)}"],
    "data=mnist": idx,
    "data=pydoc": lambda folder: ["model=lstm", "model.width=8"],
    "data=table": table,
    "data=text": text,
    "experiment=fashion": idx,
    "experiment=finetune": table,
    "experiment=sft": chats,
    "model=causal_lm": chats,
    "model=encoder": table,
    "model=lstm": lambda folder: ["data=text", text(folder)[0]],
    "model=torchvision": torchvision,
    "model=transformer": lambda folder: ["data=text", text(folder)[0]],
    "task=causal_lm": lambda folder: ["data=text", *text(folder)],
    "task=contrastive": paired,
    "task=multilabel": lambda folder: scored(folder, "list", lambda i: ["a|b", "b", ""][i % 3]),
    "task=regression": lambda folder: scored(folder, "number", lambda i: i / 7),
    "task=seq2seq": reversal,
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
        ("transformers", ["model=causal_lm"], "text"),
        ("transformers", ["experiment=sft", "data.path=a.jsonl"], "text"),
        ("peft", ["model=causal_lm", "model.lora=4"], "lora"),
    ],
)
def test_a_missing_extra_gives_the_install_command(train, tmp_path, monkeypatch, module, overrides, extra):
    write_reviews(tmp_path / "a.tsv")
    write_chats(tmp_path / "a.jsonl")
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "balanced.data.pictures", raising=False)
    train(*overrides, ok=False).refused(f'pip install ".[{extra}]"')
