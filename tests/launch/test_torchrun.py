"""Runs started as commands: torchrun with two nodes on loopback, Hydra's launchers, and a shell's job control."""

import json
import os
import re
import signal
import sys

import pytest
import torch

from tests.support import ROOT
from tests.support.commands import run_all, started, torchrun
from tests.support.planted import job
from tests.support.processes import DEADLINE_S, members, states, until
from tests.support.scenarios import assert_same_state

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
EXACT = "trainer.precision=fp64", "+model.norm=true"


@pytest.mark.slow
def test_two_nodes_reach_the_one_device_weights_though_a_worker_is_killed(train, tmp_path):
    settings = job(*EXACT, "parallel=ddp", "parallel.devices=[cpu]", "parallel.split=[5,11]")
    settings += ["+model.fault=kill", "+model.at=11", "+model.rank=1", f"+model.once={tmp_path}/once"]
    settings += ["trainer.checkpoint_every=3", "trainer.keep_checkpoints=9"]
    agent = torchrun("--nnodes=2", "--nproc-per-node=1", "--max-restarts=2")
    statuses, output = run_all([[*agent, *settings]] * 2, tmp_path)
    assert statuses == [0, 0], output

    [folder] = tmp_path.glob("outputs/*/*")
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["status"], summary["split"]) == ("finished", [5, 11])
    assert_same_state(torch.load(folder / "model.pt"), train(*job(*EXACT, "parallel=single")).weights)
    # A restart from the beginning would have written step 9 again.
    assert (folder / "checkpoints/step_00000009.pt").stat().st_mtime <= (tmp_path / "once").stat().st_mtime


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.slow
def test_torchrun_is_not_left_waiting_for_a_frozen_worker(tmp_path, nodes):
    settings = job("parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.timeout_s=3", fault="freeze", at=3, rank=1)
    settings.append("+model.clock=true")
    agent = torchrun(f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}")
    statuses, output = run_all([[*agent, *settings]] * nodes, tmp_path)
    assert statuses == [1] * nodes and "Rank 1 is frozen" in output, output
    assert "forcefully exiting" not in output
    [summary] = tmp_path.glob("outputs/*/*/summary.json")
    assert json.loads(summary.read_text())["status"] == "failed"


@pytest.mark.slow
def test_ranks_go_on_after_ctrl_z(tmp_path):
    layout = "parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.split=[0,16]", "parallel.timeout_s=4"
    settings = job(*layout, fault="wait", at=5, rank=1, once=str(tmp_path / "once"), clock=True)
    with started([[sys.executable, ROOT / "train.py", *settings]], tmp_path) as [run]:
        until((tmp_path / "paused").exists)
        until(lambda: set(states(run.pid).values()) == {"S"})  # rank 0 has no share, so it waits in a collective
        os.killpg(run.pid, signal.SIGTSTP)
        until(lambda: set(states(run.pid).values()) == {"T"})
        os.killpg(run.pid, signal.SIGCONT)
        (tmp_path / "paused").unlink()
        assert run.wait(DEADLINE_S) == 0, (tmp_path / "output").read_text()


def test_a_sweep_under_torchrun_is_refused(cli, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("RANK", "0")
    cli("train", "-m", *job("parallel=ddp", "seed=0,1")).refused("cannot run under torchrun")


@pytest.mark.parametrize(
    ("launcher", "jobs", "whole_group", "number"),
    [
        pytest.param(
            "joblib hydra.launcher.n_jobs=2", 3, False, signal.SIGTERM, marks=pytest.mark.slow
        ),  # one job is queued
        ("joblib hydra.launcher.n_jobs=2 parallel=ddp model.pause=0", 2, True, signal.SIGTERM),
        pytest.param(
            "joblib hydra.launcher.n_jobs=3", 2, True, signal.SIGINT, marks=pytest.mark.slow
        ),  # one worker is idle
        pytest.param("joblib hydra.launcher.n_jobs=2", 3, False, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("submitit_local", 2, True, signal.SIGINT, marks=pytest.mark.slow),
        ("submitit_local", 2, False, signal.SIGKILL),
    ],
)
@pytest.mark.slow
def test_a_signal_to_a_launchers_sweep_saves_its_jobs_and_leaves_no_process(
    tmp_path, launcher, jobs, whole_group, number
):
    pytest.importorskip(f"hydra_plugins.hydra_{re.match('[a-z]+', launcher)[0]}_launcher")
    settings = job("parallel.devices=[cpu,cpu]", f"seed=range({jobs})", "trainer.epochs=9999", pause=0.8)
    settings += [*f"hydra/launcher={launcher}".split(), "hydra.sweep.dir=sweep", "trainer.check=false"]
    with started([[sys.executable, ROOT / "train.py", "-m", *settings]], tmp_path) as [sweep]:
        until(lambda: len(list(tmp_path.glob("sweep/*/events.*"))) == 2)
        (os.killpg if whole_group else os.kill)(sweep.pid, number)
        assert sweep.wait(DEADLINE_S) == (-number if number == signal.SIGKILL else 130)
        until(lambda: not members(sweep.pid))
    assert "Traceback" not in (tmp_path / "output").read_text()
    summaries = list(tmp_path.glob("sweep/*/summary.json"))
    assert len(summaries) == 2
    for path in summaries:
        summary = json.loads(path.read_text())
        assert summary["status"] == "interrupted" and not summary.get("error")
        assert (path.parent / f"checkpoints/step_{summary['steps']:08d}.pt").exists()


@pytest.mark.parametrize(
    ("launcher", "options"),
    [pytest.param("submitit_local", [], marks=pytest.mark.slow), ("joblib", ["hydra.launcher.n_jobs=2"])],
)
def test_a_sweep_under_a_launcher(train, tmp_path, launcher, options):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    settings = job(*EXACT, "parallel=balanced,ddp", "parallel.devices=[cpu,cpu]", "hydra.sweep.dir=sweep")
    command = [sys.executable, ROOT / "train.py", "-m", *settings, f"hydra/launcher={launcher}", *options]
    statuses, output = run_all([command], tmp_path)
    assert statuses == [0], output
    expected = train(*job(*EXACT, "parallel=single")).weights
    for number in 0, 1:
        [weights] = tmp_path.glob(f"sweep/{number}_*/model.pt")
        assert_same_state(torch.load(weights), expected)
    assert (tmp_path / "sweep/report.csv").read_text().count("finished") == 2
