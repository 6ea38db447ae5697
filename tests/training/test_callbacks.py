"""Users' callbacks, early stopping and the weight average, against a plain loop."""

import sys

import pytest
import torch

from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu, trainer_uses_graphs
from tests.support.processes import ChildRun
from tests.support.research import Meddler, assert_same_weights, calls, job, node, plain_loop
from tests.training.test_resume import curve, resume

DDP = "parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=3"
MEDDLER, DIARY = node("callbacks.meddler", "Meddler"), node("callbacks.diary", "Diary")


@pytest.mark.parametrize(
    "layout",
    [
        "parallel=single",
        "parallel=dp",
        "parallel=balanced_gather parallel.gpu0_bsz=1",
        "parallel=balanced parallel.gpu0_bsz=1 trainer.accumulate=2",
        "parallel=balanced parallel.gpu0_bsz=0",
        "parallel=ddp parallel.devices=[cpu,cpu] parallel.gpu0_bsz=0 parallel.shard_optimizer=true",
    ],
)
def test_edits_reach_every_device_at_the_next_step(train, layout):
    run = train(*job(MEDDLER, *layout.split()))
    assert_same_weights(run.weights, plain_loop(Meddler())[0])
    assert "Warning" not in run.err and "Warning" not in (run.folder / "train.log").read_text().title()
    assert curve(run.folder, "my/step") == [(step, step) for step in range(1, 17)]


def test_edits_on_rank_0_alone_reach_the_other_ranks(train):
    run = train(*job(node("callbacks.meddler", "Meddler", main_only=True), *DDP, "trainer.ema=0.7"))
    evaluations = plain_loop(Meddler(), ema=0.7)[1]
    assert run.summary["val_loss"] == pytest.approx(evaluations[16].loss, abs=1e-9)
    assert_same_weights(run.weights, evaluations[16].weights)


def test_edits_leave_no_stale_graph(train):
    before = RecordedGraph.replays
    with graphs_on_the_cpu(), trainer_uses_graphs():
        run = train(*job(MEDDLER, "trainer.epochs=6", "parallel.recover=false"))
    assert RecordedGraph.replays > before
    assert_same_weights(run.weights, plain_loop(Meddler(), steps=24)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["parallel=balanced parallel.graphs=true", "parallel=ddp"])
def test_edits_and_the_average_on_a_gpu(train, layout):
    run = train(*job(MEDDLER, "trainer.epochs=6", "trainer.ema=0.7", "parallel.devices=[0,0]", *layout.split()))
    assert_same_weights(run.weights, plain_loop(Meddler(), steps=24, ema=0.7)[1][24].weights)


