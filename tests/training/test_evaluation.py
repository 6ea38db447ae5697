"""Evaluation during a run and after it, against scikit-learn and a plain loop."""

import json
import shutil

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from tests.support import FIXTURES
from tests.support.research import (
    TEST,
    VAL,
    Net,
    Penalised,
    assert_same_weights,
    dataset,
    job,
    metrics_of,
    node,
    plain_loop,
    tensors,
)
from tests.training.test_resume import curve, resume

DDP = "parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=3"
F1 = "+metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:3,average:macro}"
AUROC = "+metrics.auroc={_target_:torchmetrics.AUROC,task:multiclass,num_classes:3}"


def model_of(weights, **settings):
    (model := Net(**settings).double()).load_state_dict(weights)
    return model.eval()


def probabilities(weights, part=VAL, classes=3):
    x, y = tensors(part, classes)
    return model_of(weights, classes=classes)(x).softmax(1).detach(), y


def checkpoint(run, name="best.pt"):
    return torch.load(run.folder / "checkpoints" / name, weights_only=True)


@pytest.mark.parametrize(
    ("layout", "task"),
    [
        (["parallel.split=[1,0,7]", "trainer.accumulate=2"], None),
        (["parallel.gpu0_bsz=1"], "Penalised"),
        (["parallel=dp"], None),
        (DDP, None),
        (["parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=0"], "Penalised"),
    ],
)
def test_whole_set_metrics_equal_scikit_learns(train, layout, task):
    run = train(*job(F1, AUROC, "trainer.max_steps=5", *layout, task=task))
    scores, y = probabilities(run.weights)
    found = run.summary["val_metrics"]
    assert found["f1"] == pytest.approx(f1_score(y, scores.argmax(1), average="macro"), abs=1e-6)
    assert found["auroc"] == pytest.approx(roc_auc_score(y, scores, multi_class="ovr"), abs=1e-6)
    assert curve(run.folder, "val/auroc")[-1] == (5, pytest.approx(found["auroc"]))
    assert_same_weights(run.weights, plain_loop(steps=5)[0])


@pytest.mark.parametrize("task", [None, "Penalised"])
def test_a_binary_metric_takes_a_classifier_of_two_classes(train, task):
    each = "+metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:2,average:none}"
    run = train(*job("+metrics.auroc={_target_:torchmetrics.AUROC,task:binary}", each, classes=2, task=task))
    scores, y = probabilities(run.weights, classes=2)
    found = run.summary["val_metrics"]
    assert found["auroc"] == pytest.approx(roc_auc_score(y, scores[:, 1]), abs=1e-6)
    assert [found["f1/0"], found["f1/1"]] == pytest.approx(f1_score(y, scores.argmax(1), average=None), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["trainer.monitor=acuracy"], ["trainer.monitor=acuracy", "loss, accuracy"]),
        ([F1, "metrics.f1.num_classes=5"], ["metrics.f1", "[8, 3]", "metric_inputs"]),
        ([F1, "trainer.monitor=f1/typo"], ["trainer.monitor=f1/typo", "accuracy, f1"]),
        ([F1, "metrics.f1.average=none", "trainer.monitor=f1"], ["trainer.monitor=f1", "f1/0, f1/1, f1/2"]),
        ([F1.replace("metrics.f1", "metrics.accuracy")], ["metrics.accuracy", "Choose another"]),
        (["+metrics.net._target_=torch.nn.ReLU"], ["metrics.net", "torchmetrics"]),
        (["trainer.monitor=accuracy", "scheduler=plateau", "+scheduler.mode=min"], ["scheduler.mode=min", "max"]),
        (["trainer.monitor_mode=up"], ["trainer.monitor_mode='up'", "min, max"]),
        (["trainer.eval_every=0"], ["trainer.eval_every=0"]),
        (["init_from=nowhere"], ["init_from=nowhere", "does not exist"]),
        (["+lr=0.1"], ["lr=0.1", "optimizer.lr", "${lr}"]),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(train, settings, words):
    run = train(*[each for each in job(*settings) if each != "scheduler=none"], ok=False)
    run.refused(*words)
    assert run.summary["steps"] == 0


