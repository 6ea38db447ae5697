"""Whole runs under `parallel=fsdp`: checkpoints, callbacks, the weight average, memory, signals and stalls."""

import json
import sys

import pytest
import torch

from tests.support import ROOT, planted, research
from tests.support.commands import run_all, torchrun
from tests.support.language import CHATS, needs_transformers, write_causal_lm, write_chats
from tests.support.processes import ChildRun
from tests.support.research import Meddler, assert_same_weights, node, plain_loop
from tests.support.scenarios import assert_same_state
from tests.support.sharded import Wide

FSDP = "parallel=fsdp", "parallel.devices=[cpu,cpu]"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and process groups")


def test_a_run_moves_from_fsdp_to_balanced_and_back_with_its_edits_and_average(train, cli):
    meddler = node("callbacks.meddler", "Meddler", main_only=True)
    run = train(*research.job(meddler, *FSDP, "parallel.gpu0_bsz=3", "trainer.ema=0.7", "trainer.max_steps=4"))
    train(f"resume={run.folder}", "parallel=balanced", "trainer.max_steps=8", folder=run.folder)
    run = train(f"resume={run.folder}", *FSDP, "parallel.gpu0_bsz=0", "trainer.max_steps=16", folder=run.folder)
    evaluations = plain_loop(Meddler(), ema=0.7)[1]
    assert_same_weights(run.weights, evaluations[16].weights)
    assert run.summary["strategy"] == "fsdp"
    assert run.summary["val_loss"] == pytest.approx(evaluations[16].loss, abs=1e-9)

    assert cli("eval", run.folder).status == 0
    found = json.loads((run.folder / "eval.json").read_text())
    assert found["metrics"]["loss"] == pytest.approx(min(each.loss for each in evaluations.values()), abs=1e-9)


def test_a_rank_holds_its_part_of_the_weights_gradients_and_state(train):
    settings = "model._target_=tests.support.sharded.Wide", "trainer.max_steps=2", "data.val.count=4"
    run = train(*planted.job("parallel=fsdp", "trainer.batch_size=3", "trainer.check=false", *settings))
    whole = 4 * sum(weight.nbytes for weight in Wide().parameters())
    assert all(whole / 3 < peak < whole / 3 * 1.3 for peak in run.summary["peak_bytes"]), run.summary["peak_bytes"]


@linux
@pytest.mark.slow
def test_a_signal_to_one_rank_saves_a_whole_checkpoint(train, tmp_path):
    exact = "trainer.precision=fp64", "+model.norm=true", "trainer.epochs=2"
    with ChildRun(folder := tmp_path / "stopped", *planted.job(*FSDP, *exact, fault="term", at=3, rank=1)) as child:
        assert child.wait() == 130, child.output
    run = train(f"resume={folder}", "parallel=single", "model.rank=null", "model.fault=null", folder=folder)
    assert_same_state(run.weights, train(*planted.job(*exact, "parallel=single")).weights)


@linux
def test_the_watchdog_names_the_rank_that_stalls_and_not_the_one_that_serves_it(train):
    settings = *FSDP, "parallel.gpu0_bsz=0", "parallel.timeout_s=1", "+model.clock=true"
    run = train(*planted.job(*settings, fault="sleep", at=3, rank=1), ok=False)
    run.refused("Rank 1 (cpu) stalled in step 3")
    assert "Rank 0" not in run.err


def test_compiling_is_refused(train):
    train(*planted.job(*FSDP, "trainer.compile=true"), ok=False).refused("parallel=fsdp", "trainer.compile=true")


class FailsInEvaluation(Wide):
    def __init__(self):
        super().__init__(width=4, blocks=2)

    def forward(self, x):
        if not self.training and torch.distributed.get_rank() == 1:
            raise ZeroDivisionError(self.blocks[0](self.first(x)).shape)
        return super().forward(x)


@pytest.mark.slow
def test_an_error_in_one_ranks_evaluation_still_saves(train):
    run = train(*planted.job(*FSDP, f"model._target_={__name__}.FailsInEvaluation", "trainer.check=false"), ok=False)
    assert run.status == 1 and "ZeroDivisionError" in run.err
    saved = torch.load(run.folder / "checkpoints/step_00000004.pt", weights_only=True)
    FailsInEvaluation().load_state_dict(saved["model"])


@linux
@pytest.mark.slow
def test_torchrun_reaches_the_one_device_weights(train, tmp_path):
    settings = planted.job("trainer.precision=fp64", "+model.norm=true", "trainer.epochs=1")
    statuses, output = run_all([[*torchrun("--nproc-per-node=2"), *settings, *FSDP, "parallel.split=[5,11]"]], tmp_path)
    assert statuses == [0], output
    [saved] = tmp_path.glob("outputs/*/*/model.pt")
    assert_same_state(torch.load(saved, weights_only=True), train(*settings, "parallel=single").weights)


@pytest.mark.slow
def test_balanced_check_passes(cli):
    done = cli("check", *planted.job(*FSDP, "parallel.gpu0_bsz=3", norm=True))
    assert done.status == 0 and "OK:" in done.out, done.out + done.err


@pytest.mark.slow
def test_a_stream_whole_set_metrics_and_param_groups_are_as_on_one_device(train):
    settings = planted.job(
        *("data.train._target_=tests.support.streams.generator", "~data.train.noise", "scheduler=none"),
        *("trainer.precision=fp64", "trainer.epochs=1", "trainer.param_groups=[{match:'*.0.*',lr:0.1}]"),
        "+metrics.auroc={_target_:torchmetrics.AUROC,task:multiclass,num_classes:3}",
    )
    run, single = train(*settings, *FSDP, "parallel.gpu0_bsz=3"), train(*settings, "parallel=single")
    assert_same_state(run.weights, single.weights)
    assert run.summary["val_metrics"] == pytest.approx(single.summary["val_metrics"])


@pytest.mark.slow
def test_lora_its_export_a_generating_callback_and_predict_are_as_on_one_device(train, cli, tmp_path):
    needs_transformers(), pytest.importorskip("peft", reason="needs the lora extra")
    write_chats(tmp_path / "chats.jsonl", CHATS[:-4]), write_chats(tmp_path / "val.jsonl", CHATS[-4:])
    settings = [
        *(f"--config-dir={ROOT / 'examples/conf'}", "+callbacks=generate_text", "experiment=sft", "model.lora=4"),
        *("data.path=chats.jsonl", "data.val_path=val.jsonl", f"model.name={write_causal_lm(tmp_path / 'gpt2')}"),
        *("callbacks.generate_text.max_new_tokens=6", "task.generation.max_new_tokens=6", "optimizer.lr=0.01"),
        *("trainer.batch_size=7", "trainer.epochs=1", "trainer.precision=fp64"),
    ]
    runs = train(*settings, *FSDP, "parallel.gpu0_bsz=2"), train(*settings, "parallel=single")
    torch.testing.assert_close(runs[0].weights, runs[1].weights, rtol=0, atol=1e-8)
    load = pytest.importorskip("safetensors.torch").load_file
    exported = [load(run.folder / "pretrained/adapter_model.safetensors") for run in runs]
    torch.testing.assert_close(*exported, rtol=0, atol=1e-8)
    for run in runs:
        assert cli("predict", run.folder, "--out", run.folder / "answers.jsonl").status == 0
    for name in "generations.jsonl", "answers.jsonl":
        assert (runs[0].folder / name).read_text() == (runs[1].folder / name).read_text()