def test_a_callback_draws_the_same_under_any_strategy(train):
    noise = node("callbacks.noise", "Noise")
    single = train(*job(noise, "parallel=single")).weights
    assert_same_weights(train(*job(noise, *DDP)).weights, single)
    assert not torch.allclose(single["head.weight"], plain_loop()[0]["head.weight"], atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and process groups")
@pytest.mark.parametrize(("first", "then"), [(DDP, ["parallel=balanced"]), (["parallel.devices=[cpu,cpu]"], DDP)])
def test_a_killed_run_resumes_with_its_edits_states_and_average(train, tmp_path, first, then):
    killer = node("callbacks.killer", "Does", what="kill", at=13, once=str(tmp_path / "once"))
    settings = job(MEDDLER, killer, "trainer.checkpoint_every=11", "trainer.ema=0.7", *first)
    with ChildRun(folder := tmp_path / "killed", *settings) as child:
        assert child.wait() == -9, child.output
    run = train(f"resume={folder}", *then, folder=folder)
    assert_same_weights(run.weights, plain_loop(Meddler(), ema=0.7)[1][16].weights)
    assert curve(folder, "my/step") == [(step, step) for step in range(1, 17)]


def test_hooks_come_in_order_on_every_rank_and_one_rank_stops_all(train):
    stop = node("callbacks.stopper", "Does", what="stop", at=5, other_rank=True)
    run = train(*job(DIARY, stop, *DDP, "trainer.log_every=3"))
    metrics, both = ["accuracy", "loss"], ["train/loss", "val/loss"]
    assert calls(run.folder) == [
        *(["start", 0, 0, 16], ["step", 1, 0, 16], ["step", 2, 0, 16], ["step", 3, 0, 16]),
        *(["log", 3, 0, 16, ["train/loss"]], ["step", 4, 1, 16], ["evaluation", 4, 1, 16, metrics]),
        *(["log", 4, 1, 16, both], ["step", 5, 1, 16], ["evaluation", 5, 1, 16, metrics], ["log", 5, 1, 16, both]),
        ["end", 5, 1, 16, True],
    ]
    assert calls(run.folder, "other") == calls(run.folder)
    assert (run.summary["status"], run.summary["stopped_by"]) == ("finished", "callbacks.stopper")
    assert curve(run.folder, "my/last") == [(5, 7.0)]
    assert_same_weights(run.weights, plain_loop(steps=5)[0])


@pytest.mark.parametrize(("hook", "step"), [("on_start", 0), ("on_step", 6), ("on_log", 10), ("on_evaluation", 8)])
def test_a_stopped_run_is_evaluated_and_a_resume_asks_for_more(train, hook, step):
    run = train(*job(node("callbacks.stopper", "Does", what="stop", hook=hook, at=step)))
    assert run.summary["steps"] == step and "Stopped early by callbacks.stopper" in run.out
    if step:
        assert run.summary["val_loss"] == pytest.approx(plain_loop(steps=step)[1][step].loss)
        run = resume(train, run)
        assert run.summary["stopped_by"] is None
        assert_same_weights(run.weights, plain_loop()[0])


@pytest.mark.parametrize(
    ("hook", "step", "layout"),
    [("on_step", 5, DDP), ("on_step", 8, []), ("on_evaluation", 8, []), ("on_log", 10, []), ("on_end", 16, [])],
)
def test_an_exception_names_its_callback_and_loses_nothing(train, tmp_path, hook, step, layout):
    faulty = node("callbacks.faulty", "Does", what="raise", hook=hook, at=step, once=str(tmp_path / "once"))
    run = train(*job(faulty, MEDDLER, *layout), ok=False)
    error = run.summary["error"]
    assert run.status == 1 and run.summary["status"] == "failed"
    assert f"callbacks.faulty failed in {hook} at step {step}" in error and "KeyError: 'planted'" in error
    assert (run.folder / "checkpoints" / f"step_{step:08d}.pt").exists()
    if not layout:  # where a call went through on one rank alone, rank 0's counts
        assert_same_weights(resume(train, run).weights, plain_loop(Meddler())[0])


def test_a_resume_from_the_best_checkpoint_makes_the_calls_that_followed_it(train):
    run = train(*job(MEDDLER, "trainer.max_steps=8"))
    best = torch.load(run.folder / "checkpoints" / "best.pt", weights_only=True)
    assert_same_weights(best["model"], plain_loop(Meddler())[1][best["step"]].weights)
    (run.folder / "checkpoints" / "step_00000008.pt").unlink()
    assert_same_weights(resume(train, run, "trainer.max_steps=16").weights, plain_loop(Meddler())[0])


@pytest.mark.parametrize(
    ("what", "words"), [("new_head", "replaced a parameter"), ("freeze_all", "froze every"), ("log_text", "one number")]
)
def test_what_cannot_work_is_named(train, what, words):
    run = train(*job(node("callbacks.mine", "Does", what=what, at=2)), ok=False)
    assert run.status == 1 and "callbacks.mine" in run.err and words in run.err


def test_a_model_left_in_evaluation_mode_is_said_once(train):
    assert train(*job(node("callbacks.mine", "Does", what="eval"))).err.count("callbacks.mine left the model in") == 1


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (node("callbacks.mine", "Penalised"), ["callbacks.mine", "never be called", "on_step"]),
        ("+callbacks.mine=3", ["callbacks.mine=3", "_target_"]),
        ("+callbacks._target_=a.B", ["callbacks=", "+callbacks.NAME._target_"]),
        ("trainer.ema=1", ["trainer.ema=1", "0.999"]),
        ("trainer.patience=0", ["trainer.patience=0"]),
    ],
)
def test_bad_settings_are_refused(train, setting, words):
    train(*job(setting), ok=False).refused(*words)