def test_eval_every_and_the_monitor_choose_the_best_and_drive_the_plateau(train):
    settings = "trainer.eval_every=3", "trainer.monitor=accuracy", "scheduler=plateau", "scheduler.patience=0"
    run = train(*[each for each in job(*settings) if each != "scheduler=none"])
    weights, evaluations = plain_loop(eval_every=3, plateau="accuracy")
    assert_same_weights(run.weights, weights)
    assert [step for step, _ in curve(run.folder, "val/loss")] == [3, 6, 9, 12, 15, 16]
    best = max(evaluations, key=lambda step: evaluations[step].accuracy)
    assert best != min(evaluations, key=lambda step: evaluations[step].loss)
    assert (checkpoint(run)["step"], run.summary["monitor_best"]) == (best, evaluations[best].accuracy)


def test_a_monitor_that_would_seek_the_worst_model_warns(train):
    hamming = "+metrics.wrong={_target_:torchmetrics.HammingDistance,task:multiclass,num_classes:3}"
    settings = job(hamming, "trainer.monitor=wrong", "trainer.max_steps=1")
    assert "trainer.monitor_mode=min" in train(*settings).err
    assert "Warning" not in train(*settings, "trainer.monitor_mode=min").err


@pytest.mark.parametrize("layout", [["parallel.gpu0_bsz=auto"], ["parallel=dp"], DDP])
def test_a_task_may_have_no_loss_in_evaluation(train, layout):
    run = train(*job("trainer.monitor=accuracy", *layout, task="detector_like"))
    assert run.summary["val_loss"] is None and "Warning" not in run.err and "could not finish" not in run.out
    assert run.summary["val_metrics"] == pytest.approx({"accuracy": plain_loop()[1][16].accuracy})


def test_with_no_loss_to_monitor_the_run_says_what_it_lacks(train, cli):
    run = train(*job(task="detector_like"))
    assert run.err.count("there is no best.pt") == 1 and not (run.folder / "checkpoints" / "best.pt").exists()
    assert "step_00000016.pt" in cli("eval", run.folder).err
    train(*job("trainer.patience=2", task="detector_like"), ok=False).refused("trainer.monitor=loss", "accuracy")


@pytest.fixture
def trained(train):
    """A run whose best weights are not its last, and those weights."""
    run = train(*job(F1, dataset("test", TEST), "trainer.monitor=accuracy", "trainer.eval_every=3", task=None))
    assert checkpoint(run)["step"] < 16 and "Warning" not in run.err
    return run, checkpoint(run)["model"]


@pytest.mark.parametrize("layout", [[], [*DDP, "trainer.accumulate=2"], ["parallel=dp", "trainer.batch_size=5"]])
def test_eval_and_predict_run_the_best_weights_on_the_test_set_in_order(cli, trained, tmp_path, layout):
    run, weights = trained
    before = (run.folder / "summary.json").read_bytes(), (run.folder / "config.yaml").read_bytes()
    assert cli("eval", run.folder, *layout).status == 0
    scores, y = probabilities(weights, TEST)
    expected = metrics_of(model_of(weights), Penalised(), TEST) | {"f1": f1_score(y, scores.argmax(1), average="macro")}
    stored = json.loads((run.folder / "eval.json").read_text())
    assert (stored["samples"], stored["data"], stored["metrics"]) == (21, "data.test", pytest.approx(expected))
    assert stored.keys() >= json.loads((FIXTURES / "eval.json").read_text()).keys()

    assert cli("predict", run.folder, *layout, "--out", "new/lines.jsonl").status == 0
    lines = [json.loads(line) for line in (tmp_path / "new" / "lines.jsonl").read_text().splitlines()]
    assert [(line["index"], line["target"]) for line in lines] == list(enumerate(y.tolist()))
    assert [line["prediction"] for line in lines] == scores.argmax(1).tolist()
    torch.testing.assert_close(torch.tensor([line["probabilities"] for line in lines], dtype=scores.dtype), scores)
    assert before == ((run.folder / "summary.json").read_bytes(), (run.folder / "config.yaml").read_bytes())


