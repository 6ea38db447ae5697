"""Iterable datasets train as a plain loop over them does, under any layout and after a resume."""

import json
import multiprocessing
import signal
import sys
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.support import streams
from tests.support.processes import ChildRun, until
from tests.support.scenarios import assert_same_state
from tests.support.streams import plain_loop, sgd_job
from tests.training.test_resume import curve, resume

SINGLE = "parallel=single parallel.devices=[cpu]"
DDP = "parallel=ddp parallel.devices=[cpu,cpu]"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and process groups")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def streamed(kind, settings="", val=None, **model):
    """50 samples in batches of 16, for three epochs."""
    parts = {"train": kind, "val": val or "generator"}
    targets = [f"data.{part}._target_=tests.support.streams.{name}" for part, name in parts.items()]
    return sgd_job(*targets, *settings.split(), **model)


def reference(kind, count=50, epochs=3):
    return plain_loop([getattr(streams, kind)(count)] * epochs)


@pytest.mark.parametrize(
    ("kind", "layout", "count"),
    [
        ("Plain", SINGLE, 50),
        ("Plain", f"{SINGLE} trainer.workers=2", 48),
        ("Stateful", "parallel=balanced parallel.gpu0_bsz=2 trainer.accumulate=2", 48),
        ("Plain", "parallel=balanced parallel.gpu0_bsz=auto parallel.memory_limit=1GiB", 5),
        ("Stateful", f"{DDP} parallel.gpu0_bsz=3", 49),
        ("Plain", f"{DDP} parallel.split=[16,0] trainer.workers=1", 50),
    ],
)
def test_a_stream_trains_and_validates_as_a_plain_loop(train, kind, layout, count):
    others = set(multiprocessing.active_children())  # joblib keeps its workers after a test
    run, model = train(*streamed(kind, f"{layout} data.train.count={count}", val=kind)), reference(kind, count)
    assert_same_state(run.weights, model.state_dict())
    x, y = default_collate(list(streams.generator(101, seed=1)))
    assert run.summary["val_loss"] == pytest.approx(F.cross_entropy(model(x.double()), y).item(), rel=1e-9)
    steps = -(-count // 16)
    assert [step for step, _ in curve(run.folder, "val/loss")] == [steps, 2 * steps, 3 * steps]
    assert (run.summary["val_samples"], run.summary["train_samples"], run.err) == (101, None, "")
    assert set(multiprocessing.active_children()) <= others


@linux
@pytest.mark.parametrize(
    ("kind", "before", "after", "at"),
    [
        ("Stateful", SINGLE, "parallel=balanced parallel.devices=[cpu,cpu] trainer.workers=1", 8),
        ("Plain", "parallel=balanced parallel.devices=[cpu,cpu,cpu] trainer.workers=2", f"{DDP} trainer.workers=0", 8),
        ("Stateful", f"{DDP} parallel.gpu0_bsz=3", "", 11),
    ],
)
def test_a_killed_run_resumes_to_the_weights_of_a_plain_loop(train, tmp_path, kind, before, after, at):
    fault = {"fault": "kill", "at": at, "once": str(tmp_path / "once")}
    settings = streamed(kind, f"{before} trainer.checkpoint_every=3 trainer.check=false", **fault)
    with ChildRun(tmp_path / "killed", *settings) as run:
        assert run.wait() in (-signal.SIGKILL, 1), run.output
        until(lambda: not run.members())
    (tmp_path / "reads").write_text("")
    resumed = resume(train, run, *after.split())
    reads = set(map(int, (tmp_path / "reads").read_text().split()))
    assert_same_state(resumed.weights, reference(kind).state_dict())
    assert f"Going on after step {(at - 1) // 3 * 3}." in (run.folder / "train.log").read_text()
    assert ("Skipping ahead" in (run.folder / "train.log").read_text()) == (kind == "Plain")
    if kind == "Stateful":  # the first batch, for the checks, and all from the checkpoint's last batch on
        assert reads == {*range(16), *range({8: 66, 11: 100}[at], 150)}


@pytest.mark.parametrize("kind", ["Plain", "Stateful", "generator"])
def test_random_samples_are_the_same_after_a_stop_at_any_step(train, kind):
    settings = streamed(kind, f"{SINGLE} data.train.noise=0.3 data.train.count=32 trainer.check=false")
    whole, run = train(*settings), train(*settings, "trainer.max_steps=1")
    for steps in 2, 3, 4, "null":
        run = resume(train, run, f"trainer.max_steps={steps}")
        assert not run.err
    assert_same_state(run.weights, whole.weights, 0)
    assert (run.summary["steps"], run.summary["train_loss"]) == (6, whole.summary["train_loss"])


@pytest.mark.parametrize(("buffer", "layout"), [(0, SINGLE), (20, "parallel=balanced trainer.workers=2")])
def test_a_hugging_face_stream_loses_no_sample_in_a_resume(train, buffer, layout):
    pytest.importorskip("datasets")
    stream = streams.hugging_face(50, buffer=buffer)
    collate = "+data.collate={_target_:tests.support.streams.popping,_partial_:true}"
    settings = streamed("hugging_face", f"{layout} +data.train.buffer={buffer} {collate}", val="hugging_face")
    run = resume(train, train(*settings, "trainer.max_steps=6"), "trainer.max_steps=null")
    expected = plain_loop((stream.set_epoch(epoch) or stream for epoch in range(3)), streams.popping)
    assert_same_state(run.weights, expected.state_dict())
    assert ("shuffle buffer" in run.out) == ("reading 16 samples again" in run.out) == bool(buffer)
    assert run.summary["val_samples"] == 101


def test_an_endless_stream_runs_for_max_steps(train):
    run = train(*streamed("endless", "trainer.max_steps=7 trainer.eval_every=3"))
    assert_same_state(run.weights, plain_loop([islice(streams.endless(50), 7 * 16)]).state_dict())
    assert [step for step, _ in curve(run.folder, "val/loss")] == [3, 6, 7]


def test_a_schedule_needs_the_length_from_somewhere(train):
    train(*streamed("Plain", "scheduler=cosine"), ok=False).refused("trainer.max_steps", "stream")
    sized = train(*streamed("Sized", "scheduler=cosine +data.train.length=50"))
    limited = train(*streamed("Plain", "scheduler=cosine trainer.max_steps=12"))
    assert_same_state(sized.weights, limited.weights, 0)
    assert (sized.summary["train_samples"], sized.err, limited.err) == (50, "", "")


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("Sized", "+data.train.length=20 scheduler=onecycle", "has the length 20, and gave 50 samples"),
        ("Plain", "trainer.max_steps=99", "ends after 12 steps with trainer.epochs=3, before trainer.max_steps=99"),
        ("unseeded", "", "starts with other samples each time"),
        ("Stateful", "+data.train.arrays=true", "a resume will skip ahead"),
        ("by_rank", DDP, "The ranks disagree on the data"),
    ],
)
def test_a_stream_that_is_not_as_it_seems_gets_a_warning(train, kind, settings, words):
    run = train(*streamed(kind, settings))
    assert run.summary["steps"] == 12 and (run.folder / "train.log").read_text().count(words) == 1
    torch.load(run.folder / "checkpoints/step_00000012.pt", weights_only=True)