@pytest.mark.parametrize("layout", [["parallel=single"], ["parallel.gpu0_bsz=1"], ["parallel=balanced_gather"]])
def test_the_average_is_torchs_and_is_what_is_evaluated_and_saved(train, cli, layout):
    run = train(*job("trainer.ema=0.8", *layout, norm=True))
    weights, evaluations = plain_loop(ema=0.8, norm=True)
    assert_same_weights(run.weights, weights)
    assert curve(run.folder, "val/loss") == [(step, pytest.approx(each.loss)) for step, each in evaluations.items()]
    last = torch.load(run.folder / "checkpoints" / "step_00000016.pt", weights_only=True)
    assert_same_weights(last["model"], plain_loop(norm=True)[0])
    assert f"{min(each.loss for each in evaluations.values()):.4f}" in cli("eval", run.folder).out


def stopping_step(evaluations, patience):
    best, waited = -1, 0
    for step, each in evaluations.items():
        best, waited = max(best, each.accuracy), 0 if each.accuracy > best else waited + 1
        if waited == patience:
            return step
    raise AssertionError("the reference never stops")


def test_the_evaluation_after_a_stop_costs_no_patience(train, tmp_path):
    last = stopping_step(plain_loop(steps=60, eval_every=2)[1], 3)
    settings = "trainer.epochs=15", "trainer.eval_every=2", "trainer.patience=3", "trainer.monitor=accuracy"
    run = train(*job(node("callbacks.stop", "Does", what="stop", at=last - 3, once=str(tmp_path / "once")), *settings))
    assert run.summary["steps"] == last - 3
    assert resume(train, run, "~callbacks.stop").summary["steps"] == last


def test_a_state_that_no_checkpoint_can_hold_is_named_and_blocks_nothing(train, cli):
    run = train(*job(node("callbacks.window", "Window"), "trainer.epochs=2"))
    assert "callbacks.window.state_dict() holds objects" in (run.folder / "train.log").read_text()
    assert f"{run.summary['monitor_best']:.4f}" in cli("eval", run.folder).out
    assert_same_weights(resume(train, run, "trainer.epochs=4").weights, plain_loop()[0])


@pytest.mark.parametrize("layout", [[], DDP])
def test_early_stopping_counts_across_a_resume(train, tmp_path, layout):
    evaluations = plain_loop(steps=60, eval_every=2)[1]
    last = stopping_step(evaluations, 3)
    settings = "trainer.epochs=15", "trainer.eval_every=2", "trainer.patience=3", "trainer.monitor=accuracy"
    faulty = node("callbacks.faulty", "Does", what="raise", at=last - 1, once=str(tmp_path / "once"))
    run = resume(train, train(*job(faulty, *settings, *layout), ok=False))
    assert (run.summary["steps"], run.summary["stopped_by"]) == (last, "trainer.patience")
    best = torch.load(run.folder / "checkpoints" / "best.pt", weights_only=True)
    assert best["step"] == run.summary["monitor_best_step"] == last - 6
    assert_same_weights(best["model"], evaluations[last - 6].weights)
    if not layout:
        assert resume(train, run).summary["steps"] == last
        assert resume(train, run, "trainer.patience=4").summary["steps"] == stopping_step(evaluations, 4)
