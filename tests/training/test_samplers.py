"""`data.sampler`, and the debug presets."""

import json
import re
import shlex
import signal
import sys
from collections import Counter
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from balanced.data.samplers import ByLength, ClassBalanced
from torch.utils.data import default_collate

from balanced.utils.seeding import mix
from tests.support import ROOT, streams
from tests.support.planted import Rows
from tests.support.processes import ChildRun
from tests.support.scenarios import assert_same_state
from tests.support.streams import plain_loop, sgd_job
from tests.training.test_resume import curve, resume
from tests.training.test_streams import DDP, SINGLE, linux, streamed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def sampled(sampler, settings="", **model):
    return sgd_job(f"+data.sampler={{_target_:tests.support.streams.{sampler}}}", *settings.split(), **model)


def weighted_reference():
    rows, epochs = Rows(50), []
    for epoch in range(3):
        torch.manual_seed(mix(0, "sampler", epoch))
        epochs.append([rows[index] for index in list(streams.weighted(rows))])
    return plain_loop(epochs).state_dict()


@pytest.mark.parametrize("layout", [SINGLE, "parallel.gpu0_bsz=2 trainer.workers=2", f"{DDP} parallel.gpu0_bsz=3"])
def test_a_sampled_run_is_a_plain_loop(train, layout):
    run = train(*sampled("weighted,_partial_:true", layout))
    assert_same_state(run.weights, weighted_reference())
    assert (run.summary["steps"], run.summary["train_samples"], run.summary["val_samples"]) == (9, 40, 101)
    assert not run.err


@linux
def test_a_killed_run_resumes_to_the_weights_of_a_plain_loop(train, tmp_path):
    fault = {"fault": "kill", "at": 6, "once": str(tmp_path / "once")}
    settings = sampled("weighted,_partial_:true", f"{SINGLE} trainer.checkpoint_every=2 trainer.check=false", **fault)
    with ChildRun(tmp_path / "killed", *settings) as run:
        assert run.wait() == -signal.SIGKILL, run.output
    assert_same_state(resume(train, run, *DDP.split()).weights, weighted_reference())
    assert "Going on after step 4 of 9." in (run.folder / "train.log").read_text()


def test_a_sampler_that_counts_its_epochs_resumes_exactly(train):
    settings = sampled("Curriculum,_partial_:true", SINGLE)
    resumed = resume(train, train(*settings, "trainer.max_steps=7"), "trainer.max_steps=null")
    assert_same_state(resumed.weights, train(*settings).weights, 0)
    assert not resumed.err


def test_a_resume_notices_another_sampler(train):
    run = train(*sampled("Listed,indices:[1,2,3]", f"{SINGLE} trainer.max_steps=1"))
    resume(train, run, "~data.sampler", ok=False).refused("data.sampler=tests.support.streams.Listed")
    assert "other samples for step 1" in resume(train, run, "data.sampler.indices=[4,5,6]", "trainer.max_steps=2").err


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        ("Listed,indices:[]", "is empty"),
        ("Listed,indices:[3,50]", "gave the index 50, and data.train has 50 samples"),
        ("Listed,indices:[[0,1]]", "single indices, not batches"),
        ("Listed,indices:[0,1],length:3", "has the length 3, and gave 2"),
        ("generator,count:3", "needs __iter__ and __len__"),
        ("weighted", "missing 1 required positional argument: 'dataset'"),
        ("sharded,_partial_:true", "would lose samples"),
    ],
)
def test_a_wrong_sampler_is_refused(train, sampler, words):
    train(*sampled(sampler, SINGLE), ok=False).refused("data.sampler", words)


def test_a_sampler_that_fails_later_loses_no_step(train):
    run = train(*sampled("Listed,indices:[1],then:[-1]", f"{SINGLE} trainer.workers=1"), ok=False)
    run.refused("gave the index -1")
    assert (run.folder / "checkpoints/step_00000001.pt").exists()


def test_a_failed_step_names_the_samples_that_were_drawn(train):
    run = train(*sampled("Listed,indices:[41,7,7]", f"{SINGLE} trainer.check=false", fault="raise"), ok=False)
    assert "the batch of samples 7, 41." in run.err


def test_ranks_that_draw_other_samples_get_a_warning(train):
    run = train(*sampled("own_rank", f"{DDP} trainer.max_steps=1"))
    assert "the first batch of data.train has other samples on rank 1" in (run.folder / "train.log").read_text()