def test_predict_needs_no_targets_and_no_method_of_the_task(train, cli, tmp_path):
    run = train(*job())
    assert cli("predict", run.folder, dataset("test", TEST, labelled=False), "--out=lines.jsonl").status == 0
    lines = [json.loads(line) for line in (tmp_path / "lines.jsonl").read_text().splitlines()]
    logits = model_of(checkpoint(run)["model"])(tensors(TEST)[0]).detach()
    torch.testing.assert_close(torch.tensor([line["prediction"] for line in lines], dtype=logits.dtype), logits)


def test_a_failed_prediction_leaves_the_old_file(cli, trained, tmp_path):
    (out := tmp_path / "out" / "lines.jsonl").parent.mkdir()
    out.write_text("old")
    result = cli("predict", trained[0].folder, "--out", out, "+data.collate={_target_:builtins.len,_partial_:true}")
    assert result.status == 1 and "data.test" in result.err
    assert [path.read_text() for path in out.parent.iterdir()] == ["old"]


def test_eval_reproduces_the_best_evaluation_after_a_callbacks_edits(train, cli):
    run = train(*job(node("callbacks.meddler", "Meddler"), "trainer.eval_every=11", "trainer.max_steps=11"))
    assert cli("eval", run.folder).status == 0
    stored = json.loads((run.folder / "eval.json").read_text())
    assert (stored["data"], stored["metrics"]["loss"]) == ("data.val", pytest.approx(run.summary["monitor_best"]))


def test_eval_of_a_debug_run_takes_every_sample(train, cli):
    run = train(*job("debug=fast"))
    assert cli("eval", run.folder).status == 0
    assert run.summary["val_samples"] < json.loads((run.folder / "eval.json").read_text())["samples"] == VAL[0]


def test_eval_refuses_what_is_no_trained_run_of_this_model(cli, trained, tmp_path):
    folder = trained[0].folder
    cli("eval", tmp_path).refused("is not a run's folder")
    (other := cli("eval", folder, "model.classes=4")).refused("head.weight", "[3, 6]", "[4, 6]")
    assert "overrides" not in other.err
    cli("predict", folder, "--out", folder / "model.pt").refused("would replace a file of the run")
    cli("predict", folder, "--out", tmp_path).refused("--out")
    shutil.rmtree(folder / "checkpoints")
    assert "using model.pt" in cli("eval", folder).err
    (folder / "model.pt").unlink()
    cli("eval", folder).refused("no weights yet")


def test_init_from_loads_what_fits_and_names_the_rest(train, tmp_path):
    first, still = train(*job()), ("optimizer.lr=0", "trainer.max_steps=1")
    run = train(*job(f"init_from={first.folder}", *still, classes=2, norm=True))
    assert torch.equal(run.weights["body.weight"], first.weights["body.weight"])
    assert torch.equal(run.weights["head.weight"], Net(2, norm=True).double().head.weight)
    assert "head.weight ([3, 6] there, [2, 6] here)" in run.err and "norm.weight" in run.err

    torch.save({"state_dict": {f"module.{key}": w for key, w in first.weights.items()}}, file := tmp_path / "theirs.pt")
    run = train(*job(f"init_from={file}", *still))
    assert_same_weights(run.weights, first.weights)
    torch.save({"other": torch.ones(1)}, file)
    assert resume(train, run, "trainer.max_steps=2").summary["steps"] == 2  # the file no longer counts
    train(*job(f"init_from={file}"), ok=False).refused("no tensor that fits", "other", "body.weight")
    torch.save(Net(), file)
    train(*job(f"init_from={file}"), ok=False).refused("state_dict()")
    file.write_text("words")
    train(*job(f"init_from={file}"), ok=False).refused("damaged")


def test_a_key_of_ones_own_reaches_what_refers_to_it_also_in_a_resume(train):
    run = train(*job("+lr=0.05", "optimizer.lr=${lr}", "trainer.max_steps=4"))
    assert_same_weights(run.weights, plain_loop(steps=4)[0])
    assert curve(resume(train, run, "lr=0.5", "trainer.max_steps=8").folder, "train/lr")[-1] == (8, 0.5)
