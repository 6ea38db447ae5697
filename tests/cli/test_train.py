"""`balanced train`, as a user runs it."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from balanced.launch.spawn import process_context
from balanced.utils.run_folder import SUMMARY_KEYS
from tests.support import ROOT
from tests.support.planted import Net, Rows, job
from tests.support.scenarios import assert_same_state

STRATEGIES = ["single", "dp", "balanced_gather", "balanced", "ddp"]


def test_the_main_job(train):
    run = train("parallel=balanced", "parallel.gpu0_bsz=2", "parallel.devices=[cpu,cpu,cpu,cpu]")
    summary = run.summary
    assert summary["split"] == [2, 21, 21, 20] and summary["val_accuracy"] >= 0.97
    assert (summary["format"], summary["status"], summary["steps"], summary["val_samples"]) == (1, "finished", 230, 360)
    assert summary["virtual"] and summary["memory_source"] == "tensors" and None not in map(summary.get, SUMMARY_KEYS)
    assert summary["peak_bytes"][0] < summary["peak_bytes"][3] < summary["peak_bytes"][1]
    assert all(word in run.out for word in ("2, 21, 21, 20", "virtual", "samples/s", "█")) and "\r" not in run.out
    assert "Finished" in (run.folder / "train.log").read_text() and "${" not in (run.folder / "config.yaml").read_text()
    assert not any(key.startswith("module.") for key in run.weights)

    [events] = run.folder.rglob("events.out.*")
    board = EventAccumulator(str(events)).Reload()
    tags = [
        "train/loss",
        "train/accuracy",
        "train/lr",
        "val/loss",
        "val/accuracy",
        "speed/samples_per_s",
        "memory/imbalance",
    ]
    assert {*tags, *(f"memory/peak_mib/device{i}" for i in range(4))} <= set(board.Tags()["scalars"])
    assert [event.step for event in board.Scalars("val/loss")] == list(range(23, 231, 23))
    assert board.Scalars("memory/peak_mib/device1")[-1].value == pytest.approx(summary["peak_bytes"][1] / 2**20)
    assert board.PluginTagToContent("hparams")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_whole_run_equals_a_plain_loop(train, strategy):
    norm = strategy != "dp"
    settings = "trainer.precision=fp64", "trainer.shuffle=false", "trainer.clip_norm=0.5", "parallel.gpu0_bsz=1"
    run = train(*job(f"parallel={strategy}", *settings, "trainer.param_groups=[{match:'*.bias',lr:0.1}]", norm=norm))

    data, val = Rows(50), Rows(101, seed=1)
    torch.manual_seed(0)
    model = Net(norm=norm).double()
    biases = [w for name, w in model.named_parameters() if name.endswith("bias")]
    others = [w for name, w in model.named_parameters() if not name.endswith("bias")]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": biases, "lr": 0.1}], lr=0.003)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for x, y in [*zip(data.x.double().split(16), data.y.split(16), strict=True)] * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    logits = model.eval()(val.x.double())
    assert_same_state(run.weights, model.state_dict())
    assert run.summary["val_samples"] == 101
    assert run.summary["val_loss"] == pytest.approx(F.cross_entropy(logits, val.y).item(), rel=1e-9)
    assert run.summary["val_accuracy"] == (logits.argmax(1) == val.y).sum().item() / 101


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_seed_gives_the_same_bits(train, strategy):
    first, again, other = (
        train(*job(f"parallel={strategy}", f"seed={s}", dropout=0.5, norm=True), "trainer.batch_size=25")
        for s in (1, 1, 2)
    )
    assert_same_state(again.weights, first.weights, 0)
    assert not torch.equal(other.weights["layers.0.weight"], first.weights["layers.0.weight"])


def test_ranks_and_steps_get_their_own_random_streams():
    from balanced.training.loading.order import seed_step

    draws = set()
    for step, rank in [(0, 0), (0, 1), (1, 0), (1, 1), (0, 0)]:
        seed_step(0, step, rank, [])
        draws.add(torch.rand(()).item())
    assert len(draws) == 4


def test_memory_is_even_and_far_below_dps(train):
    common = "experiment=memory", "parallel.devices=[cpu,cpu,cpu,cpu]", "trainer.max_steps=2"
    dp, balanced = (train(f"parallel={name}", *common).summary for name in ("dp", "balanced"))
    assert balanced["imbalance"] <= 1.05 < 2 < dp["imbalance"]
    assert max(balanced["peak_bytes"]) <= 0.4 * max(dp["peak_bytes"])


def test_a_sweep_goes_on_past_a_failure_and_its_jobs_inherit_nothing(cli, train, tmp_path):
    common = "parallel.devices=[cpu,cpu]", "trainer.max_steps=5"
    sweep = cli("train", "-m", *job("parallel=ddp,balanced", "parallel.gpu0_bsz=-1,3", *common, dropout=0.5))
    assert sweep.status == 1 and "Traceback" not in sweep.err
    folders = sorted(path.parent for path in tmp_path.glob("outputs/**/summary.json"))
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in folders]
    assert [summary["status"] for summary in summaries] == ["failed", "finished"] * 2
    assert "gpu0_bsz=-1" in summaries[0]["error"]
    assert "Rank 1 ended" in (folders[1] / "train_rank1.log").read_text()
    alone = train(*job("parallel.gpu0_bsz=3", *common, dropout=0.5))
    assert_same_state(torch.load(folders[3] / "model.pt", weights_only=True), alone.weights, 0)
    assert summaries[3]["peak_bytes"] == alone.summary["peak_bytes"]


@pytest.mark.slow
def test_runs_started_at_the_same_moment_do_not_collide(tmp_path):
    command = [sys.executable, ROOT / "train.py", "model=mlp", "trainer.max_steps=1", "parallel.devices=[cpu]"]
    fixed_clock = r"hydra.run.dir=outputs/now_${unique:}"
    runs = [subprocess.Popen([*command, fixed_clock], cwd=tmp_path) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert len(list(tmp_path.glob("outputs/*/model.pt"))) == 2
    assert "${unique:}" in (ROOT / "conf/config.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("parallel.gpu0_bsz=-1", ["parallel.gpu0_bsz=-1", "0 or more"]),
        ("parallel.gpu0_bsz=2.5", ["parallel.gpu0_bsz=2.5", "whole number"]),
        ("parallel.split=[1,2,3]", ["sums to 6", "batch_size=16"]),
        ("parallel.split=[8,8]", ["2 shares for 3 devices"]),
        ("parallel.split=[8,8,0] parallel.gpu0_bsz=1", ["only one"]),
        ("parallel.devices=[cpu,99]", ["GPU 99 does not exist"]),
        ("parallel.devices=[gpu]", ["'gpu' is not a device"]),
        ("parallel.devices=0", ["parallel.devices=0"]),
        ("parallel.gpu0_bz=2", ["parallel.gpu0_bz=2", "Did you mean parallel.gpu0_bsz?"]),
        ("+trainer.epoch=2", ["trainer.epoch=2", "Did you mean trainer.epochs?"]),
        ("parallel=pipeline", ["parallel=pipeline", "balanced_gather"]),
        ("parallel.batchnorm=global", ["sync, local"]),
        ("parallel.timeout_s=0", ["parallel.timeout_s=0"]),
        ("trainer.precision=int8", ["trainer.precision='int8'", "bf16"]),
        ("trainer.batch_size=0", ["trainer.batch_size=0"]),
        ("trainer.accumulate=17", ["trainer.accumulate=17", "at most 16"]),
        ("trainer.param_groups=[{match:nothing}]", ["'nothing' fits no parameter"]),
        ("task.label_smoothing=2", ["task.label_smoothing=2", "0 to 1"]),
        ("optimizer.lr=-1", ["optimizer", "-1"]),
        ("data.train.count=0", ["data.train", "empty"]),
        ("data.val.count=0 parallel=ddp", ["data.val", "empty"]),
        (
            "model._target_=tests.support.planted.TiedSparse parallel=ddp",
            ["model.layers.4.weight", "tied", "sparse=False"],
        ),
        ("model._target_=tests.support.planted.Nothing", ["tests.support.planted.Nothing"]),
        ("+model.depth=3", ["tests.support.planted.Net", "depth"]),
        ("model=transformer", ["model.vocab", "set model.vocab"]),
        ("parallel.gpu0_bsz=[", ["parallel.gpu0_bsz=["]),
    ],
)
def test_a_wrong_setting_gives_one_clear_message(train, overrides, words):
    run = train(*job(*overrides.split()), ok=False)
    run.refused(*words)
    assert not (run.folder / "model.pt").exists() and not list(run.folder.glob("events.*"))


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("parallel=dp parallel.gpu0_bsz=2", "parallel=dp cannot honour parallel.gpu0_bsz=2"),
        ("parallel=dp +model.norm=true", "parallel=dp cannot honour parallel.batchnorm=sync"),
        ("parallel=single parallel.devices=[cpu,cpu]", "cannot honour parallel.devices"),
        ("parallel.graphs=true", "cannot honour parallel.graphs"),
        ("parallel.gpu0_bsz=9", "gives the even split"),
    ],
)
def test_a_setting_that_cannot_hold_warns_once(train, overrides, warning):
    run = train(*job(*overrides.split(), "trainer.max_steps=2"))
    assert run.err.count("Warning") == 1 and warning in run.err


def test_a_folder_that_cannot_be_written_gives_one_message(train, tmp_path):
    (tmp_path / "file").touch()
    train(*job(), folder=tmp_path / "file/run", ok=False).refused("file/run", "hydra.run.dir")
    (tmp_path / "odd/.lock").mkdir(parents=True)
    train(*job(), folder=tmp_path / "odd", ok=False).refused("Cannot write to", "odd")


def test_a_users_option_that_loses_to_a_built_in_one_warns(train, tmp_path):
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/mlp.yaml").write_text("_target_: mine.Net")
    assert "another name" in train("--config-dir=mine", "model=mlp", "trainer.max_steps=1").err


@pytest.mark.parametrize(
    ("strategy", "fault", "step"), [("single", "nan", 6), ("ddp", "nan", 6), ("single", "nan gradient", 6)]
)
def test_what_is_not_finite_is_reported_and_never_saved(train, strategy, fault, step):
    run = train(*job(f"parallel={strategy}", "trainer.checkpoint_every=2", fault=fault, at=step), ok=False)
    run.refused("not finite", f"step {step}")
    saved = list(run.folder.rglob("*.pt"))
    assert run.summary["status"] == "failed" and "step_00000004.pt" in [path.name for path in saved]
    assert all(w.isfinite().all() for path in saved for w in torch.load(path, weights_only=True)["model"].values())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_cannot_be_read_gives_one_message(train, workers, monkeypatch):
    def unreadable(self, index):
        raise ValueError("photo.jpg is cut short")

    monkeypatch.setattr(Rows, "__getitem__", unreadable)
    train(*job(f"trainer.workers={workers}"), ok=False).refused("photo.jpg is cut short")


def test_the_profiler_traces_the_replicas_threads(train):
    trace = json.loads((train(*job("trainer.profile=true", norm=True)).folder / "trace.json").read_text())
    assert any(event.get("name") == "aten::addmm" for event in trace["traceEvents"])


@pytest.mark.parametrize("shortcut", ["parallel.reduction=mean_of_means", "parallel.batchnorm=device0"])
@pytest.mark.slow
def test_the_usual_shortcuts_are_the_same_under_balanced_and_ddp_and_are_wrong(train, shortcut):
    common = job("parallel.gpu0_bsz=2", "trainer.batch_size=25", "trainer.precision=fp64", norm=True)
    balanced, exact = train(*common, shortcut).weights, train(*common).weights
    assert_same_state(train(*common, shortcut, "parallel=ddp").weights, balanced)
    assert not torch.allclose(balanced["layers.2.running_mean"], exact["layers.2.running_mean"], rtol=1e-4)


def test_importing_the_library_loads_neither_hydra_nor_tensorboard():
    code = (
        "from balanced import *; import sys; sys.exit(bool({'hydra', 'tensorboard', 'omegaconf'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_job_with_torch_settings_of_its_own_gets_a_new_interpreter(monkeypatch):
    """A forked one would have imported torch without them."""
    assert process_context().get_start_method() == "forkserver"
    monkeypatch.setenv("TORCH_LOGS", "recompiles")
    assert process_context().get_start_method() == "spawn"
