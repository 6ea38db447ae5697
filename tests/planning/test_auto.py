"""`parallel=auto`."""

import json
from unittest import mock

import pytest

from balanced.cli import auto
from balanced.planning import measure
from balanced.training import survey
from balanced.training.config import parse
from tests.support import planted
from tests.support.commands import run_all, torchrun
from tests.support.cpu_graphs import graphs_on_the_cpu
from tests.support.scenarios import assert_same_state
from tests.support.stacks import job

AUTO = "parallel=auto", "parallel.devices=[cpu,cpu,cpu]"
TOO_LARGE = job("wide", "trainer.precision=fp64", "optimizer=sgd", "scheduler=none")  # 2.0 MiB with its gradients


@pytest.fixture
def picks(cli):
    """The layout that a run would get, without the run."""

    def layout(*arguments):
        found = []

        def job(request):
            found.append(auto.choose_layout(parse(request.composed))[0])
            return {"status": "finished", "val_loss": 0.0, "signalled": False}

        with mock.patch("balanced.cli.train.run_job", job):
            cli("train", *AUTO, *arguments)
        return found[0]

    return layout


@pytest.mark.parametrize(
    ("arguments", "strategy", "why"),
    [
        (["model=mlp"], "balanced", "can be replayed"),
        (["model=mlp", "parallel.graphs=false"], "ddp", "parallel.graphs=false"),
        (planted.job(), "ddp", "changes model.calls"),
        ([*planted.job(), "parallel.devices=[cpu]"], "balanced", "one device"),
        (
            [*TOO_LARGE, "parallel.memory_limit=3MiB", "parallel.graphs=false"],
            "balanced",
            "under ddp device 0 would need",
        ),
        ([*TOO_LARGE, "parallel.memory_limit=1900KiB", "trainer.compile=true"], "balanced", "none is predicted to fit"),
    ],
)
def test_the_pick_follows_the_replay_verdict_and_the_memory(picks, arguments, strategy, why):
    layout = picks(*arguments)
    assert layout.strategy == strategy and why in layout.reason, layout.reason


def test_a_run_that_fits_only_without_graphs_is_planned_and_resumed_so(train):
    settings = *TOO_LARGE, "parallel.devices=[cpu,cpu]", "trainer.batch_size=2", "parallel.recompute=false"
    settings = *settings, "trainer.max_steps=16", "trainer.epochs=null", "trainer.check=false"
    eager = train(*settings, "parallel.memory_limit=1GiB")
    limit = f"parallel.memory_limit={max(eager.summary['predicted_bytes']) // 1024 + 2}KiB"
    with graphs_on_the_cpu(), mock.patch("balanced.training.graphs._has_gpu", return_value=True):
        run = train(*settings, limit)
        assert_same_state(run.weights, eager.weights)
        assert "would not fit" in run.summary["graphs_reason"]
        train(f"resume={run.folder}", "trainer.max_steps=18", folder=run.folder)
    assert run.summary["steps"] == 18 and "would not fit" in run.summary["graphs_reason"]


def test_a_cap_counts_for_each_process(picks):
    cap = 2060 * 2**10
    with (
        mock.patch.object(measure, "free_and_cap", lambda device: (2**30, cap)),
        mock.patch.object(survey, "available", lambda device: cap),
    ):
        layout = picks(*TOO_LARGE, "parallel.devices=[cpu,cpu,cpu,cpu]")
    assert layout.strategy == "fsdp" and "the weights and their gradients take 2.0" in layout.reason
    assert "predicted peak" in layout.reason


def test_a_model_too_large_for_a_device_trains_under_fsdp_and_a_resume_keeps_that(train, cli):
    first = train(*TOO_LARGE, *AUTO, "parallel.memory_limit=1900KiB", "trainer.max_steps=2")
    assert first.summary["strategy"] == "fsdp" and max(first.summary["peak_bytes"]) < 1900 * 2**10
    assert first.out.count("parallel=auto picks fsdp: under balanced and ddp the weights and their gradients") == 1
    with mock.patch.object(auto, "_measured", side_effect=AssertionError):
        resumed = train(f"resume={first.folder}", "trainer.max_steps=3", folder=first.folder)
    assert resumed.summary["strategy"] == "fsdp" and resumed.summary["picked"] == first.summary["picked"]
    assert_same_state(resumed.weights, train(*TOO_LARGE, "parallel=single").weights)


@pytest.mark.slow
def test_other_commands_take_it_and_other_devices_get_a_new_pick(train, cli):
    run = train("model=mlp", *AUTO, "trainer.max_steps=1")
    assert cli("eval", run.folder).status == cli("check", "model=mlp", *AUTO).status == 0
    moved = train(f"resume={run.folder}", "trainer.max_steps=2", "parallel.devices=[cpu]", folder=run.folder)
    assert "picks balanced: there is one device" in moved.out


@pytest.mark.slow
def test_each_job_of_a_sweep_gets_its_own(cli, tmp_path):
    sweep = "-m", "model=mlp", *AUTO, "parallel.graphs=auto,false", "trainer.max_steps=1", "hydra.sweep.dir=sweep"
    assert cli("train", *sweep).status == 0
    picked = {json.loads(path.read_text())["strategy"] for path in tmp_path.glob("sweep/*/summary.json")}
    assert picked == {"balanced", "ddp"}


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "strategy"), [("1GiB", "ddp"), ("1900KiB", "fsdp")])
def test_under_torchrun_it_picks_a_strategy_with_ranks(tmp_path, limit, strategy):
    settings = *AUTO, f"parallel.memory_limit={limit}", "hydra.run.dir=run"
    run_all([[*torchrun("--nproc-per-node=3"), *TOO_LARGE, *settings]], tmp_path)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["strategy"], summary["status"]) == (strategy, "finished")