@pytest.mark.parametrize("form", [lambda y: (0.5, torch.tensor(y)), lambda y: {"label": "abc"[y], "x": 0}])
def test_class_balanced_draws_each_class_equally_often(form):
    labels = [0] * 2900 + [2] * 10 + [1] * 90
    torch.manual_seed(0)
    drawn = list(ClassBalanced(list(map(form, labels))))
    counts = Counter(labels[index] for index in drawn)
    assert len(drawn) == 3000 and all(900 < counts[label] < 1100 for label in range(3))
    assert set(range(2900, 3000)) <= set(drawn)


@pytest.mark.parametrize("form", [lambda n: (torch.zeros(n, 2), 1), lambda n: {"ids": [5] * n}, lambda n: ("x" * n, 1)])
def test_by_length_gives_each_sample_once_with_little_padding(form):
    torch.manual_seed(0)
    lengths = torch.randint(1, 100, (1003,))
    sampler = ByLength([form(int(n)) for n in lengths], 8)
    first, second = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(1003)) and first != second
    longest = [int(batch.max()) for batch in lengths[first].split(8)]
    assert 8 * sum(longest) < 1.05 * lengths.sum() and longest[:50] != sorted(longest[:50])
    assert len(list(ByLength([form(1)] * 3, 8))) == 3


def test_the_shipped_samplers_refuse_data_that_does_not_suit_them(train):
    train(*sgd_job("+data/sampler=class_balanced", "data.sampler.field=0"), ok=False).refused("one class for each")
    train(*sgd_job("+data/sampler=by_length", "data.sampler.field=ids"), ok=False).refused("no field 'ids'", "[0, 1]")
    train(*sgd_job("+data/sampler=by_length", "data.sampler.field=1"), ok=False).refused("no sample has a length")


@pytest.mark.parametrize("kind", [None, "endless"])
def test_debug_fast_is_short(train, kind):
    run = train(*(streamed(kind, "debug=fast", val=kind) if kind else sgd_job("debug=fast")))
    assert (run.summary["status"], run.summary["steps"], run.summary["val_samples"]) == ("finished", 5, 32)


@pytest.mark.parametrize("kind", [None, "endless"])
def test_debug_overfit_trains_and_validates_on_the_first_batch(train, kind):
    settings = f"{SINGLE} debug=overfit trainer.epochs=null trainer.max_steps=3"
    run = train(*(streamed(kind, settings) if kind else sgd_job(*settings.split())))
    run = resume(train, run, "trainer.max_steps=6")
    order = torch.randperm(50, generator=torch.Generator().manual_seed(mix(0, "epoch", 0)))
    samples = list(islice(streams.endless(50) if kind else map(Rows(50).__getitem__, order), 16))
    model, (x, y) = plain_loop([samples] * 6), default_collate(samples)
    assert_same_state(run.weights, model.state_dict())
    assert run.summary["val_loss"] == pytest.approx(F.cross_entropy(model(x.double()), y).item(), rel=1e-9)


def test_wrong_debug_settings_are_refused(train):
    train("debug=fast", "+debug.eval_batchs=1", ok=False).refused("Did you mean debug.eval_batches?")
    train("debug=overfit", "debug.overfit_batches=0", ok=False).refused("debug.overfit_batches=0")


def test_the_recipes_of_the_manual(train, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    page = (ROOT / "docs/sampling.md").read_text(encoding="utf-8")
    for path, text in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    for name, count in ("train", 300), ("val", 50):
        rows = [{"x": x.tolist(), "label": int(y)} for x, y in streams.generator(count, seed=count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    commands = [shlex.split(line)[2:] for line in re.findall(r"^balanced train .*", page, re.MULTILINE)]
    small = "model=mlp", "trainer.epochs=1", *SINGLE.split()
    try:
        runs = [train(*c, *(s for s in small if "epochs" not in s or "sampler" in c[0])) for c in commands]
    finally:
        for module in "more_eights", "clouds", "hosted", "pairs":
            sys.modules.pop(module, None)
    assert [run.summary["steps"] for run in runs] == [23, 5, 10, 40, 10, 200]
    assert not any(run.err for run in runs)
    clouds, hosted, overfit = runs[3:]
    assert clouds.summary["val_accuracy"] > 0.9 and hosted.summary["val_samples"] == 50
    assert overfit.summary["val_accuracy"] == 1 and len(curve(overfit.folder, "val/loss")) == 4
