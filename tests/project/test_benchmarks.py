"""The benchmarks run, and refuse what they cannot measure."""

import subprocess
import sys

import pytest

from benchmarks import contrastive
from benchmarks.__main__ import main
from benchmarks.timing import Stopwatch
from tests.support import ROOT


@pytest.mark.slow
def test_the_quick_mode_runs():
    done = subprocess.run([sys.executable, "-m", "benchmarks", "--quick"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("virtual devices", "time of ddp over hand_ddp", "largest batch"))


@pytest.mark.slow
def test_the_contrastive_benchmark_runs(capsys, caplog):
    with caplog.at_level("INFO", "balanced"):  # which puts back the level that the benchmark sets
        contrastive.main(["--quick"])
    out = capsys.readouterr().out
    assert all(text in out for text in ("virtual devices", "time of two passes over ordinary:", "peaks with 64 pairs"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"), [("memory", "peak of fsdp_recomputing over FSDP2_tuned"), ("finetune", "median of windows")]
)
def test_the_other_benchmarks_run(name, text):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--quick"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and text in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workloads small", "small has no quick form"),
        ("--workloads resnet --only memory", "memory is measured on wide_output only"),
        ("--only graph single", "graph needs a GPU"),
        ("--workloads wide_output --only balanced_local", "balanced_local needs a workload with BatchNorm"),
    ],
)
def test_what_was_asked_for_and_cannot_run_is_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--quick", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def test_a_loss_that_disagrees_stops_the_benchmark():
    with pytest.raises(RuntimeError, match="disagree"):
        Stopwatch([], expected_loss=2.0).check(2.1)