def test_ranks_that_run_out_of_memory_go_on_with_the_same_samples(train):
    settings = f"{DDP} trainer.workers=1 model._target_=tests.support.planted.ShortOfMemory +model.most=[3,99]"
    run = train(*streamed("Plain", f"{settings} trainer.check=false"))
    assert run.summary["accumulate"] > 1 and "Skipping" not in (run.folder / "train.log").read_text()
    assert_same_state(run.weights, reference("Plain").state_dict())


@pytest.mark.parametrize(
    ("fault", "layout", "words"),
    [
        ("planted", SINGLE, "data.train: sample 37 cannot be loaded (KeyError: 'planted')"),
        ("planted", f"{DDP} trainer.workers=1", "data.train: sample 37 cannot be loaded (KeyError: 'planted')"),
        ("shape", SINGLE, "data.train: sample 37 cannot be collated"),
        pytest.param("kill", "trainer.workers=1", "the process that reads the stream died", marks=linux),
    ],
)
def test_a_bad_sample_is_named_and_the_run_goes_on_once_it_is_mended(train, tmp_path, fault, layout, words):
    run = train(*streamed("Plain", f"{layout} +data.train.bad=37 +data.train.fault={fault}"), ok=False)
    run.refused(words)
    assert run.summary["steps"] == 2 or fault == "kill"
    (tmp_path / "mended").touch()
    assert_same_state(resume(train, run).weights, reference("Plain").state_dict())


@pytest.mark.parametrize("part", ["train", "val"])
def test_a_loss_that_is_not_finite_names_its_samples(train, part):
    settings = f"{SINGLE} data.{part}.count=50 +data.{part}.bad=49 +data.{part}.fault=spoilt"
    train(*streamed("Plain", settings, val="Plain"), ok=False).refused("not finite", f"data.{part}'s samples 48, 49.")


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("generator", "data.train.count=0", "is empty"),
        ("Plain", "+data.train.bad=0", "sample 0 cannot be loaded"),
        ("Plain", "+data/sampler=by_length", "data.sampler needs indices"),
        ("batches", "", "is a DataLoader of batches"),
    ],
)
def test_refusals(train, kind, settings, words):
    train(*streamed(kind, settings), ok=False).refused(words)


def test_a_resume_notices_other_data(train):
    run = train(*streamed("generator", f"{SINGLE} trainer.max_steps=3"))
    resume(train, run, "data.train._target_=tests.support.planted.Rows", ok=False).refused("data.train=a stream")
    other = resume(train, run, "+data.train.seed=5", "trainer.max_steps=4")
    assert "The data has changed" in other.err and "other samples for step 3" in other.err
    shorter = resume(train, run, "data.train.count=20", "trainer.max_steps=5", ok=False)
    shorter.refused("data.train has changed", "init_from")


def test_the_other_commands_take_streams(train, cli, tmp_path):
    settings = streamed("Plain", "parallel.devices=[cpu,cpu]")
    assert "OK:" in cli("check", *settings).out
    assert "longest of its first 50 samples" in cli("plan", *settings, "parallel.memory_limit=1GiB").out
    run, test = train(*settings), "+data.test={_target_:tests.support.streams.generator,count:33,seed:2}"
    assert cli("eval", run.folder, test).status == 0
    assert json.loads((run.folder / "eval.json").read_text())["samples"] == 33
    assert cli("predict", run.folder, "--out", "out.jsonl", test, "trainer.workers=1").status == 0
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["target"] for line in lines] == [int(y) for _, y in streams.generator(33, seed=2)]
    assert cli("compare", run.folder).status == 0
